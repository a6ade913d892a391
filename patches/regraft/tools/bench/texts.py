"""Rows for a pretrained model: the user's own, or generated questions."""

import itertools
import random
from pathlib import Path
from typing import Any

import datasets

from regraft.trainers import TRAINERS

Rows = list[dict[str, Any]]

# A trainer that needs only prompts fits any data, so it is tried after those that need more.
# SFT comes after it: GRPO's data often has a completion to check answers against.
_BY_NEEDS = sorted(TRAINERS.values(), key=lambda spec: (not spec.has_reference, not spec.columns))
COLUMNS = {spec.name: set(spec.columns) or {"prompt"} for spec in _BY_NEEDS}
_LOADERS = {".jsonl": "json", ".json": "json", ".csv": "csv", ".parquet": "parquet"}
_INSTRUCTION = (
    "You keep the books of a small warehouse. Read the day's entries in order, work out the stock after "
    "each of them, and end with the number that is left. Do not round, and do not skip an entry."
)


def read(source: str, count: int) -> Rows:
    """The first rows of a file, or of the training split of a data set. Raises ValueError."""
    path, datasets_were_quiet = Path(source), datasets.are_progress_bars_disabled()
    if path.suffix.lower() in _LOADERS and not path.is_file():
        raise ValueError(f"there is no file {source!r}")
    if path.is_file() and path.suffix.lower() not in _LOADERS:
        raise ValueError(f"{source!r} is none of {', '.join(_LOADERS)}")
    datasets.disable_progress_bars()
    try:
        if path.is_file():
            data = datasets.load_dataset(
                _LOADERS[path.suffix.lower()], data_files=source, split="train", streaming=True
            )
        elif (path / "state.json").is_file():
            data = datasets.load_from_disk(source)
        else:
            data = datasets.load_dataset(source, split="train", streaming=True)
        rows = list(itertools.islice(data, count))
    except Exception as error:  # each format's reader has errors of its own
        raise ValueError(f"cannot read {source!r}: {error or type(error).__name__}") from error
    finally:
        if not datasets_were_quiet:
            datasets.enable_progress_bars()
    if not rows:
        raise ValueError(f"{source!r} has no rows")
    return list(itertools.islice(itertools.cycle(rows), count))


def columns(name: str, configuration: str | None, split: str) -> set[str]:
    """Of a data set as TRL's scripts name it. Raises ValueError."""
    try:
        return set(next(iter(datasets.load_dataset(name, configuration, split=split, streaming=True))))
    except Exception as error:  # each format's reader has errors of its own
        raise ValueError(f"cannot read dataset_name {name!r}: {error or type(error).__name__}") from error


def trainer_for(row: dict[str, Any], chosen: str | None) -> str:
    """The trainer that these columns are for. Raises ValueError."""
    candidates = [chosen] if chosen else list(COLUMNS)
    for trainer in candidates:
        if COLUMNS[trainer] <= row.keys():
            return trainer
    needs = "; ".join(f"{trainer} needs {' and '.join(sorted(COLUMNS[trainer]))}" for trainer in candidates)
    raise ValueError(f"the data has the columns {', '.join(row)}, but {needs}")


def questions(trainer: str, count: int, chat: bool, seed: int) -> Rows:
    """Stock-keeping sums of several lengths under one instruction, with right and wrong workings."""
    draw, rows = random.Random(seed), []

    def answer(changes: list[int], slip: int) -> Any:
        totals = itertools.accumulate(changes, initial=slip)
        text = " ".join(f"Then there are {total}." for total in list(totals)[1:])
        return [{"role": "assistant", "content": text}] if chat else f" {text}"

    for index in range(count):
        changes = [draw.randint(400, 900), *(draw.randint(-60, 60) for _ in range(draw.randint(2, 7)))]
        entries = " ".join(f"{abs(n)} crates {'arrive' if n >= 0 else 'are sent out'}." for n in changes)
        question = f"The warehouse is empty. {entries} How many crates are left?"
        turns = [{"role": "system", "content": _INSTRUCTION}, {"role": "user", "content": question}]
        row: dict[str, Any] = {"prompt": turns if chat else f"{_INSTRUCTION}\n{question}"}
        if "chosen" in COLUMNS[trainer]:
            row |= {"chosen": answer(changes, 0), "rejected": answer(changes[:-1], draw.randint(1, 9))}
        elif COLUMNS[trainer] == {"completion"}:
            row["completion"] = answer(changes, 0)
        elif "label" in COLUMNS[trainer]:
            row |= {"completion": answer(changes, index % 2), "label": index % 2 == 0}
        rows.append(row)
    return rows
