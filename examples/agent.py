"""Train a small chat model to work out products with a calculator, with GRPO. A few minutes on a CPU.

Each turn keeps the KV cache of the turns before it. With REGRAFT_DISABLE=all, stock TRL samples the same
episodes, and prints the same digest. It needs transformers 5.13 or later, which parses the tool calls.
"""

import hashlib
import math
import random
import re

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

import regraft
from regraft import GRPOConfig, GRPOTrainer  # in place of: from trl import GRPOConfig, GRPOTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# SmolLM2's own template has no tools. In this one a call is `multiply(numbers=12*34)`, which it can imitate.
tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
tokenizer.chat_template = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}{{ call.function.name }}("
    "{% for name, value in call.function.arguments.items() %}{{ name }}={{ value }}{% endfor %})"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def call(numbers):
    return {"type": "function", "function": {"name": "multiply", "arguments": {"numbers": numbers}}}


tokenizer.response_template = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {
            "open": "multiply(numbers=",
            "close": ")",
            "repeats": True,
            "content": "text",
            "transform": call("{content}"),
        },
        "content": {"close": "<|im_end|>", "content": "text"},
    },
}


def multiply(numbers: str) -> int:
    """Multiply whole numbers.

    Args:
        numbers: The factors, joined by `*`.
    """
    return math.prod(int(factor) for factor in numbers.split("*"))


def solved(a, b):
    return [
        {"role": "user", "content": f"What is {a} times {b}?"},
        {"role": "assistant", "content": f"multiply(numbers={a}*{b})"},
        {"role": "tool", "content": str(a * b)},
        {"role": "assistant", "content": f"It is {a * b}."},
    ]


def question(a, b):
    return {"prompt": solved(12, 34) + solved(a, b)[:1], "answer": str(a * b)}


episodes = []


def correct(completions, answer, **_):
    episodes.extend(completions)
    lasts = [
        re.findall(r"\d+", turns[-1]["content"]) if turns[-1]["role"] == "assistant" else []
        for turns in completions
    ]
    return [float(found == [wanted]) for found, wanted in zip(lasts, answer, strict=True)]


draw = random.Random(0)
torch.manual_seed(0)  # for the adapter's weights
trainer = GRPOTrainer(
    model=AutoModelForCausalLM.from_pretrained(MODEL).float(),
    processing_class=tokenizer,
    tools=[multiply],
    reward_funcs=correct,
    train_dataset=Dataset.from_list(
        [question(draw.randint(11, 99), draw.randint(11, 99)) for _ in range(64)]
    ),
    peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    args=GRPOConfig(
        output_dir="outputs/agent",
        max_steps=4,
        learning_rate=5e-4,
        per_device_train_batch_size=8,
        num_generations=8,
        max_completion_length=48,
        max_tool_calling_iterations=2,
        gradient_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        logging_steps=1,
        report_to=[],
    ),
)
trainer.train()

print(regraft.report())
print(*max(episodes, key=len), sep="\n")
print(f"digest of {len(episodes)} episodes:", hashlib.sha256(repr(episodes).encode()).hexdigest()[:16])
