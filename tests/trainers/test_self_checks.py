"""Every trainer repeats, in its next step, a kernel's self-check that ran out of memory."""

from unittest.mock import Mock

import pytest
import torch
import transformers

from parity.checks import TRAINERS
from regraft.engine.kernels import selfcheck
from regraft.trials import Case, build, measure


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "reward" else pytest.mark.slow) for name in TRAINERS]
)
def test_a_check_that_ran_out_of_memory_is_repeated_in_the_next_step(name, tmp_path):
    check, answers = Mock(side_effect=[torch.OutOfMemoryError(), None]), []

    class Asking(transformers.TrainerCallback):
        def on_optimizer_step(self, *_, **__):
            answers.append(selfcheck.passes("a kernel", "torch runs", check, check))

    run = build(Case(name, layers=1, accumulation=1, completion=(1, 4)), tmp_path, patched=True)
    run.trainer.add_callback(Asking)
    measure(run)
    assert answers == [False, True]
