"""A GRPO control where nothing would act on it: as a keyword, an attribute, a key or a flag."""

import dataclasses
import difflib
import functools
import itertools

import trl

from regraft.controls import options
from regraft.core import changes, notices, outcomes
from regraft.features import kinds
from regraft.trainers import TrainerSpec

PATCH = "guards-options"


def refuse_assigned(args: object, spec: TrainerSpec) -> None:
    options.refuse([_only_for_grpo(name, spec) for name in options.assigned(args)])


def refuse_unread(parser: "trl.TrlParser", words: list[str]) -> None:
    """`words` are the command line, and the config file's unknown keys in the form of flags."""
    configs = [(kind, spec) for kind in parser.dataclass_types if (spec := kinds.of_config(kind))]
    if not configs:
        return
    known = {action.dest for action in parser._actions}
    problems = []
    for word, following in itertools.pairwise([*words, ""]):
        flag, _, value = word.partition("=")
        name = flag.removeprefix("--").replace("-", "_")
        if not flag.startswith("--") or name in known or (value or following).lower() in ("false", "none"):
            continue
        if name in options.DEFAULTS:
            problems.append(_not_a_field(name, *configs[0]))
        for near in difflib.get_close_matches(name, options.DEFAULTS.keys() & known, 1, 0.85):
            notices.warn(PATCH, f"{name!r} is not a setting. Did you mean the control {near}?")
    options.refuse(problems)


def explain_keywords(spec: TrainerSpec) -> None:
    """A dataclass's own TypeError would say only that the keyword is unexpected."""
    kind = getattr(trl, spec.config_class)
    stock = kind.__init__
    foreign = options.DEFAULTS.keys() - {field.name for field in dataclasses.fields(kind)}

    @functools.wraps(stock)
    def __init__(self: object, *args: object, **kwargs: object) -> None:
        if names := sorted(foreign & kwargs.keys()):
            raise TypeError(". ".join(_not_a_field(name, kind, spec) for name in names))
        stock(self, *args, **kwargs)

    kind.__init__ = __init__
    changes.record((kind, "__init__"), "", lambda: setattr(kind, "__init__", stock))


def _not_a_field(name: str, kind: type, spec: TrainerSpec) -> str:
    if spec.name != "grpo":
        return _only_for_grpo(name, spec)
    if not outcomes.is_applied("controls-parser"):
        return f"{name} needs regraft.GRPOConfig and the patches `controls`, which are off: remove it"
    return (
        f"{name} is a field of regraft.GRPOConfig, not of {kind.__module__}.{kind.__name__}: "
        "use that class, or derive from it"
    )


def _only_for_grpo(name: str, spec: TrainerSpec) -> str:
    return f"{name} is for GRPO, and {spec.trainer_class} would ignore it: remove it from this config"
