"""A plan for a terminal. No torch."""

from collections.abc import Iterator, Mapping
from typing import Any

_LABELS = {"key-value cache": "KV cache", "recording": "CUDA graph", "head": "LM head"}  # by JSON key


def lines(document: dict[str, Any]) -> Iterator[str]:
    chosen = document["settings"]
    precision = "autocast" if chosen["bf16"] or chosen["fp16"] else "no autocast"
    bits = " and 4 bits" if chosen["load_in_4bit"] else " and 8 bits" if chosen["load_in_8bit"] else ""
    size = f"{document['parameters'] / 1e6:,.0f}M parameters"
    yield f"{document['model']}: {size} in {chosen['dtype']}{bits}, {precision}"
    yield (
        f"{document['trainer']}, {'LoRA' if chosen['use_peft'] else 'all weights'}, {chosen['optim']}, "
        f"{chosen['gradient_accumulation_steps']} x {chosen['per_device_train_batch_size']} rows "
        f"of {document['prompt_length']} + {document['completion_length']} tokens"
    )
    yield ""
    yield from (
        f"  {_LABELS.get(name, name):<18}{size / 2**30:>8.2f} GiB" for name, size in document["parts"].items()
    )
    yield f"  {'peak':<18}{document['peak_bytes'] / 2**30:>8.2f} GiB, in {document['peak_at']}"
    yield ""
    yield from document["notes"]
    if document["spare"]:
        yield from _spare(document["spare"], document["verdict"] not in (None, "too big"))
    if document["verdict"] is None:
        yield "Name a GPU with --card for a verdict and a batch size."
        return
    without = f", without counting {', '.join(document['ignored'])}" if document["ignored"] else ""
    yield f"On {document['card_bytes'] / 2**30:.3g} GiB: {document['verdict']}{without}."
    yield from _advice(document)


def _spare(spare: Mapping[str, Any], fits: bool) -> Iterator[str]:
    buys = spare["bytes_to_keep_all_layers"] or spare["bytes_to_join_all_passes"]
    yield "That peak is the least that the run needs." + " More memory makes it faster:" * bool(buys)
    if size := spare["bytes_to_keep_all_layers"]:
        here = (
            f" On this GPU, {spare['layers'] - spare['kept_layers']} of {spare['layers']} are."
            if fits
            else ""
        )
        yield f"  With {size / 2**30:,.1f} GiB, no layer of a micro-batch is recomputed.{here}"
    if size := spare["bytes_to_join_all_passes"]:
        here = f" On this GPU, {spare['joined_passes']} are joined at a time." if fits else ""
        yield f"  With {size / 2**30:,.1f} GiB, a step's {spare['passes']} passes are joined into one.{here}"


def _advice(document: dict[str, Any]) -> Iterator[str]:
    def is_new(split: Mapping[str, int] | None) -> bool:
        return any(document["settings"][name] != value for name, value in (split or {}).items())

    if is_new(document["suggestion"]):
        yield f"For the same rows per step, use {_as_arguments(document['suggestion'])}"
    if document["verdict"] == "too big" and document["tight_split"]:
        yield f"It would be tight with {_as_arguments(document['tight_split'])}"
    if document["remedy"]:
        yield f"It would fit, with room to spare, with {_as_arguments(document['remedy'])}"
    elif not document["suggestion"]:
        yield "To have room to spare it needs a larger GPU, a smaller model, or sharding over several GPUs."
    if document["largest_batch_size"]:
        yield f"The largest batch size that fits, all else the same, is {document['largest_batch_size']}."


def _as_arguments(changes: Mapping[str, Any]) -> str:
    return " ".join(
        f"--{name.replace('_', '-')} {value}" if name.endswith("_length") else f"{name}={str(value).lower()}"
        for name, value in changes.items()
    )
