"""The teachers that a run's settings name, and how TRL's script loads each."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from transformers import PretrainedConfig

from regraft.tools.plan import settings as known
from regraft.tools.plan import weights
from regraft.tools.plan.settings import Settings

_QUANTISING = ("load_in_4bit", "load_in_8bit")


class Teacher(NamedTuple):
    config: PretrainedConfig
    settings: Settings  # of its weights


def read(settings: Settings) -> list[Teacher]:
    """One that has several IDs is loaded once. Raises ValueError."""
    found = []
    for name, loading in dict.fromkeys(_named(settings)):
        config = weights.load_config(name, loading.model_revision)
        found.append(Teacher(config, weights.as_stored(config, loading)))
    return found


def _named(settings: Settings) -> Iterator[tuple[str, Settings]]:
    names = settings.teacher_model_name_or_path
    if not names:
        raise ValueError("the teacher's weights count too: name it with teacher_model_name_or_path")
    keywords = _table(settings.teacher_model_init_kwargs)
    if isinstance(names, str) and not names.startswith("{"):
        yield names, _loading(settings, keywords)
    else:
        for teacher_id, name in _table(names).items():
            yield str(name), _loading(settings, _table(keywords.get(teacher_id)))


def _loading(settings: Settings, keywords: dict) -> Settings:
    """The student's quantisation is not the teacher's."""
    dtype = keywords.get("dtype") or settings.teacher_dtype or settings.dtype
    if dtype not in (*known.DTYPE_BYTES, "auto"):
        raise ValueError(f"a teacher's dtype must be {', '.join(known.DTYPE_BYTES)} or auto, not {dtype!r}")
    quantisation, revision = _table(keywords.get("quantization_config")), keywords.get("revision")
    if quantisation and not any(map(quantisation.get, _QUANTISING)):
        raise ValueError(f"a teacher's quantization_config is estimated only with {' or '.join(_QUANTISING)}")
    return Settings(
        dtype=dtype,
        model_revision=str(revision) if revision else settings.teacher_model_revision,
        use_bnb_nested_quant=bool(quantisation.get("bnb_4bit_use_double_quant")),
    ).but(**{name: bool(quantisation.get(name)) for name in _QUANTISING})


def _table(value: object) -> dict:
    """On TRL's command line a table is JSON text."""
    try:
        table = json.loads(value) if isinstance(value, str) else value or {}
    except ValueError:
        table = None
    if not isinstance(table, dict):
        raise ValueError(f"expected names with their values for the teachers, not {value!r}")
    return table
