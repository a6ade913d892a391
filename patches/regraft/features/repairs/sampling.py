"""The bugs with which old GRPO samples from another distribution than the policy's.

Unlike the repairs in `rules.py`, these change a run that works. So they come with the trainer's other
patches, not with `import regraft`, and `unpatch()` undoes them.
"""

from regraft.rewriting import Patch, Rule

_SCORE, _SINGLE_TURN = "_generate_and_score_completions", "_generate_single_turn"


def _around_generate(name: str, method: str, version_range: str, block: str, why: str) -> Rule:
    return Rule(
        name=name,
        target=f"trl.trainer.grpo_trainer.GRPOTrainer.{method}",
        version_range=version_range,
        anchor="prompt_completion_ids = unwrapped_model.generate($*_)",
        replacement=f"with _regraft.repairs.{block}:\n    $MATCH",
        why=why,
    )


CONTEXT = Patch(
    name="repair-sampling-context",
    why="Turns gradient checkpointing off while GRPO generates, as TRL does from 0.22.0.",
    trainers=("grpo",),
    rules=(
        _around_generate(
            "repair-sampling-context",
            _SCORE,
            "<0.22.0",
            "without_checkpointing(unwrapped_model)",
            "A checkpointed layer drops its KV cache, so each token is sampled without its context.",
        ),
    ),
)

SETTINGS = Patch(
    name="repair-sampling-settings",
    why="Samples with the trainer's settings, not the model's saved ones, as TRL does from 0.26.2.",
    trainers=("grpo",),
    rules=tuple(
        _around_generate(
            f"repair-sampling-settings-{era}",
            method,
            version_range,
            "with_trainers_settings(self, unwrapped_model)",
            "transformers takes a setting that equals its own default for one that was not given.",
        )
        for era, method, version_range in (
            ("0.18", _SCORE, "<0.24.0"),
            ("0.24", _SINGLE_TURN, ">=0.24.0,<0.26.2"),
        )
    ),
)

PATCHES = (CONTEXT, SETTINGS)
