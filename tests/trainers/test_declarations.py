"""What the optimizations declare that they rely on."""

import pytest

from regraft.trainers import grpo, rloo


@pytest.mark.parametrize("spec", [grpo.SPEC, rloo.SPEC], ids=lambda spec: spec.name)
def test_regrouping_relies_on_all_that_scores_a_row(spec):
    """Or it would stay on, untried, beside a changed head that mixes the rows of a micro-batch."""
    assert set(spec.head.methods) <= set(spec.online.regrouping.methods)
