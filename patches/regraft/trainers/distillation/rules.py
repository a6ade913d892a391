"""Distillation: packed passes of the student and of its teachers, and faster rollouts."""

from regraft.rewriting import Patch, Rule
from regraft.trainers.distillation.views import PROJECTS_PADDING, STABLE, TOOLS_SINCE
from regraft.trainers.online.rules import Rules

_TRAINER = "trl.trainer.distillation_trainer.DistillationTrainer"
_rules = Rules("distillation", _TRAINER)

SCORING = Patch(
    name="distillation",
    why="Drops padding, and computes a shared prefix once, in the student and in each teacher.",
    trainers=("distillation",),
    rules=(
        Rule(
            name="distillation-backbone",
            target=f"{_TRAINER}._get_last_hidden_state",
            version_range=STABLE,
            anchor="backbone(**$inputs)",
            replacement="(_regraft.distillation.packed("
            "self, unwrapped_model, backbone, logits_to_keep, $inputs) or $MATCH)",
            offers=("last_hidden_state",),
            why="Compute the hidden states from packed rows.",
        ),
        Rule(
            name="distillation-divergence",
            target=f"{_TRAINER}._compute_loss",
            version_range=PROJECTS_PADDING,
            anchor="_chunked_divergence_loss($*arguments)",
            replacement="_regraft.distillation.divergence(self, _chunked_divergence_loss, $*arguments)",
            hits=None,
            why="On a CPU, TRL computes both models' logits at padding too.",
        ),
    ),
)

ROLLOUTS = _rules.rollouts(
    _rules.generation("", "_generate_single_turn", STABLE),
    Rule(
        name="distillation-episode",
        target=f"{_TRAINER}._generate_and_score_completions",
        version_range=f">={TOOLS_SINCE}",
        anchor="self._generate($*_)",
        replacement="_regraft.distillation.episode(self, lambda: $MATCH)",
        why="Tool turns keep their KV cache, which must be freed before the models read the episode.",
    ),
)

PATCHES = (SCORING, ROLLOUTS)
