"""`owner` is whatever holds vLLM: the GRPO trainer, or in later releases its `VLLMGeneration`."""

import contextlib
from importlib import metadata

from regraft.core import notices, state
from regraft.core.changes import overriding
from regraft.features.vllm import startup, sync
from regraft.upstream import releases
from regraft.upstream.trainers import GRPOTrainer, VLLMGeneration, VLLMOwner


def engine_options(owner: VLLMOwner) -> dict[str, object]:
    float16 = state.part(owner.accelerator, sync.EngineState).float16
    try:
        version = metadata.version("vllm")
    except metadata.PackageNotFoundError:  # a source tree on the path
        import vllm

        version = vllm.__version__
    options = startup.options(version, sleeps=sleeps(owner), float16=float16)
    for keyword, value in options.items():
        notices.note("vllm-engine", f"vLLM {version} starts with {keyword}={value!r}")
    return options


def sync_lora(owner: VLLMOwner) -> bool:
    """Sync an adapted model, or return False to leave it to TRL."""
    model = owner.model
    if not hasattr(model, "get_base_model"):
        return False
    if reason := _obstacle(owner):
        notices.note(sync.PATCH, f"every weight is sent: {reason}")
        return False
    engine = state.part(owner.accelerator, sync.EngineState)
    if sleeps(owner) and releases.has(releases.SLEEP_DISCARDS_WEIGHTS):
        engine.forget_weights()
    listed = getattr(owner, "_iter_named_params", None)
    with contextlib.closing(listed() if listed else sync.merged_weights(model)) as weights:
        changed = engine.changed(model, weights)
        if _mode(owner) == "colocate":
            owner.llm.llm_engine.model_executor.driver_worker.model_runner.model.load_weights(changed)
            owner.llm.reset_prefix_cache()
        elif owner.accelerator.is_main_process:
            for name, weight in changed:
                owner.vllm_client.update_named_param(name, weight)
            owner.vllm_client.reset_prefix_cache()
        else:
            next(weights)  # merging rounds the base weights, which must stay the same on all ranks
    engine.delivered()
    return True


def sleeps(owner: VLLMOwner) -> bool:
    enabled = getattr(getattr(owner, "args", None), "vllm_enable_sleep_mode", False)
    return _mode(owner) == "colocate" and bool(getattr(owner, "enable_sleep_mode", enabled))


def before_sync(generation: VLLMGeneration, *, wake: bool) -> None:
    if wake and sleeps(generation):
        generation.llm.wake_up(tags=["weights"])
    state.part(generation.accelerator, sync.EngineState).is_synced = True


def restore_weights(generation: VLLMGeneration) -> None:
    """Every call of `generate` ends in a sleep, so each needs one sync since the call before."""
    engine = state.part(generation.accelerator, sync.EngineState)
    if not engine.is_synced:
        generation.sync_weights()
    engine.is_synced = False


def rollout(trainer: GRPOTrainer, *arguments: object) -> object:
    """Run `rollout_func` with an engine that answers `reload_weights` with the trained weights."""
    owner: VLLMOwner = getattr(trainer, "vllm_generation", trainer)
    if not (trainer.use_vllm and sleeps(owner)):
        return trainer.rollout_func(*arguments)
    engines_own = owner.llm.collective_rpc

    def collective_rpc(method: object, *args: object, **kwargs: object) -> object:
        if method != "reload_weights":
            return engines_own(method, *args, **kwargs)
        if owner is not trainer:
            restore_weights(trainer.vllm_generation)
        else:
            owner.llm.wake_up(tags=["weights"])
            trainer._move_model_to_vllm()
        return None

    with overriding(owner.llm, "collective_rpc", collective_rpc):
        return trainer.rollout_func(*arguments)


def _mode(owner: VLLMOwner) -> str:
    return getattr(owner, "vllm_mode", None) or getattr(owner, "mode", "")


def _obstacle(owner: VLLMOwner) -> str | None:
    setup = owner.accelerator.state
    if getattr(setup, "fsdp_plugin", None) or getattr(setup.deepspeed_plugin, "zero_stage", 0) == 3:
        return "the model is sharded"
    if _mode(owner) == "server" and hasattr(owner, "_iter_named_params"):
        return "this release's server takes one fixed list of weights"
    return None
