"""Teach a small reward model to score a direct answer above a wordy one. A minute on a CPU."""

import random
from statistics import mean

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import regraft
from regraft import RewardConfig, RewardTrainer  # in place of: from trl import RewardConfig, RewardTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pair(a, b):
    return {
        "prompt": [{"role": "user", "content": f"What is {a} + {b}?"}],
        "chosen": [{"role": "assistant", "content": f"{a + b}."}],
        "rejected": [{"role": "assistant", "content": f"Great question! I think it might be {a + b}."}],
    }


draw = random.Random(0)
trainer = RewardTrainer(
    model=AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=1).float(),
    processing_class=AutoTokenizer.from_pretrained(MODEL),
    train_dataset=Dataset.from_list([pair(draw.randint(1, 50), draw.randint(1, 50)) for _ in range(48)]),
    peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="SEQ_CLS"),
    args=RewardConfig(
        output_dir="outputs/reward",
        max_steps=12,
        learning_rate=3e-4,
        per_device_train_batch_size=4,
        gradient_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        logging_steps=1,
        report_to=[],
    ),
)
trainer.train()

margins = [entry["margin"] for entry in trainer.state.log_history if "margin" in entry]
print(regraft.report())
print(f"margin: {mean(margins[:3]):.2f} in the first three steps, {mean(margins[-3:]):.2f} in the last three")
