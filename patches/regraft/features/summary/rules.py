"""The points in transformers' training loop, and in the samplers, at which a run is summed up."""

from functools import partial

from regraft.core import caps
from regraft.features.entries import on_entry
from regraft.rewriting import ENTRY, Patch, Rule
from regraft.trainers import TRAINERS, TrainerSpec

_on_entry = partial(on_entry, "summary")


def _sampling(spec: TrainerSpec) -> Patch:
    target = f"trl.{spec.trainer_class}._generate_and_score_completions"
    first = ">=0.18.2" if spec.name == "grpo" else spec.window
    why = "The completions are lists here, so counting them does not wait for the device."
    listed = Rule(
        name=f"summary-{spec.name}-listed",
        target=target,
        window=f"{first},<0.24.0",
        anchor="completion_ids_list = $_",
        replacement="$MATCH\n_regraft.summary.sampled(self, completion_ids_list)",
        why=why,
    )
    return Patch(
        name=f"summary-{spec.name}",
        why="Times the rollouts, for regraft/decoded_tokens_per_second.",
        trainers=(spec.name,),
        rules=(
            Rule(
                name=f"summary-{spec.name}-start",
                target=target,
                window=first,
                anchor=ENTRY,
                replacement="_regraft.summary.start_sampling()",
                why="The clock starts.",
            ),
            *([listed] if caps.within("0.23.1", first) else []),
            Rule(
                name=f"summary-{spec.name}-generated",
                target=target,
                window=f"{first},>=0.24.0",
                anchor="self._generate($*_)",
                replacement="_regraft.summary.generated(self, $MATCH)",
                why=why,
            ),
        ),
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
            window=">=4.52",
            anchor="find_executable_batch_size($*_)",
            replacement="_regraft.summary.summed_up(self, $MATCH)",
            why="The last line comes after the progress bar has closed.",
        ),
    ),
)

PATCHES: tuple[Patch, ...] = (SUMMARY, *(_sampling(spec) for spec in TRAINERS.values() if spec.samples))
