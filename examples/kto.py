"""Teach a small chat model from answers marked good or bad, with KTO. A minute or two on a CPU."""

import random
from statistics import mean

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

import regraft
from regraft import KTOConfig, KTOTrainer  # in place of: from trl import KTOConfig, KTOTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def feedback(word, good):
    answer = word.upper() if good else f"Sorry, I cannot help with the word {word}."
    return {
        "prompt": [{"role": "user", "content": f"Write '{word}' in capitals."}],
        "completion": [{"role": "assistant", "content": answer}],
        "label": good,
    }


words = random.Random(0).choices(
    ["river", "stone", "cloud", "apple", "night", "green", "paper", "music"], k=72
)
trainer = KTOTrainer(
    model=AutoModelForCausalLM.from_pretrained(MODEL).float(),
    processing_class=AutoTokenizer.from_pretrained(MODEL),
    train_dataset=Dataset.from_list([feedback(word, good=i % 2 == 0) for i, word in enumerate(words)]),
    peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    args=KTOConfig(
        output_dir="outputs/kto",
        max_steps=12,
        learning_rate=3e-4,
        per_device_train_batch_size=6,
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
