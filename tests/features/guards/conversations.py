"""A model that calls a tool once, through TRL's real loop, Qwen3's chat template and a byte tokenizer."""

from importlib import metadata

import pytest
import torch
import transformers
from packaging.version import Version
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from regraft.trials import Case, build, measure

RELEASE = Version(metadata.version("trl"))
CALL = '<tool_call>\n{"name": "look", "arguments": {"at": "it"}}\n</tool_call><|im_end|>'
THOUGHT = "<think>\n\n</think>\n\n"

needs_tools = pytest.mark.skipif(
    Version("0.26") > RELEASE or Version(transformers.__version__) < Version("5"),
    reason="tools need TRL 0.26.0 and transformers 5",
)


def byte_tokenizer():
    from trl.chat_template_utils import qwen3_chat_template

    symbols = ["<pad>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        eos_token="<|im_end|>",
        padding_side="left",
        chat_template=qwen3_chat_template,
        model_input_names=["input_ids", "attention_mask"],
    )


def returning(reply):
    def look(at: str):
        """Look.

        Args:
            at: What to look at.
        """
        return reply

    return look


def converse(folder, *, call=THOUGHT + CALL, options=None, traits=None, **arguments):
    """Train one step, and return the text that the model was given at each turn."""
    tokenizer, turns = byte_tokenizer(), []
    case = Case(
        "grpo",
        traits=traits or {},
        vocabulary=260,
        layers=1,
        batch=2,
        accumulation=1,
        generations=2,
        steps=1,
        rows=[{"prompt": [{"role": "user", "content": "Go."}]}],
        options={"max_completion_length": 400, **(options or {})},
        arguments={"processing_class": tokenizer, **arguments},
    )
    run = build(case, folder, patched=True)

    def generate(input_ids, **_):
        if "Go." in (text := tokenizer.decode(input_ids[0])):  # else it is the fast path's probe
            turns.append(text)
        answer = tokenizer(call if len(turns) == 1 else "Done.<|im_end|>")["input_ids"]
        return torch.cat([input_ids, torch.tensor([answer] * len(input_ids))], dim=1)

    run.trainer.model.generate = generate
    measure(run)
    return turns
