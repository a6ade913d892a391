"""Which of regraft's trainers an object is. Hooks in transformers' own classes also meet all others."""

from regraft.trainers import TRAINERS, TrainerSpec
from regraft.upstream import releases


def of_trainer(trainer: object) -> TrainerSpec | None:
    names = _trl_classes(type(trainer))
    return next((spec for spec in _covered() if spec.trainer_class in names), None)


def of_config(kind: type) -> TrainerSpec | None:
    names = _trl_classes(kind)
    return next((spec for spec in _covered() if spec.config_class in names), None)


def title_of(trainer: object) -> str:
    """After its nearest class of TRL's: GKD for a GKDTrainer, although its kind is SFT."""
    own = next(base for base in type(trainer).__mro__ if base.__module__.startswith("trl."))
    return own.__name__.removesuffix("Trainer")


def _covered() -> list[TrainerSpec]:
    return [spec for spec in TRAINERS.values() if releases.has(spec.version_range)]


def _trl_classes(kind: type) -> set[str]:
    return {base.__name__ for base in kind.__mro__ if base.__module__.startswith("trl.")}
