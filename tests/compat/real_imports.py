"""Compare the resolver with real imports in the environment that runs this script.

It covers every public name of trl, peft, accelerate and transformers' core, and every field, method and
constructor keyword of the configs and trainers. Names that are gone are asked for too, by trying each
class's members on the others. "Unknown" is allowed; a wrong answer makes the exit status 1.
"""

import argparse
import dataclasses
import importlib
import importlib.util
import inspect
import pkgutil
import sys
import tempfile
import warnings
from collections import Counter
from functools import cache
from pathlib import Path

from regraft_compat.sources import local
from regraft_compat.sources.cache import Cache
from regraft_compat.symbols.answers import Found, presence
from regraft_compat.symbols.fact_store import FactStore
from regraft_compat.symbols.resolver import Resolver
from regraft_compat.symbols.signatures import Signature, signature_of

PACKAGES = ("trl", "transformers", "peft", "accelerate", "torch")
MODULES = [
    *(
        "trl",
        "trl.trainer",
        "trl.models",
        "trl.trainer.utils",
        "trl.import_utils",
        "trl.trainer.grpo_trainer",
    ),
    *("peft", "peft.utils", "accelerate", "accelerate.utils"),
    *("transformers", "transformers.utils", "transformers.generation", "transformers.trainer"),
    *("torch", "torch.nn", "torch.nn.functional", "torch.distributed"),
]
OTHER_CLASSES = [
    "transformers.Trainer",
    "transformers.TrainingArguments",
    "peft.LoraConfig",
    "peft.PeftModel",
    "accelerate.Accelerator",
    "torch.distributed.group",
]
MODEL_SAMPLE = 40  # of transformers' thousands of model names, each of which is slow to import


@cache
def installed(module):
    if module not in PACKAGES:
        return None
    folder = Path(importlib.util.find_spec(module).origin).parent
    return local.load(str(folder), module, module, offline=True, anonymous=True)[0]


def really(dotted):
    """The object; False if there is none; None if a missing optional package hides the truth."""
    module, _, name = dotted.rpartition(".")
    owner = pkgutil.resolve_name(module)
    try:
        return [getattr(owner, name)]
    except AttributeError:
        if inspect.ismodule(owner):
            return None if hasattr(owner, "__path__") and importlib.util.find_spec(dotted) else False
        return [None] if name in getattr(owner, "__dataclass_fields__", ()) else False
    except Exception:
        return None


def module_names(every_model):
    """Call it after `classes`, which loads most of TRL."""
    listed = {}
    loaded = [name for name in sys.modules if name.partition(".")[0] in ("trl", "peft", "accelerate")]
    for name in dict.fromkeys([*MODULES, *loaded]):
        module = importlib.import_module(name)
        homes = getattr(module, "_class_to_module", {}) if name == "transformers" else {}
        models = sorted(n for n, home in homes.items() if home.startswith("models.") and ".auto." not in home)
        skipped = set() if every_model else set(models) - set(models[:: len(models) // MODEL_SAMPLE + 1])
        listed[name] = {n for n in dir(module) if n.isidentifier() and n[0] != "_" and n not in skipped}
    strangers = listed["trl"] | listed["peft"] | listed["trl.trainer.utils"]
    for name in MODULES:
        listed[name] |= strangers
    return [f"{module}.{name}" for module, names in listed.items() for name in sorted(names)]


def classes():
    names = [
        f"trl.{name}" for name in dir(importlib.import_module("trl")) if name.endswith(("Trainer", "Config"))
    ]
    found = {name: really(name) for name in names + OTHER_CLASSES}
    return {name: real[0] for name, real in found.items() if real and inspect.isclass(real[0])}


def compare(resolver, every_model):
    tally, wrong, real_classes = Counter(), [], classes()
    members = {
        name
        for cls in real_classes.values()
        for name in [*dir(cls), *getattr(cls, "__dataclass_fields__", ())]
    }
    asked = [f"{cls}.{name}" for cls in real_classes for name in sorted(members) if not name.startswith("__")]
    for dotted in module_names(every_model) + asked:
        truth, answer = really(dotted), resolver.resolve(dotted)
        on_instances = isinstance(answer, Found) and answer.kind == "instance"  # a class cannot confirm it
        if truth is None or (on_instances and not truth):
            tally["not testable"] += 1
        elif presence(answer) is None:
            tally["unknown"] += 1
        elif presence(answer) == bool(truth):
            tally["present" if truth else "absent"] += 1
        else:
            wrong.append(f"{dotted}: really {'present' if truth else 'absent'}, but {str(answer)[:200]}")
    for dotted, cls in real_classes.items():
        answer = resolver.resolve(dotted)
        signature = signature_of(resolver, answer) if isinstance(answer, Found) else None
        real = list(inspect.signature(cls.__init__).parameters.values())[1:]
        if isinstance(signature, Signature) and not any(p.kind is p.VAR_KEYWORD for p in real):
            tally["constructors"] += 1
            expected = [(p.name, p.default is p.empty) for p in real]
            if expected != [(p.name, p.default is None) for p in signature.parameters]:
                wrong.append(f"{dotted}: the constructor really takes {expected}, not {signature}")
            elif dataclasses.is_dataclass(cls):
                wrong += wrong_defaults(dotted, real, signature)
    return tally, wrong


def wrong_defaults(dotted, real, signature):
    for parameter, (name, _, text) in zip(real, signature.parameters, strict=True):
        literal = text in ("None", "True", "False") or (text or " ")[0] in "'0123456789"
        plain = literal and " " not in text and isinstance(parameter.default, str | float | int | None)
        if plain and repr(parameter.default) != text:
            yield f"{dotted}.{name}: the default is really {parameter.default!r}, not {text}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache-dir", type=Path, help="keeps parsed files between runs")
    parser.add_argument("--every-model", action="store_true", help="not a sample of transformers' models")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        library = FactStore(Cache(options.cache_dir or Path(scratch), print))
        tally, wrong = compare(Resolver(library, installed), options.every_model)
    print(*wrong, f"trl {sys.modules['trl'].__version__}: {len(wrong)} wrong, {dict(tally)}", sep="\n")
    return 1 if wrong or not tally["present"] or not tally["absent"] else 0


if __name__ == "__main__":
    sys.exit(main())
