"""Rollouts whose parts do not line up would train on the wrong tokens without any error."""

from collections.abc import Sequence

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from regraft.features.bookkeeping import refusal

PATCH = "guards-rollouts"
Rows = Sequence[Sequence[int]]
_ROUNDING = 1e-2  # a log-prob in 16 bits can come out just above zero


def check_alignment(
    source: str, count: int, prompts: Rows, completions: Rows, **per_token: Sequence[Sequence[object]] | None
) -> None:
    """`per_token` holds the log-probs and the mask, under the names that the user knows."""
    given = {name: rows for name, rows in per_token.items() if rows is not None}
    for name, rows in {"prompt_ids": prompts, "completion_ids": completions, **given}.items():
        if len(rows) != count:
            raise _refusal(
                f"{source} gave {len(rows)} rows of {name} for {count} prompts. Return one for each."
            )
    for index, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
        for name, ids in (("prompt_ids", prompt), ("completion_ids", completion)):
            if len(ids) == 0:
                raise _refusal(f"{source} gave row {index} empty {name}. Return at least one token.")
        for name, rows in given.items():
            if problem := _problem(name, rows[index], len(completion)):
                raise _refusal(f"{source} gave row {index} {problem}.")


def _problem(name: str, values: Sequence[object] | None, length: int) -> str | None:
    if values is None or len(values) != length:
        return (
            f"{0 if values is None else len(values)} values of {name} for {length} completion_ids. "
            "Return one for each token, with log-prob 0.0 and mask 0 where the model did not write it"
        )
    if name == "logprobs":
        wrong = [value for value in values if isinstance(value, float | int) and value > _ROUNDING]
        return (
            f"{wrong[0]} among its logprobs. Return log-probabilities, which are at most 0" if wrong else None
        )
    odd = [value for value in values if value not in (0, 1)]
    return f"{odd[0]!r} in its {name}. Use 1 for the model's tokens and 0 for all others" if odd else None


def check_extension(
    row: int, sampled: list[int], next_turn: Sequence[int], tokenizer: PreTrainedTokenizerBase
) -> None:
    if list(next_turn[: len(sampled)]) == sampled:
        return
    pairs = enumerate(zip(sampled, next_turn, strict=False))
    at = next((index for index, (one, other) in pairs if one != other), len(next_turn))
    was, now = (tokenizer.decode(ids[at : at + 8]) for ids in (sampled, next_turn))
    raise _refusal(
        f"The next turn of row {row} does not extend the tokens that were sampled: at token {at} "
        f"the model had {was!r}, and the chat template renders {now!r}. Masks would fit other tokens. "
        "Use TRL 0.29.1 or later, which appends to the sampled tokens, or a template that reproduces them."
    )


def check_placeholders(placeholders: list[int], images: list[int], grids: Tensor | None, merged: int) -> None:
    """Image tokens and images, both counted by row. A grid tells exactly how many tokens its image needs."""
    needed = None if grids is None or len(grids) != sum(images) else (grids.prod(-1) // merged).split(images)
    for row, (found, count) in enumerate(zip(placeholders, images, strict=True)):
        exact = None if needed is None else int(needed[row].sum())
        if found < count or (found and not count) or exact not in (None, found):
            needs = "" if exact is None else f", which need {exact}"
            raise _refusal(
                f"Row {row} has {found} image placeholder tokens for {count} images{needs}. "
                "Tokenize each prompt and reply together with its images, with a chat template that renders "
                "them, and do not cut a sequence inside an image."
            )


def _refusal(text: str) -> ValueError:
    return refusal(f"{text} To train on it as it is, set REGRAFT_DISABLE={PATCH}.")
