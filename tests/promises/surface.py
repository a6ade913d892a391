"""What a program can name, one line each, so that a removal is a missing line."""

import dataclasses
import importlib
import inspect
import re
import typing
from pathlib import Path
from types import SimpleNamespace

import click

import regraft
import regraft_compat
from regraft_compat import pytest_plugin
from regraft_compat.cli import main

DOCUMENTED = ("regraft", "regraft.trials")
# Names and counts that a release had. Each has an upgrade step in CHANGELOG.md.
WITHDRAWN = {
    "patch walks",
    "walks: parts that trained already",
    "reference-switch: checkpointing switched from memory",
}


def describe():
    lines = [*_names(), *_controls(), *_report(), *_commands(), *_pytest_flags(), *_variables()]
    return sorted(set(lines))


def _names():
    for module in map(importlib.import_module, DOCUMENTED):
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            yield path
            if inspect.isclass(value) and issubclass(value, BaseException):
                yield from (f"{path} is a {base.__name__}" for base in value.__mro__[1:-2])
            elif not name.endswith(("Trainer", "Config")):  # the rest of those is TRL's
                yield from _signature(path, value)
                yield from _members(path, value) if inspect.isclass(value) else ()


def _members(path, owner):
    for name, member in vars(owner).items():
        if not name.startswith("_") and isinstance(member, property):
            yield f"{path}.{name}"
        elif not name.startswith("_") and inspect.isfunction(member):
            yield from _signature(f"{path}.{name}", member)


def _signature(path, function):
    required = []
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        yield f"{path}({each.name}) is {each.kind.description}"
        if each.kind <= each.POSITIONAL_OR_KEYWORD:
            yield f"{path}({each.name}) is at {place}"
        if each.default is not each.empty:
            yield f"{path}({each.name}) defaults to {each.default!r}"
        elif each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            required.append(each.name)
    yield f"{path} requires ({', '.join(required)})"


def _controls():
    controls = next(base for base in regraft.GRPOConfig.__mro__[1:] if base.__module__.startswith("regraft"))
    for field in dataclasses.fields(controls):
        yield f"regraft.GRPOConfig({field.name}) defaults to {field.default!r}"


def _report():
    report = regraft.patch()
    yield from (f"patch {name}" for name in report)
    entry = type(report["grpo"])
    yield from (f"report field {field.name}" for field in dataclasses.fields(entry))
    yield from (f"report state {state}" for state in typing.get_args(typing.get_type_hints(entry)["state"]))


def _commands():
    context = click.Context(main)
    for command in (main, *(main.get_command(context, name) for name in main.list_commands(context))):
        path = "regraft" if command is main else f"regraft {command.name}"
        yield f"{path} needs {sum(each.required for each in command.params)} values"
        arguments = [each for each in command.params if isinstance(each, click.Argument)]
        yield from (f"{path} argument {place} takes {each.nargs}" for place, each in enumerate(arguments))
        for option in (each for each in command.params if isinstance(each, click.Option)):
            for flag in (*option.opts, *option.secondary_opts):
                yield f"{path} {flag}" + ("" if option.is_flag else " VALUE") + " ..." * option.multiple
                yield from (f"{path} {flag} {choice}" for choice in getattr(option.type, "choices", ()))
                if not option.is_flag and isinstance(option.default, str | int | float):
                    yield f"{path} {flag} defaults to {option.default}"


def _pytest_flags():
    flags = []
    group = SimpleNamespace(addoption=lambda flag, action, **_: flags.append(f"pytest {flag} {action}"))
    pytest_plugin.pytest_addoption(SimpleNamespace(getgroup=lambda *_: group))
    return flags


def _variables():
    for package in (regraft, regraft_compat):
        for path in Path(package.__file__).parent.rglob("*.py"):
            yield from (f"variable {name}" for name in re.findall(r'"(REGRAFT_\w+)"', path.read_text()))
