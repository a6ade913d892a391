"""The controls' files in a checkpoint. Neither can run code when it is loaded."""

import datetime
import decimal
import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from regraft.core import notices
from regraft.core.files import replacing

SETTINGS, STATE = "regraft_controls.json", "regraft_controls_state.pt"
SCHEMA = 1
_PLAIN_TYPES: list[Any] = [bytes, datetime.date, datetime.time, datetime.timedelta, decimal.Decimal]


def save_settings(folder: Path, chosen: dict[str, object]) -> None:
    with replacing(folder / SETTINGS) as file:
        file.write(
            json.dumps({"schema": SCHEMA, "controls": chosen}, indent=2, default=float).encode() + b"\n"
        )


def warn_of_changes(folder: Path, chosen: dict[str, object]) -> None:
    try:
        saved = dict(json.loads((folder / SETTINGS).read_bytes())["controls"])
    except FileNotFoundError:
        return
    except (ValueError, KeyError, TypeError) as error:
        notices.warn(
            "controls", f"{folder / SETTINGS} cannot be read ({error!r}), so settings are not compared"
        )
        return
    for name in sorted(saved.keys() | chosen.keys()):
        if saved.get(name) != chosen.get(name):
            was, now = saved.get(name, "off"), chosen.get(name, "off")
            notices.warn("controls", f"{name} was {was} in {folder} and is now {now}")


def save_state(folder: Path, state: dict[str, object]) -> None:
    with replacing(folder / STATE) as file:
        torch.save({"schema": SCHEMA, **_encode(state)}, file)


def load_state(folder: Path) -> dict[str, Any]:
    path = folder / STATE
    if not path.is_file():
        notices.warn("controls", f"{folder} has no {STATE}, so buffers, queues and averages start afresh")
        return {}
    remedy = "Delete it to resume with empty buffers and a fresh reference."
    try:
        with torch.serialization.safe_globals(_PLAIN_TYPES):
            state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged archive fails in many ways
        raise ValueError(f"{path} cannot be read. {remedy}") from error
    if state.get("schema") != SCHEMA:
        raise ValueError(
            f"{path} has schema {state.get('schema')}, and this regraft reads {SCHEMA}. {remedy}"
        )
    return _decode(state)


def drop_unfit_rollouts(state: dict[str, Any], settings: dict[str, object]) -> None:
    saved = state.get("rollout_settings", settings)
    changed = [
        f"{name}: {saved.get(name)}, now {now}" for name, now in settings.items() if saved.get(name) != now
    ]
    if changed and (state["replay"] or state["prefetched"]):
        notices.warn("controls", f"the checkpoint's rollouts no longer fit ({changed[0]}) and are left out")
        state.update(replay=[], prefetched=None)


def _encode(value: Any) -> Any:
    """Prompts and rollouts may hold images, arrays and times, which torch's safe loader does not know."""
    if isinstance(value, dict):
        return {key: _encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_encode, value))
    if isinstance(value, datetime.datetime):  # of pandas too, and with any library's time zone
        return {"regraft_datetime": value.isoformat()}
    data = io.BytesIO()
    if isinstance(value, np.ndarray | np.generic):
        np.save(data, value, allow_pickle=False)
        return {"regraft_array": data.getvalue()}
    if type(value).__module__.startswith("PIL."):
        value.save(data, format="TIFF", compression="tiff_deflate")  # lossless in every colour mode
        return {"regraft_image": data.getvalue()}
    return value


def _decode(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_decode, value))
    if not isinstance(value, dict):
        return value
    if "regraft_datetime" in value:
        return datetime.datetime.fromisoformat(value["regraft_datetime"])
    if "regraft_array" in value:
        return np.load(io.BytesIO(value["regraft_array"]))[()]
    if "regraft_image" in value:
        from PIL import Image

        return Image.open(io.BytesIO(value["regraft_image"])).copy()
    return {key: _decode(item) for key, item in value.items()}
