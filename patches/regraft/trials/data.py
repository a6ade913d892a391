"""A tokenizer with one token a word, and data sets of random words."""

import hashlib
import random
from collections.abc import Callable
from typing import Any

from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from regraft.trials.case import Case

RESERVED = ("<pad>", "<eos>", "<unk>", "system", "user", "assistant", "tool")
PAD, EOS = 0, 1

_CHAT_TEMPLATE = (
    "{% for message in messages %} {{ message.role }} {{ message.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %} assistant{% endif %}"
)


def word(token: int) -> str:
    return RESERVED[token] if token < len(RESERVED) else f"t{token}"


def make_tokenizer(vocabulary: int) -> Any:
    backend = Tokenizer(models.WordLevel({word(token): token for token in range(vocabulary)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=RESERVED[PAD],
        eos_token=RESERVED[EOS],
        unk_token="<unk>",
        padding_side="left",
        chat_template=_CHAT_TEMPLATE,
        model_input_names=["input_ids", "attention_mask"],
    )


def make_rows(case: Case, count: int, seed: int) -> list[dict[str, Any]]:
    draw = random.Random(seed)

    def text(role: str, lengths: tuple[int, int]) -> Any:
        tokens = draw.choices(range(len(RESERVED), case.vocabulary), k=draw.randint(*lengths))
        words = " ".join(map(word, tokens))
        if case.chat:
            return [{"role": role, "content": words}]
        return words if role == "user" else f" {words}"  # TRL joins prompt and completion as they are

    def answer(column: str, index: int) -> Any:
        return index % 2 == 1 if column == "label" else text("assistant", case.completion)

    return [
        {
            "prompt": text("user", case.prompt),
            **{column: answer(column, index) for column in case.spec.columns},
        }
        for index in range(count)
    ]


def make_dataset(case: Case, *, held_out: bool = False) -> Any:
    if case.rows is not None:
        return Dataset.from_list([dict(row) for row in case.rows])
    count = 2 * case.batch if held_out else case.batch * case.accumulation * case.steps
    return Dataset.from_list(make_rows(case, count, case.seed + held_out))


def hash_reward(levels: int) -> Callable[..., list[float]]:
    def text_hash(completions: list[Any], **_: object) -> list[float]:
        digests = (hashlib.sha256(str(completion).encode()).digest() for completion in completions)
        return [int.from_bytes(digest[:4]) % levels / levels for digest in digests]

    return text_hash
