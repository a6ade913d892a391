"""With the real liger-kernel. docs/contributing.md has the command."""

import pytest
import torch
import trl
from packaging.version import Version

from parity.checks import TRL, each_trainer, same_run
from parity.options import VARIANTS
from regraft.trials import Case

pytest.importorskip("liger_kernel")


@each_trainer(without=["rloo", "sft", "reward", "distillation"])  # no Liger loss replaces their passes
def test_ligers_option_gives_stocks_run(trainer):
    config = getattr(trl, f"{trainer.upper()}Config")
    switch = "use_liger_loss" if Version("0.25") > TRL else "use_liger_kernel"
    if not hasattr(config, switch):
        pytest.skip("this release has no Liger loss for the trainer")
    # Liger leaves this family's layers alone, whose kernels would need a GPU.
    case = Case(trainer, "stablelm", lora=False, options={switch: True})
    takes_over = Version("1.15") > TRL
    with torch.compiler.set_stance("force_eager"):
        _, patched = same_run(case, VARIANTS[trainer][switch][0].tier)
    said = any("chunked path" in note for note in patched.report[trainer].notes)
    assert said == takes_over
