"""Let old TRL releases run beside transformers 5, which pip installs with them today.

Each patch keeps to one module, named in full, and applies as that module is imported.
"""

from itertools import takewhile

from regraft.rewriting import Patch, Rule
from regraft.trainers import TRAINERS

_TRANSFORMERS_5 = "transformers>=5"

# To 0.28.0, TRL returns the result of a private transformers function as it is.
_AVAILABILITY_VERSION_RANGES = {
    "deepspeed": "<0.28.1",
    "diffusers": "<0.23.2",
    "fastapi": "<0.28.1",
    "jmespath": ">=0.26.0,<0.28.1",
    "joblib": "<0.28.1",
    "llm_blender": "<0.28.1",
    "math_verify": ">=0.24.0,<0.28.1",
    "mergekit": "<0.28.1",
    "pydantic": "<0.28.1",
    "requests": "<0.28.1",
    "unsloth": "<0.28.1",
    "uvicorn": "<0.28.1",
    "vllm": "<0.23.2",
    "vllm_ascend": "<0.28.1",
    "weave": ">=0.24.0,<0.28.1",
}

AVAILABILITY = Patch(
    name="repair-availability",
    why="transformers 5 answers with a tuple, which is always true, so TRL imports packages that are absent.",
    trainers=tuple(TRAINERS),
    needed_with=_TRANSFORMERS_5,
    rules=tuple(
        Rule(
            name=f"repair-{package.replace('_', '-')}-available",
            target=f"trl.import_utils.is_{package}_available",
            version_range=version_range,
            anchor="return $answer",
            replacement="return _regraft.repairs.available($answer)",
            why=f"Say that {package} is installed only if it is.",
        )
        for package, version_range in _AVAILABILITY_VERSION_RANGES.items()
    ),
)


def _warnings_issued(trainer: str, package: str, version_range: str) -> Rule:
    return Rule(
        name=f"repair-{trainer}-warnings" + ("-experimental" if "experimental" in package else ""),
        target=f"{package}.{trainer}_trainer.{trainer.upper()}Trainer.__init__",
        version_range=version_range,
        anchor="model.warnings_issued",
        replacement="_regraft.repairs.warnings_issued(model)",
        why="Models of transformers 5 have no record of the warnings that they gave.",
    )


_VISION_MODELS = Rule(
    name="repair-dpo-vision-models",
    target="trl.trainer.dpo_trainer.DPOTrainer.__init__",
    version_range="<0.22.3",
    anchor="MODEL_FOR_VISION_2_SEQ_MAPPING_NAMES",
    replacement="_regraft.repairs.vision_model_types()",
    obsoletes="transformers.models.auto.modeling_auto.MODEL_FOR_VISION_2_SEQ_MAPPING_NAMES",
    why="transformers 5 lists vision-language models under another name.",
)


def _trainer_repair(trainer: str, *rules: Rule) -> Patch:
    return Patch(
        name=f"repair-{trainer}",
        why=f"{trainer.upper()}Trainer uses parts of transformers that version 5 removed.",
        trainers=(trainer,),
        needed_with=_TRANSFORMERS_5,
        rules=rules,
    )


PATCHES: tuple[Patch, ...] = (
    AVAILABILITY,
    _trainer_repair("grpo", _warnings_issued("grpo", "trl.trainer", "<0.27.2")),
    _trainer_repair("dpo", _VISION_MODELS, _warnings_issued("dpo", "trl.trainer", "<0.27.2")),
    _trainer_repair(
        "kto",
        _warnings_issued("kto", "trl.trainer", "<0.25.2"),
        _warnings_issued("kto", "trl.experimental.kto", ">=0.26.0,<0.27.2"),
    ),
)


def module_of(rule: Rule) -> str:
    return ".".join(takewhile(str.islower, rule.target.split(".")[:-1]))


MODULES = tuple(dict.fromkeys(module_of(rule) for repair in PATCHES for rule in repair.rules))
