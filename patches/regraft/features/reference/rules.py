"""Where PEFT walks through the model around a reference pass."""

from regraft.rewriting import ENTRY, Patch, Rule
from regraft.trainers import TRAINERS

REFERENCE_SWITCH = Patch(
    name="reference-switch",
    why="Turns LoRA off and on for the reference without walking through the model.",
    trainers=tuple(TRAINERS),
    rules=(
        Rule(
            name="reference-adapters",
            target="peft.PeftModel.disable_adapter",
            version_range=">=0.15",
            anchor=ENTRY,
            replacement=(
                "if block := _regraft.reference.without_adapters(self):\n"
                "    with block:\n        yield\n    return"
            ),
            why="On a GPU, these walks through a small model take longer than its reference pass does.",
        ),
    ),
)

PATCHES = (REFERENCE_SWITCH,)
