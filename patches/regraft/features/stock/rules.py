"""Where a trainer that regraft does not cover is noticed."""

from regraft.rewriting import ENTRY, Patch, Rule
from regraft.trainers import TRAINERS

NOTICE = Patch(
    name="stock",
    why="Says once that a trainer is TRL's own, with no optimization.",
    trainers=tuple(TRAINERS),
    rules=(
        Rule(
            name="stock-notice",
            target="transformers.Trainer.__init__",
            version_range=">=4.52",
            anchor=ENTRY,
            replacement="_regraft.stock.announce(type(self))",
            why="After patch(), the user may take every trainer for a patched one.",
        ),
    ),
)

PATCHES: tuple[Patch, ...] = (NOTICE,)
