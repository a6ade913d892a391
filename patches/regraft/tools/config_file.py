"""A config file of the `trl` command, for `plan` and `bench`."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from regraft.controls import options
from regraft.trainers import TRAINERS

TEACHER = "teacher_model_name_or_path"

_LARGEST = 2**20  # bytes
_REWARDS = ("reward_funcs", "reward_model_name_or_path")


def read(path: Path) -> dict[str, Any]:
    """Raises ValueError."""
    import yaml

    with path.open("rb") as file:
        text = file.read(_LARGEST + 1)
    if len(text) > _LARGEST:
        raise ValueError(f"{path} is over 1 MiB, so it is no config file")
    try:
        stored = yaml.safe_load(text)
    except yaml.reader.ReaderError as error:
        raise ValueError(f"{path} is not text at byte {error.position}: save it as UTF-8") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        hint = "\nYAML allows no tab here: use spaces" if "'\\t'" in str(error) else ""
        raise ValueError(f"{path} is not YAML or JSON: {error}{hint}") from error
    if not isinstance(stored, dict):
        raise ValueError(f"expected names with their values in {path}, one `name: value` to a line")
    for name in stored:
        if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name, re.ASCII):
            raise ValueError(f"{name!a} in {path} is not a setting's name. Type that line again")
    return stored


def trainers_for(stored: Mapping[str, Any], path: Path) -> list[str]:
    """Those that the keys allow. Of several, the one in the file's name."""
    import trl

    fields = {
        name: {field.name for field in dataclasses.fields(kind)}
        for name, spec in TRAINERS.items()
        if (kind := getattr(trl, spec.config_class, None))
    }
    fields["grpo"] |= options.DEFAULTS.keys()
    keys = {key for key in stored if any(key in known for known in fields.values())}
    fitting = [name for name, known in fields.items() if keys <= known]
    if any(stored.get(key) for key in _REWARDS):
        fitting = [name for name in fitting if TRAINERS[name].has_rewards]
    if stored.get("lora_task_type") == "SEQ_CLS":
        fitting = [name for name in fitting if TRAINERS[name].classifies]
    named = [name for name in fitting if name in re.findall("[a-z]+", path.stem.lower())]
    taught = [name for name in fitting if TRAINERS[name].has_teacher == bool(stored.get(TEACHER))]
    return named or taught or fitting


def ask_for_trainer(fitting: list[str], path: Path) -> ValueError:
    which = f"suits {' and '.join(fitting)}" if fitting else "has keys of several trainers"
    return ValueError(f"{path} {which}: choose one with --trainer")
