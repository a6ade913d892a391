"""Turn a request into jobs, run them, and gather one document."""

import dataclasses
import difflib
import os
import platform
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from regraft.engine.device import is_emulated
from regraft.tools import config_file, doctor
from regraft.tools.bench import (
    agents,
    comparing,
    heads,
    hub_kernels,
    images,
    limits,
    long_rows,
    parity,
    precision,
    scripts,
    texts,
    workloads,
)
from regraft.tools.bench.budget import SPENT, UNLIMITED, Budget
from regraft.tools.bench.isolation import Failed, isolated
from regraft.tools.bench.launches import branches
from regraft.tools.bench.launches import job as launches
from regraft.tools.bench.peers import running as peers
from regraft.tools.bench.scripts import Script
from regraft.trainers import TRAINERS
from regraft.trials import Case, gpu
from regraft.upstream import releases

SCHEMA = 1
GPU_MINUTES = 8.5  # with the imports, and the step that is under way at the deadline, under ten
_PACKAGES = ("regraft", "trl", "transformers", "peft", "accelerate", "torch", "triton")
_PACKAGES_OF_PEERS = ("liger-kernel", "unsloth", "vllm")
_CHECKS = ("parity", "launches", "head", "long-rows")

Jobs = dict[str, Case | Script | None]  # the checks have no case
Document = dict[str, Any]
Announce = Callable[[str, Document], None]


def default_names() -> list[str]:
    if gpu.is_present():
        return ["parity", *(name for name, case in workloads.qwen3().items() if workloads.by_default(case))]
    return ["parity", "launches", *workloads.built_in(on_gpu=False), "head"]


def default_minutes() -> float | None:
    return GPU_MINUTES if gpu.is_present() else None


def built_in(names: Sequence[str], settings: Mapping[str, Any]) -> Jobs:
    """No names is this machine's default. Raises ValueError for bad input."""
    cases, jobs = workloads.built_in(gpu.is_present()) | workloads.qwen3() | workloads.rollouts(), Jobs()
    for name in names or default_names():
        if name in cases:
            jobs[name] = workloads.with_settings(cases[name], settings)
        elif name in workloads.DOWNLOADING:
            jobs[name] = _pretrained(workloads.SMOLLM2, None, workloads.DOWNLOADING[name], settings)
        elif name in _CHECKS:
            jobs[name] = None
        else:
            known = [*_CHECKS, *cases, *workloads.DOWNLOADING]
            hint = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(name, known, 1))
            raise ValueError(f"there is no workload {name!r}.{hint} Workloads: {', '.join(known)}")
    return jobs


def own(model: str, data: str | None, trainer: str | None, settings: Mapping[str, Any]) -> Jobs:
    """The user's model, with their data or generated questions. Raises ValueError for bad input."""
    trainer = texts.trainer_for(texts.read(data, 1)[0], trainer) if data else trainer or "grpo"
    return {f"{Path(model).name} {trainer}": _pretrained(model, data, trainer, settings)}


def configured(path: Path, trainer: str | None, settings: Mapping[str, Any]) -> Jobs:
    """The run that `trl TRAINER --config` would make. Raises ValueError for bad input."""
    stored = config_file.read(path)
    trainer = trainer or _trainer_of({**stored, **settings}, path)
    return {f"{path.name} {trainer}": scripts.prepare(trainer, stored, settings)}


def _trainer_of(stored: Mapping[str, Any], path: Path) -> str:
    """Where the keys suit several trainers, the data's columns decide."""
    fitting = config_file.trainers_for(stored, path)
    if len(fitting) > 1 and stored.get("dataset_name"):
        columns = texts.columns(
            stored["dataset_name"], stored.get("dataset_config"), stored.get("dataset_train_split", "train")
        )
        needs = {name: set(TRAINERS[name].columns) for name in fitting}
        columns |= {"completion"} if columns & {"text", "messages"} else set()  # SFT's other forms
        met = {name: len(needs[name]) for name in fitting if needs[name] <= columns}
        fitting = [name for name in met if met[name] == max(met.values())] or fitting
    # GRPO and DPO are far more common than the trainers that take the same keys and data.
    if len({TRAINERS[name].columns for name in fitting}) == 1:
        return fitting[0]
    raise config_file.ask_for_trainer(fitting, path)


def run(
    jobs: Jobs, repeat: int, announce: Announce, budget: Budget = UNLIMITED, with_peers: bool = True
) -> Document:
    """`announce` hears each job's name before it starts, with the document so far."""
    document: Document = {"schema": SCHEMA, "machine": _machine(), "parity": [], "workloads": [], "heads": []}
    document |= {"long_rows": [], "launches": None, "left_out": []}
    if document["machine"]["hub_kernels"]["used"]:
        jobs = {
            name: job.but(hub_kernels=True) if isinstance(job, Case) else job for name, job in jobs.items()
        }
    for name, case in jobs.items():
        if reason := _obstacle(name, case, budget):
            document["left_out"].append({"name": name, "reason": reason})
            continue
        announce(name, document)
        if case is None:
            _check(name, document)
        else:
            _compare(name, case, repeat, budget, document)
    # Peers come last, so that a short budget goes to stock and patched first.
    for result in document["workloads"] if with_peers else ():
        if isinstance(case := jobs[result["name"]], Case) and case.on_device:
            _add_peers(result, case, budget, lambda name: announce(name, document))
    return document


def _obstacle(name: str, case: Case | Script | None, budget: Budget) -> str | None:
    if isinstance(case, Case) and case.on_device and (reason := workloads.obstacle(case)):
        return reason
    if isinstance(case, Case) and case.model_type == images.MODEL_TYPE and not doctor.installed("pillow"):
        return "it needs pillow"
    if isinstance(case, Case) and not releases.has(case.spec.version_range):
        return f"regraft has {case.spec.title} on trl{case.spec.version_range}"
    if isinstance(case, Case) and agents.TURNS in case.options and not _parses_tool_calls():
        return "TRL calls tools only with transformers 5 or later"
    if name == "launches" and (reason := branches.obstacle()):
        return reason
    return SPENT if budget.left() <= 0 else None


def _parses_tool_calls() -> bool:
    return hasattr(transformers.PreTrainedTokenizerBase, "parse_response")


def _check(name: str, document: Document) -> None:
    if name == "launches":
        document["launches"] = launches.run()
    elif name == "head":
        document["heads"] = [result for problem in heads.problems() for result in heads.compare(problem)]
    elif name == "long-rows":
        document["long_rows"] = [
            way for problem in long_rows.problems() for way in long_rows.compare(problem)
        ]
    else:
        try:
            document["parity"] = isolated("time", parity.check, document["machine"]["hub_kernels"]["used"])
        except Failed as failure:
            document["parity"] = [{"name": name, "error": str(failure)}]


def _compare(name: str, case: Case | Script, repeat: int, budget: Budget, document: Document) -> None:
    if isinstance(case, Script):
        result = comparing.compare_script(name, case, repeat, budget)
    else:
        result = comparing.compare(name, case, repeat, budget)
    if result is None:
        document["left_out"].append({"name": name, "reason": SPENT})
        return
    document["workloads"].append(result)
    # The limit takes every token of a completion for a sampled one.
    if isinstance(case, Case) and case.on_device and agents.TURNS not in case.options:
        machine = document["machine"]
        try:
            machine["rates"] = machine["rates"] or dataclasses.asdict(isolated("time", limits.probe))
            result["limit_seconds"] = limits.least_seconds(case, limits.Rates(**machine["rates"]))
        except Failed as failure:
            result["notes"].append(f"the device's limit is unknown: {failure}")


def _add_peers(result: Document, case: Case, budget: Budget, announce: Callable[[str], None]) -> None:
    for peer in peers.names(case):
        announce(f"{result['name']} with {peer}")
        found, stock = peers.measure(peer, case, budget), result["stock"].get("step_seconds")
        if "step_seconds" in found:
            found["speedup"] = stock and stock / found["step_seconds"]
        result["peers"].append({"name": peer, **found})


def _pretrained(model: str, data: str | None, trainer: str, settings: Mapping[str, Any]) -> Case:
    case = workloads.with_settings(workloads.pretrained(model, trainer, gpu.is_present()), settings)
    if case.spec.has_teacher and not isinstance(settings.get(config_file.TEACHER), str):
        raise ValueError(f"{trainer} needs one teacher: add --set {config_file.TEACHER}=NAME")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot load {model!r}: {str(error).strip().splitlines()[0]}") from error
    rows = texts.read(data, workloads.rows_needed(case)) if data else None
    return workloads.with_rows(case, rows, chat=bool(tokenizer.chat_template))


def _machine() -> dict[str, Any]:
    packages = *_PACKAGES, *_PACKAGES_OF_PEERS
    return {
        "device": gpu.name() or _processor(),
        "kind": "GPU" if gpu.is_present() else "CPU",
        "as_gpu": is_emulated(gpu.device()),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "half_precision": precision.half(),
        "hub_kernels": dataclasses.asdict(hub_kernels.choose()),
        "rates": None,
        "versions": {name: version for name in packages if (version := doctor.installed(name))},
    }


def _processor() -> str:
    table = Path("/proc/cpuinfo")
    lines = table.read_text().splitlines() if table.is_file() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())
