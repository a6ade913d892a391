"""Teach a small chat model to answer sums in JSON, with SFT. A minute on a CPU."""

import json
import random
from statistics import mean

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

import regraft
from regraft import SFTConfig, SFTTrainer  # in place of: from trl import SFTConfig, SFTTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def example(a, b):
    return {
        "prompt": [{"role": "user", "content": f"What is {a} + {b}?"}],
        "completion": [{"role": "assistant", "content": json.dumps({"sum": a + b})}],
    }


draw = random.Random(0)
trainer = SFTTrainer(
    model=AutoModelForCausalLM.from_pretrained(MODEL).float(),
    processing_class=AutoTokenizer.from_pretrained(MODEL),
    train_dataset=Dataset.from_list([example(draw.randint(1, 50), draw.randint(1, 50)) for _ in range(48)]),
    peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    args=SFTConfig(
        output_dir="outputs/sft",
        max_steps=12,
        learning_rate=1e-3,
        per_device_train_batch_size=4,
        gradient_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        logging_steps=1,
        report_to=[],
    ),
)
trainer.train()

right = [entry["mean_token_accuracy"] for entry in trainer.state.log_history if "loss" in entry]
print(regraft.report())
print(f"accuracy: {mean(right[:3]):.2f} in the first three steps, {mean(right[-3:]):.2f} in the last three")
