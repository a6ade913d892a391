"""Where the training loop walks through the model. With LoRA that takes longer than a replayed pass."""

from regraft.rewriting import Patch, Rule
from regraft.trainers import TRAINERS

_SPLIT_LOOP = ">=5.3.0"
_MODEL = "transformers.modeling_utils.PreTrainedModel"


def _walk(method: str, version_range: str, anchor: str, hook: str) -> Rule:
    return Rule(
        name=f"loop-{method.strip('_')}".replace("_", "-"),
        target=f"transformers.Trainer.{method}",
        version_range=version_range,
        anchor=anchor,
        replacement=f"_regraft.loop.{hook}",
        why="The modules have been listed before, and seeing that they are the same takes no walk.",
    )


def _search(target: str, version_range: str, loop: str, hook: str) -> Rule:
    """One of the walks around a reference pass. A joined pass leaves them in each micro-batch."""
    return Rule(
        name=f"loop-{target.rpartition('.')[2].strip('_')}".replace("_", "-"),
        target=target,
        version_range=version_range,
        anchor=f"{loop}.modules()",
        replacement=f"_regraft.loop.{hook}",
        why="The loop acts on few of the modules, and finding them in a list takes no walk.",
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
        _search(
            f"{_MODEL}._set_gradient_checkpointing",
            ">=4.52",
            "self",
            'owners(self, "gradient_checkpointing")',
        ),
        _search(
            f"{_MODEL}.enable_input_require_grads", ">=5.0.0", "self", "instances(self, PreTrainedModel)"
        ),
        _search(
            "accelerate.utils.other.has_compiled_regions",
            ">=1.7",
            "module",
            "instances(module, torch._dynamo.eval_frame.OptimizedModule)",
        ),
        Rule(
            name="loop-is-peft-model",
            target="accelerate.utils.modeling.is_peft_model",
            version_range=">=1.7",
            anchor="is_peft_available()",
            replacement='_regraft.loop.is_imported("peft") or $MATCH',
            hits=None,
            why="It reads the package's metadata from disk, twice for each reference pass.",
        ),
    ),
)

PATCHES: tuple[Patch, ...] = (LOOP,)
