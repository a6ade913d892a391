"""What runs in a peer's process: the workload on stock TRL, with that peer switched on."""

import dataclasses
import json
import pickle
import statistics
from pathlib import Path
from typing import Any, cast

from regraft import trials
from regraft.tools.bench import agents
from regraft.tools.bench.isolation import Failed, guarded
from regraft.tools.bench.peers import unsloth
from regraft.trials import Case, gpu
from regraft.trials.meter import Meter
from regraft.trials.models import load_model
from regraft.trials.training import classes
from regraft.upstream.trainers import GRPOTrainer

REQUEST, ANSWER = "request.pickle", "answer.json"  # in the working directory
_SMALL_CACHE = {"num_blocks": 16, "max_batch_tokens": 256}
_TEMPLATE_TOKENS = 8


def main() -> None:
    name, case = pickle.loads(Path(REQUEST).read_bytes())
    try:
        answer = {"status": "measured", **guarded(train, (name, case, Path.cwd()))}
    except Failed as failure:
        answer = {"status": "failed", "reason": str(failure)}
    Path(ANSWER).write_text(json.dumps(answer))


def train(name: str, case: Case, folder: Path) -> dict[str, Any]:
    run = trials.build(agents.with_tool(_switched_on(name, case, folder)), folder / "output", patched=False)
    trainer = run.trainer
    if name == "compiled":  # TRL's own setting is the static cache alone
        cast(GRPOTrainer, trainer).generation_config.disable_compile = False
    # Only its clock: a compiler would trace more.
    trainer.add_callback(Meter(run.step_seconds, run.step_tokens))
    gpu.reset_peak()
    trainer.train()
    if name == "compiled" and not any("_compiled_call" in vars(part) for part in trainer.model.modules()):
        raise LookupError("transformers did not compile the model, on this device or with this TRL")
    return {"step_seconds": statistics.mean(run.step_seconds[1:]), "peak_bytes": gpu.peak_bytes()}


def batching_switch() -> str | None:
    names = "use_transformers_continuous_batching", "use_transformers_paged"
    return next((name for name in names if name in _grpo_options()), None)


def _switched_on(name: str, case: Case, folder: Path) -> Case:
    if name == "unsloth":
        return case.but(arguments=unsloth.arguments(case, folder / "qwen3"))
    if name == "liger":
        return case.with_options(use_liger_kernel=True)
    if name == "vllm":
        return _with_vllm(case, folder / "qwen3")
    if name == "compiled":
        return case.with_options(cache_implementation="static")
    switch = str(batching_switch())
    if switch == "use_transformers_continuous_batching" and not gpu.is_present():
        # By default its cache would take half of the host's memory.
        case = case.with_options(transformers_continuous_batching_config=_SMALL_CACHE)
    return case.with_options(**{switch: True})


def _with_vllm(case: Case, folder: Path) -> Case:
    """vLLM loads zeros from the model's folder, and TRL sends it the weights before it first samples."""
    unsloth.write_hollow_checkpoint(case, folder)
    model, sampling = load_model(case), dict(case.options.get("generation_kwargs") or {})
    model.name_or_path = model.config._name_or_path = str(folder)
    if "max_new_tokens" in sampling:
        sampling["max_tokens"] = sampling.pop("max_new_tokens")
    longest = (
        case.prompt[1] + case.options.get("max_completion_length", case.completion[1]) + _TEMPLATE_TOKENS
    )
    options = {"use_vllm": True, "vllm_mode": "colocate", "generation_kwargs": sampling}
    if "vllm_max_model_length" in _grpo_options():
        options["vllm_max_model_length"] = longest
    return case.but(arguments={"model": model}).with_options(**options)


def _grpo_options() -> set[str]:
    return {field.name for field in dataclasses.fields(classes("grpo", patched=False)[1])}
