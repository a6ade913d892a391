"""Releases differ in where they truncate, so this is worth running on any: `--tests` takes it."""

import pytest

from parity.checks import same_run
from regraft.trials import Case


@pytest.mark.sampled(most=2)
@pytest.mark.parametrize("precomputed", [False, True])
@pytest.mark.parametrize("trainer", ["dpo", "kto"])
def test_truncated_rows(trainer, precomputed):
    case = Case(trainer, prompt=(6, 14), completion=(4, 20), accumulation=1, steps=1)
    same_run(case.with_options(max_length=20, precompute_ref_log_probs=precomputed))
