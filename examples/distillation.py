"""Teach a small base model to answer as its chat version does, by distillation. A few minutes on a CPU."""

import random
from statistics import mean

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

import regraft
from regraft import DistillationConfig, DistillationTrainer  # in place of: from trl import ...

STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"


def question(a, b):
    return {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}]}


draw = random.Random(0)
trainer = DistillationTrainer(
    model=AutoModelForCausalLM.from_pretrained(STUDENT).float(),
    teacher_model=AutoModelForCausalLM.from_pretrained(TEACHER).float(),
    processing_class=AutoTokenizer.from_pretrained(TEACHER),  # it has the chat template
    train_dataset=Dataset.from_list([question(draw.randint(1, 9), draw.randint(1, 9)) for _ in range(96)]),
    peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    args=DistillationConfig(
        output_dir="outputs/distillation",
        max_steps=12,
        learning_rate=2e-3,
        per_device_train_batch_size=8,
        max_completion_length=12,
        gradient_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        logging_steps=1,
        report_to=[],
    ),
)
trainer.train()

losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
print(regraft.report())
print(
    f"divergence: {mean(losses[:3]):.2f} in the first three steps, {mean(losses[-3:]):.2f} in the last three"
)
