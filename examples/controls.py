"""GRPO with a sparse reward, where many groups teach nothing, and the controls that make up for it."""

import random
import re

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, PrinterCallback

from regraft import GRPOConfig, GRPOTrainer


def question(a, b):
    return {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": str(a + b)}


def correct(completions, answer, **_):
    numbers = [re.findall(r"\d+", completion[0]["content"]) for completion in completions]
    return [float(found[-1:] == [wanted]) for found, wanted in zip(numbers, answer, strict=True)]


draw = random.Random(0)
trainer = GRPOTrainer(
    model=AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").float(),
    reward_funcs=correct,
    train_dataset=Dataset.from_list([question(draw.randint(1, 20), draw.randint(1, 20)) for _ in range(64)]),
    peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    args=GRPOConfig(
        output_dir="outputs/controls",
        replay_buffer_size=32,
        defer_rerolling=True,
        skip_zero_advantage=True,
        advantage_clip=1.2,
        max_steps=5,
        learning_rate=2e-4,
        per_device_train_batch_size=16,
        num_generations=4,
        max_completion_length=14,
        gradient_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        logging_steps=1,
        disable_tqdm=True,
        report_to=[],
    ),
)
trainer.remove_callback(PrinterCallback)
trainer.train()

columns = ["uniform_groups", "rerolled_prompts", "replayed_rows", "trainable_groups"]
print("step", *columns)
for entry in trainer.state.log_history:
    if "reward" in entry:
        print(f"{entry['step']:4}", *(f"{entry[f'controls/{name}']:{len(name)}.0f}" for name in columns))
