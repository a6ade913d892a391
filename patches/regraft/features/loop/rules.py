"""Where the training loop walks through the model. With LoRA that takes longer than a replayed pass."""

from regraft.rewriting import Patch, Rule
from regraft.trainers import TRAINERS

_SPLIT_LOOP = ">=5.3.0"


def _walk(method: str, version_range: str, anchor: str, hook: str, hits: int | None = 1) -> Rule:
    return Rule(
        name=f"loop-{method.strip('_')}".replace("_", "-"),
        target=f"transformers.Trainer.{method}",
        version_range=version_range,
        anchor=anchor,
        replacement=f"_regraft.loop.{hook}",
        hits=hits,
        why="The modules have been listed before, and seeing that they are the same takes no walk.",
    )


LOOP = Patch(
    name="loop",
    why="Cuts the host time of the training loop itself.",
    trainers=tuple(TRAINERS),
    rules=(
        _walk("training_step", ">=4.52", "model.train()", "train(self, model)"),
        _walk(
            "floating_point_ops",
            ">=5.0.0",
            "self.model.num_parameters(exclude_embeddings=True)",
            "count(self, self.model, lambda: $MATCH)",
        ),
        _walk("_run_epoch", _SPLIT_LOOP, "model.zero_grad()", "zero_grad(self, model)"),
        _walk("_clip_grad_norm", _SPLIT_LOOP, "model.parameters()", "parameters(self, model)"),
        _walk("_get_grad_norm", _SPLIT_LOOP, "model.parameters()", "parameters(self, model)"),
    ),
)

PATCHES: tuple[Patch, ...] = (LOOP,)
