"""Teach a small chat model to prefer a direct answer to a wordy one, with DPO. A minute or two on a CPU."""

import random
from statistics import mean

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

import regraft
from regraft import DPOConfig, DPOTrainer  # in place of: from trl import DPOConfig, DPOTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pair(a, b):
    return {
        "prompt": [{"role": "user", "content": f"What is {a} + {b}?"}],
        "chosen": [{"role": "assistant", "content": f"{a + b}."}],
        "rejected": [{"role": "assistant", "content": f"Great question! I think it might be {a + b}."}],
    }


draw = random.Random(0)
trainer = DPOTrainer(
    model=AutoModelForCausalLM.from_pretrained(MODEL).float(),
    processing_class=AutoTokenizer.from_pretrained(MODEL),
    train_dataset=Dataset.from_list([pair(draw.randint(1, 50), draw.randint(1, 50)) for _ in range(48)]),
    peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    args=DPOConfig(
        output_dir="outputs/dpo",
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

margins = [entry["rewards/margins"] for entry in trainer.state.log_history if "rewards/margins" in entry]
print(regraft.report())
print(f"margin: {mean(margins[:3]):.2f} in the first three steps, {mean(margins[-3:]):.2f} in the last three")
