"""Teach a small chat model to answer sums briefly, with GRPO. A few minutes on a CPU."""

import random
import re
from statistics import mean

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM

import regraft
from regraft import GRPOConfig, GRPOTrainer  # in place of: from trl import GRPOConfig, GRPOTrainer


def question(a, b):
    return {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": str(a + b)}


def correct(completions, answer, **_):
    numbers = [re.findall(r"\d+", completion[0]["content"]) for completion in completions]
    return [float(found[-1:] == [wanted]) for found, wanted in zip(numbers, answer, strict=True)]


def brief(completions, **_):
    return [-len(completion[0]["content"]) / 50 for completion in completions]


draw = random.Random(0)
trainer = GRPOTrainer(
    model=AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").float(),
    reward_funcs=[correct, brief],
    train_dataset=Dataset.from_list([question(draw.randint(1, 9), draw.randint(1, 9)) for _ in range(64)]),
    peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    args=GRPOConfig(
        output_dir="outputs/grpo",
        max_steps=12,
        learning_rate=5e-4,
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=20,
        gradient_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        logging_steps=1,
        report_to=[],
    ),
)
trainer.train()

rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
print(regraft.report())
print(f"reward: {mean(rewards[:3]):.2f} in the first three steps, {mean(rewards[-3:]):.2f} in the last three")
