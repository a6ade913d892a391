"""Where a trainer gets its verdict. Every rank passes these points together."""

from regraft.features.entries import on_entry
from regraft.rewriting import Patch, Rule
from regraft.trainers import TRAINERS

TRIAL = Patch(
    name="release-trial",
    why="On TRL source that no validated release has, trains a tiny model and keeps what agrees with stock.",
    trainers=tuple(TRAINERS),
    rules=(
        Rule(
            name="release-trial-init",
            target="transformers.Trainer.__init__",
            version_range=">=4.52",
            anchor="self.processing_class = $_",
            replacement="$MATCH\n_regraft.release_trial.settle(self)",
            why="The ranks have met, and reference log-probs may be computed before training begins.",
        ),
        on_entry(
            "release_trial",
            "train",
            "settle(self)",
            "The trainer may be older than the patches, and its options may have changed.",
        ),
    ),
)

PATCHES: tuple[Patch, ...] = (TRIAL,)
