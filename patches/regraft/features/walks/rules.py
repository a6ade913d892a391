"""Where transformers' loop walks through the whole model in every micro-batch."""

from regraft.rewriting import Patch, Rule
from regraft.trainers import TRAINERS


def _listed(what: str) -> Rule:
    return Rule(
        name=f"walks-{what}",
        target="transformers.modeling_utils.ModuleUtilsMixin.num_parameters",
        window=">=4.52",
        anchor=f"self.named_{what}()",
        replacement=f"_regraft.walks.named_{what}(self)",
        why="The weights are counted again after each micro-batch, for total_flos.",
    )


WALKS = Patch(
    name="walks",
    why="Sets a model to train and counts its weights without walking through it.",
    trainers=tuple(TRAINERS),
    rules=(
        Rule(
            name="walks-train",
            target="transformers.Trainer.training_step",
            window=">=4.52",
            anchor="model.train()",
            replacement="_regraft.walks.train(model)",
            why="With adapters it visits thousands of modules, and a small model's GPU waits meanwhile.",
        ),
        _listed("modules"),
        _listed("parameters"),
    ),
)

PATCHES = (WALKS,)
