"""Refuse a checkpoint that was trained on another base model."""

import dataclasses
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import safetensors
import torch
from transformers.utils import cached_file

from regraft.core import notices
from regraft.core.files import replacing
from regraft.features.bookkeeping import refusal
from regraft.features.guards import identity
from regraft.features.guards.identity import Identity

PATCH = "guards-checkpoints"
MARKER, SCHEMA = "regraft_base.json", 1

# The model that a run started from, then those from which that one was itself trained.
Lineage = list[Identity]


@dataclasses.dataclass
class Origin:
    """What a model does not remember of where it came from."""

    lineage: Lineage | None = None  # once a trainer has had it
    adapters: dict[str, Path] = dataclasses.field(default_factory=dict)  # loaded since then, by name


# Not in `core.state`: these are facts of the past, which must outlast `unpatch()`.
origins: WeakKeyDictionary[torch.nn.Module, Origin] = WeakKeyDictionary()


def lineage_of(model: torch.nn.Module) -> Lineage:
    own, origin = identity.of_model(model), origins.setdefault(model, Origin())
    source, earlier = Path(own.name), origin.lineage
    if earlier is None and own.name and (source / "config.json").is_file():
        earlier = read_marker(source)
    origin.lineage = [own, *(base for base in earlier or () if base != own)]
    return origin.lineage


def write_marker(folder: Path, lineage: Lineage) -> None:
    marker = {"schema": SCHEMA, "bases": [dataclasses.asdict(base) for base in lineage]}
    with replacing(folder / MARKER) as file:
        file.write(json.dumps(marker).encode() + b"\n")


def read_marker(folder: Path) -> Lineage | None:
    path = folder / MARKER
    if not path.is_file():
        return None
    try:
        marker = json.loads(path.read_bytes())
        if marker["schema"] != SCHEMA:
            raise ValueError(f"its schema is {marker['schema']!r}, and this regraft reads {SCHEMA}")
        bases = [
            Identity(
                b["name"], dict(b["architecture"]), {n: [*map(float, v)] for n, v in b["weights"].items()}
            )
            for b in marker["bases"]
        ]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        notices.warn(PATCH, f"{path} cannot be read ({error}), so the checkpoint is judged by its own config")
        return None
    return bases or None


def check(folder: Path, lineage: Lineage, action: str) -> None:
    """`action` completes "Cannot ...": "resume from" or "start from"."""
    is_adapter = (folder / "adapter_config.json").is_file()
    theirs = read_marker(folder) or _from_config(folder, lineage[0])
    if not theirs:
        return
    ours = lineage[0]
    # An adapter fits only the very weights under it. A whole model also fits its own ancestors.
    pairs = [(theirs[0], ours)]
    if not is_adapter:
        pairs += [(theirs[0], base) for base in lineage[1:]] + [(base, ours) for base in theirs[1:]]
    if not all(one.difference(other) for one, other in pairs):
        return
    if not is_adapter:
        # It replaces every weight, so those that start at random, and differ at each launch, do not count.
        ours = ours.found_in(_stored_weights(on_disk(ours.name, "config.json")) if ours.name else ())
        if not all(base.difference(ours) for base in theirs):
            lineage[:] = theirs  # the run goes on from their start, and its next checkpoints say so
            return
    without = "in a new output_dir" if action == "resume from" else "with a new adapter"
    raise refusal(
        f"Cannot {action} {folder}: it was trained on another base model{_names(theirs[0], ours)} "
        f"({theirs[0].difference(ours)}). Load the base model that the checkpoint was trained on, or train "
        f"without this checkpoint, {without}. If you mean to change the base, set REGRAFT_DISABLE={PATCH}."
    )


def _names(theirs: Identity, ours: Identity) -> str:
    if theirs.name != ours.name:
        return f", {theirs.name!r}, than this trainer's, {ours.name!r}"
    if not ours.name:
        return " than this trainer's. Neither was loaded from files, so their weights may be random"
    return (
        f" than this trainer's. Both are named {ours.name!r}, so either those files have changed, or one "
        "model was changed in memory, as by merging an adapter"
    )


def on_disk(name: str, file: str, subfolder: str = "", revision: str | None = None) -> Path:
    """The folder with this file, for a path or for a Hub model in the cache. Nothing is downloaded."""
    try:
        found = cached_file(name, file, subfolder=subfolder, revision=revision, local_files_only=True)
    except (OSError, ValueError):
        found = None
    return Path(found).parent if found else Path(name, subfolder)


def _from_config(folder: Path, ours: Identity) -> Lineage | None:
    if adapter := _json(folder / "adapter_config.json"):
        name = adapter.get("base_model_name_or_path")
        if not name or name == ours.name:
            return None
        base = on_disk(name, "config.json")
        if config := _json(base / "config.json"):
            same_sample = [pair for pair in _stored_weights(base) if pair[0] in ours.weights]
            return [identity.identify(name, config, same_sample)]
        notices.warn(
            PATCH,
            f"{folder} has no {MARKER} and names the base model {name!r}, which is not on disk to compare "
            f"with {ours.name!r}. It is taken to be the same model.",
        )
        return None
    config = _json(folder / "config.json")
    return [identity.identify(str(config.get("model_type")), config)] if config else None


def _stored_weights(folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """The first values of each tensor in a model's files. The rest is not read."""
    paths = list(folder.glob("*.safetensors"))
    for path in paths:
        with safetensors.safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (it is no mapping)
                tensor = file.get_slice(name)
                if (shape := tensor.get_shape()) and math.prod(shape):
                    rows = math.ceil(identity.VALUES / math.prod(shape[1:]))
                    yield name, tensor[: min(rows, shape[0])].flatten()[: identity.VALUES].clone()
    for path in () if paths else folder.glob("pytorch_model*.bin"):
        yield from torch.load(path, "cpu", weights_only=True, mmap=True).items()


def _json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):  # loading the checkpoint reports these better
        return {}
