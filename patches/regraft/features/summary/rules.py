"""The points in transformers' training loop, and in the samplers, at which a run is summed up."""

from functools import partial

from regraft.features.entries import on_entry
from regraft.rewriting import ENTRY, Patch, Rule
from regraft.trainers import TRAINERS, TrainerSpec

_on_entry = partial(on_entry, "summary")


def _timed(
    trainer: TrainerSpec, era: str, method: str, version_range: str, anchor: str, rows: str
) -> list[Rule]:
    target = f"trl.{trainer.trainer_class}.{method}"
    return [
        Rule(
            name=f"summary-{trainer.name}-start{era}",
            target=target,
            version_range=version_range,
            anchor=ENTRY,
            replacement="_regraft.summary.start_sampling()",
            why="The clock starts.",
        ),
        Rule(
            name=f"summary-{trainer.name}-sampled{era}",
            target=target,
            version_range=version_range,
            anchor=anchor,
            replacement=f"$MATCH\n_regraft.summary.sampled(self, {rows})",
            why="The completions are lists here, so counting them needs no host sync.",
        ),
    ]


def _sampling(spec: TrainerSpec) -> Patch:
    lengths = "prompt_lengths = torch.tensor($*_)"
    rules, version_range = [], spec.version_range
    if spec.name == "grpo":  # it is older than TRL's `_generate`
        listed, version_range = ("completion_ids_list = $_", "completion_ids_list"), ">=0.24.0"
        rules += _timed(spec, "-0.18", "_generate_and_score_completions", "<0.24.0", *listed)
    if tools := spec.tools_since:
        rules += _timed(
            spec, "-no-tools", "_generate", f"{version_range},<{tools}", lengths, "completion_ids"
        )
        rules += _timed(spec, "", "_generate", f">={tools}", lengths, "completion_ids, tool_mask")
    else:
        rules += _timed(spec, "", "_generate", version_range, lengths, "completion_ids")
    return Patch(
        name=f"summary-{spec.name}",
        why="Times the rollouts, for regraft/decoded_tokens_per_second.",
        trainers=(spec.name,),
        rules=tuple(rules),
    )


SUMMARY = Patch(
    name="summary",
    why="Says what is on, logs regraft/... metrics, and sums up.",
    trainers=tuple(TRAINERS),
    rules=(
        _on_entry("__init__", "take_turn(self)", "Reference log-probs may be computed as a trainer is made."),
        _on_entry("get_batch_samples", "take_turn(self)", "A callback may have run another trainer."),
        _on_entry("evaluation_loop", "take_turn(self)", "Evaluation counts for its own trainer."),
        _on_entry("_maybe_log_save_evaluate", "after_step(self)", "The first step shows what is on."),
        _on_entry("log", "add_metrics(self, logs)", "From here they reach the state and every logger."),
        Rule(
            name="summary-train",
            target="transformers.Trainer.train",
            version_range=">=4.52",
            anchor="find_executable_batch_size($*_)",
            replacement="_regraft.summary.summed_up(self, $MATCH)",
            why="The last line comes after the progress bar has closed.",
        ),
    ),
)

PATCHES: tuple[Patch, ...] = (SUMMARY, *(_sampling(spec) for spec in TRAINERS.values() if spec.samples))
