"""A user's folder for the `trl` command: a model, data, a reward function and a config file."""

import json

import yaml

from regraft.trials import Case
from regraft.trials.data import make_dataset, make_tokenizer
from regraft.trials.models import load_model

REWARDS = (
    "def varied(completions, **_):\n    return [float(sum(map(ord, text)) % 7) for text in completions]\n"
)
SETTINGS = {"model_name_or_path": "model", "dataset_name": "data", "output_dir": "out", "report_to": "none"}
SETTINGS |= {"use_cpu": True, "bf16": False, "max_steps": 2, "logging_steps": 1, "disable_tqdm": True}
SETTINGS |= {"per_device_train_batch_size": 4}
SAMPLING = {"reward_funcs": ["my_rewards.varied"], "num_generations": 4, "max_completion_length": 6}


def make(folder, trainer, **settings):
    case = Case(trainer, "qwen3", steps=4)
    load_model(case).save_pretrained(folder / "model")
    make_tokenizer(case.vocabulary).save_pretrained(folder / "model")
    (folder / "data").mkdir()
    (folder / "data" / "train.jsonl").write_text("\n".join(map(json.dumps, make_dataset(case))))
    (folder / "my_rewards.py").write_text(REWARDS)
    sampling = SAMPLING if case.spec.has_rewards else {}
    if case.spec.has_teacher:
        load_model(case.of_teacher()).save_pretrained(folder / "teacher")
        sampling = {"teacher_model_name_or_path": "teacher", "max_completion_length": 6}
    (folder / "run.yaml").write_text(yaml.safe_dump(SETTINGS | sampling | settings))
