"""The results for a terminal."""

from collections.abc import Iterator
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

Results = list[dict[str, Any]]

_SIDES = ("plain", "stock", "tuned", "patched")  # of `launches`
_AGREE = {True: "yes", False: "NO", None: "unknown"}


def show(document: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = max(console.width, 110)  # a figure that is cut short misleads
    machine = document["machine"]
    console.print(f"{machine['device']}, {machine['threads']} of {machine['cores']} threads")
    console.print(", ".join(" ".join(package) for package in machine["versions"].items()), soft_wrap=True)
    if machine["kind"] == "GPU":
        console.print(_baseline(machine), soft_wrap=True)
    if document["parity"]:
        console.print(_parity(document["parity"]))
    sized = [result for result in document["workloads"] if result["limit_seconds"] or result["peers"]]
    timed = (_workloads, document["workloads"]), (_contenders, sized), (_heads, document["heads"])
    for table in (
        make(results) for make, results in (*timed, (_long_rows, document["long_rows"])) if results
    ):
        table.title = _where_timed(machine)
        console.print(table)
    if rates := machine["rates"]:
        console.print(
            f"The limit is for {rates['flops_per_second'] / 1e12:,.3g} TFLOP/s and "
            f"{rates['bytes_per_second'] / 1e9:,.0f} GB/s, as measured on this {machine['kind']}."
        )
    if "counts" in (launches := document["launches"] or {}):
        console.print(_counts(launches))
        console.print(_host_times(launches))
        console.print(_predictions(launches))
        for line in ("The predictions assume:", *launches["assumptions"]["in_words"]):
            console.print(line if line.endswith(":") else f"- {line}", soft_wrap=True)
    for line in dict.fromkeys(_remarks(document)):
        console.print("".join(filter(str.isprintable, line)), soft_wrap=True)


def _baseline(machine: dict[str, Any]) -> str:
    half, kernels = f"Half precision on this GPU is {machine['half_precision']}.", machine["hub_kernels"]
    if kernels["used"]:
        return f"{half} Stock has transformers' Hub kernels."
    reason = "".join(filter(str.isprintable, kernels["reason"]))
    return f"{half} Stock has no Hub kernels, because {reason}. Where it has them, expect a smaller gain."


def _where_timed(machine: dict[str, Any]) -> str:
    if machine["kind"] == "GPU":
        return f"Timed on {machine['device']}"
    return f"CPU timings{', on the branches of a GPU' * machine['as_gpu']}: they do not hold for a GPU"


def _table(words: list[str], figures: list[str]) -> Table:
    table = Table(*words, box=box.SIMPLE_HEAD)
    for heading in figures:
        table.add_column(heading, justify="right")
    return table


def _parity(results: Results) -> Table:
    table = _table(["parity"], ["update error", "same run"])
    for result in results:
        table.add_row(
            result["name"], _formatted(result.get("update_error"), "{:.0e}"), _AGREE[result.get("agree")]
        )
    return table


def _workloads(results: Results) -> Table:
    figures = [
        "step s",
        "speedup",
        "tokens/s",
        "through\nlayers",
        "peak\nMiB",
        "added\nMiB",
        "in\nmatmuls",
    ]
    table = _table(["workload", ""], [*figures, "same\nrun"])
    for result in results:
        for side in ("stock", "patched"):
            found, both = result[side], result if side == "patched" else {}
            table.add_row(
                "" if both else result["name"],
                side,
                _formatted(found.get("step_seconds"), "{:.2f}") or "failed",
                _formatted(both.get("speedup"), "{:.2f}x"),
                *(_formatted(found.get(name), "{:,.0f}") for name in ("tokens_per_second", "layer_tokens")),
                *(_mebibytes(found.get(name)) for name in ("peak_bytes", "added_bytes")),
                _formatted(both.get("product_share"), "{:.0%}"),
                _AGREE[both["agree"]] if both else "",
            )
    return table


def _contenders(results: Results) -> Table:
    table = _table(["workload", ""], ["step s", "speedup", "peak MiB", "times the limit"])
    for result in results:
        limit = result["limit_seconds"]
        ours = result["patched"] | {"name": "regraft", "speedup": result["speedup"]}
        table.add_row(result["name"], "limit", _formatted(limit, "{:.3f}") or "unknown")
        for found in (result["stock"] | {"name": "stock"}, ours, *result["peers"]):
            seconds = found.get("step_seconds")
            table.add_row(
                *("", found["name"]),
                _formatted(seconds, "{:.3f}") or found.get("status", "failed"),
                _formatted(found.get("speedup"), "{:.2f}x"),
                _mebibytes(found.get("peak_bytes")),
                _formatted(seconds and limit and seconds / limit, "{:,.1f}"),
            )
    return table


def _heads(results: Results) -> Table:
    table = _table(["loss", "weight", "head"], ["ms", "added MiB", "gradient error", "agrees"])
    table.caption = "{rows} x {length} tokens, width {hidden}, vocabulary {vocabulary}".format(**results[0])
    for result in results:
        table.add_row(
            *(result["loss"], "trained" if result["trained"] else "frozen", result["head"]),
            "did not run" if "error" in result else f"{1000 * result['seconds']:,.1f}",
            _mebibytes(result.get("added_bytes")),
            _formatted(result.get("gradient_error"), "{:.0e}"),
            _AGREE[result["agree"]] if "agree" in result else "",
        )
    return table


def _long_rows(results: Results) -> Table:
    table = _table(["weights", "layer"], ["ms", "added MiB", "gradient error", "agrees"])
    table.caption = "One checkpointed layer, {tokens:,} tokens, width {hidden}".format(**results[0])
    for result in results:
        seconds = result.get("seconds")
        table.add_row(
            *("LoRA" if result["lora"] else "all", result["way"]),
            "did not run" if "error" in result else _formatted(seconds and 1000 * seconds, "{:,.1f}"),
            _mebibytes(result.get("added_bytes")),
            _formatted(result.get("gradient_error"), "{:.0e}"),
            _AGREE[result["agree"]] if "agree" in result else "",
        )
    return table


def _counts(launches: dict[str, Any]) -> Table:
    columns = [("launches", side) for side in _SIDES]
    columns += [("kernels", "patched"), ("waits", "stock"), ("waits", "patched")]
    table = _table(["counted"], [f"{key.replace('waits', 'syncs')}\n{side}" for key, side in columns])
    table.title = "A GPU's launches, kernels and host syncs, counted on a CPU"
    table.caption = (
        f"{launches['model']}. Plain is stock without Hub kernels, and tuned is stock with flash attention "
        "and fused MLPs."
    )
    for part in launches["counts"]:
        table.add_row(
            part["title"], *(_formatted(part.get(side, {}).get(key), "{:,}") for key, side in columns)
        )
    return table


def _host_times(launches: dict[str, Any]) -> Table:
    table = _table(["measured"], list(_SIDES))
    table.title = "Host time on that model, as a ratio to plain's: the median and the quartiles"
    table.caption = "The last row is a ratio to plain's DPO micro-batch."
    for part in launches["host_times"]:
        ratios = (part.get(side) for side in _SIDES)
        cells = ("{median:.2f} ({low:.2f}-{high:.2f})".format(**ratio) if ratio else "" for ratio in ratios)
        table.add_row(part["title"], *cells)
    return table


def _predictions(launches: dict[str, Any]) -> Table:
    sides = _SIDES[1:]
    table = _table(
        ["step", "Qwen3"], [*(f"{side}\ns" for side in sides), "speedup\nover stock", "over tuned"]
    )
    table.title = f"PREDICTED for an {launches['predicted_for']} from those figures, not measured"
    for result in launches["predictions"]:
        table.add_row(
            *(result["title"], result["size"]),
            *(f"{result[f'predicted_{side}_seconds']:.2f}" for side in sides),
            *(
                "{:.1f}x ({:.1f}-{:.1f})".format(result[key], *result[f"{key}_range"])
                for key in ("predicted_ratio", "predicted_ratio_to_tuned")
            ),
        )
    return table


def _remarks(document: dict[str, Any]) -> Iterator[str]:
    for result in (*document["parity"], *document["workloads"]):
        yield from (note for note in result.get("notes", ()) if not note.endswith("tier: packed"))
        yield from (f"{result['name']}: {text}" for text in result.get("differences", ()))
        for who, part in (
            ("it", result),
            ("stock", result.get("stock", {})),
            ("patched", result.get("patched", {})),
        ):
            if "error" in part:
                yield f"{result['name']}: {who} failed: {part['error']}"
        for peer in result.get("peers", ()):
            if peer["status"] == "absent":
                yield f"{peer['name']}: absent: {peer['reason']}"
            elif peer["status"] != "measured":
                yield f"{result['name']}: {peer['name']} {peer['status']}: {peer['reason']}"
        if result.get("speedup") and result["agree"] is None and not _is_explained(result):
            yield "Runs in half precision or with dropout cannot be compared; `parity` is the check."
    yield from (f"{job['name']}: left out: {job['reason']}" for job in document["left_out"])
    if error := (document["launches"] or {}).get("error"):
        yield f"launches: not counted: {error}"
    yield from (f"{result['head']}: {result['error']}" for result in document["heads"] if "error" in result)
    yield from (
        f"{result['way']}: {result['error']}" for result in document["long_rows"] if "error" in result
    )


def _is_explained(result: dict[str, Any]) -> bool:
    return any(note.startswith("same run: ") for note in result["notes"])


def _mebibytes(size: int | None) -> str:
    return "" if size is None else f"{size / 2**20:,.0f}"


def _formatted(value: float | None, form: str) -> str:
    return "" if value is None else form.format(value)
