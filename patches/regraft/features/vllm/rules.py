"""How TRL starts vLLM and keeps its weights in step with the policy."""

from regraft.rewriting import ENTRY, Patch, Rule
from regraft.trainers import TRAINERS

_SAMPLING_TRAINERS = tuple(name for name, spec in TRAINERS.items() if spec.samples)
_GRPO = "trl.GRPOTrainer"
_GENERATION = "trl.generation.vllm_generation.VLLMGeneration"


def _engine(era: str, target: str, version_range: str) -> Rule:
    return Rule(
        name=f"vllm-engine-{era}",
        target=target,
        version_range=version_range,
        anchor="LLM($*arguments)",
        replacement="LLM($*arguments, **_regraft.vllm.engine_options(self))",
        why="The engine needs the trainer's precision, and no image cache where sleep would split it.",
    )


def _note_sync(era: str, version_range: str, *, wake: bool) -> Rule:
    return Rule(
        name=f"vllm-sleep-sync-{era}",
        target=f"{_GENERATION}.sync_weights",
        version_range=version_range,
        anchor=ENTRY,
        replacement=f"_regraft.vllm.before_sync(self, wake={wake})",
        why="A sync needs an engine that is awake, and spares the next generation its own.",
    )


def _rollout(era: str, method: str, version_range: str) -> Rule:
    return Rule(
        name=f"vllm-sleep-rollout-{era}",
        target=f"{_GRPO}.{method}",
        version_range=version_range,
        anchor="self.rollout_func($*arguments)",
        replacement="_regraft.vllm.rollout(self, $*arguments)",
        hits=None,
        why="TRL's helper for custom rollouts, generate_rollout_completions, reloads before every turn.",
    )


ENGINE = Patch(
    name="vllm-engine",
    why="Starts a colocated vLLM with the keywords that its release needs.",
    trainers=_SAMPLING_TRAINERS,
    rules=(
        _engine("trainer", f"{_GRPO}.__init__", ">=0.18.2,<0.28.0"),
        _engine("generation", f"{_GENERATION}._init_vllm", ">=0.28.0"),
    ),
)

SYNC = Patch(
    name="vllm-sync",
    why="With LoRA, sends vLLM only the weights that changed, in one call.",
    trainers=_SAMPLING_TRAINERS,
    rules=(
        Rule(
            name="vllm-sync-trainer",
            target=f"{_GRPO}._move_model_to_vllm",
            version_range=">=0.18.2,<0.28.0",
            anchor=ENTRY,
            replacement="if _regraft.vllm.sync_lora(self):\n    return",
            why="TRL sends every weight at every step, one call each.",
        ),
        Rule(
            name="vllm-sync-generation",
            target=f"{_GENERATION}.sync_weights",
            # Later TRL sends a server only the adapter, and a colocated vLLM a reload, which must be whole.
            version_range=">=0.28.0,<1.21.0",
            anchor="accelerator = self.accelerator",
            replacement="if _regraft.vllm.sync_lora(self):\n    return\n$MATCH",
            why="TRL sends every weight at every step, one call each. By here it has woken the engine.",
        ),
    ),
)

SLEEP = Patch(
    name="vllm-sleep",
    why="After a sleep, vLLM samples from the trained weights and not from those on disk.",
    trainers=_SAMPLING_TRAINERS,
    rules=(
        Rule(
            name="vllm-sleep-same-step",
            target=f"{_GRPO}._generate_single_turn",
            version_range=">=0.25.0,<0.28.0",
            anchor="self.state.global_step != self._last_loaded_step",
            replacement="$MATCH or _regraft.vllm.sleeps(self)",
            why="Sleep discards the weights after each generation, but TRL syncs only once in a step.",
        ),
        _note_sync("asleep", ">=0.28.0,<0.29.0", wake=True),
        _note_sync("awake", ">=0.29.0,<1.10.0", wake=False),
        Rule(
            name="vllm-sleep-reload",
            target=f"{_GENERATION}.generate",
            version_range=">=0.28.0,<1.10.0",
            anchor="self.llm.collective_rpc('reload_weights')",
            replacement="_regraft.vllm.restore_weights(self)",
            why="Reloading puts the checkpoint on disk over the weights that were just synced.",
        ),
        _rollout("turn", "_generate_single_turn", ">=0.26.0,<0.28.0"),
        _rollout("wrapped", "__init__", ">=0.28.0,<0.29.1"),
        _rollout("direct", "_generate", ">=0.29.1,<1.9.0"),
    ),
)

PATCHES: tuple[Patch, ...] = (ENGINE, SYNC, SLEEP)
