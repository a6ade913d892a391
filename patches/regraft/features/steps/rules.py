"""The points in transformers' training loop at which a step's micro-batches and backward passes are seen."""

from functools import partial

from regraft.features.entries import on_entry
from regraft.rewriting import Patch, Rule
from regraft.trainers import TRAINERS

_TRAINER = "transformers.Trainer"
_rule = partial(Rule, version_range=">=4.52")


def _end_of_epoch(name: str, method: str, version_range: str) -> Rule:
    return Rule(
        name=name,
        target=f"{_TRAINER}.{method}",
        version_range=version_range,
        anchor="self.control = self.callback_handler.on_epoch_end($*_)",
        replacement="_regraft.steps.end_epoch(self)\n$MATCH",
        why="No backward pass may wait while callbacks and evaluation change the weights or the mode.",
    )


STEPS = Patch(
    name="steps",
    why="Joins an optimizer step's micro-batches, and lets its passes use spare memory.",
    trainers=tuple(TRAINERS),
    rules=(
        _rule(
            name="steps-train",
            target=f"{_TRAINER}.train",
            anchor="find_executable_batch_size($*_)",
            replacement="_regraft.steps.training(self, $MATCH)",
            why="Spare memory is given back however the loop ends.",
        ),
        _rule(
            name="steps-start",
            target=f"{_TRAINER}.get_batch_samples",
            anchor="return $batches, $_",
            replacement="_regraft.steps.start(self, $batches)\n$MATCH",
            why="All of the step's micro-batches are known before the first is scored.",
        ),
        on_entry("steps", "evaluation_loop", "evaluate()", "Its peak may be higher than any step's."),
        _rule(
            name="steps-loss",
            target=f"{_TRAINER}.training_step",
            anchor="self.compute_loss(model, $*_)",
            replacement="_regraft.steps.loss(self, model, lambda: $MATCH)",
            why="Only here may a loss get detached values, since the next rule then follows.",
        ),
        _rule(
            name="steps-backward",
            target=f"{_TRAINER}.training_step",
            anchor="self.accelerator.backward(loss, $*_)",
            replacement="_regraft.steps.backward(self, model, lambda: $MATCH)",
            why="The gradients that those values have collected go through the model.",
        ),
        _end_of_epoch("steps-epoch-4.52", "_inner_training_loop", ">=4.52,<5.3.0"),
        _end_of_epoch("steps-epoch", "_run_epoch", ">=5.3.0"),
    ),
)

PATCHES: tuple[Patch, ...] = (STEPS,)
