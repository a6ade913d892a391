"""Train a random model stock and patched in one process, and compare. It needs no network.

stock, patched = train_both(Case("dpo", model_type="gemma2", options={"beta": 0.2}))
assert differences(stock, patched) == []
"""

from regraft.trials.case import Case
from regraft.trials.comparing import differences, update_error
from regraft.trials.training import Run, build, measure, train, train_both

__all__ = ["Case", "Run", "build", "differences", "measure", "train", "train_both", "update_error"]
