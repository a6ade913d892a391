"""What `bench` and `plan` share: trainer settings on the command line, and their need of torch."""

import json
from collections.abc import Sequence
from typing import Any

import click

from regraft.tools import doctor

_WORDS = {"true": True, "false": False, "none": None}


def _parse(_: click.Context, __: click.Parameter, pairs: Sequence[str]) -> dict[str, Any]:
    settings = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not (name and equals):
            raise click.BadParameter(f"expected NAME=VALUE, found {pair!r}")
        try:
            settings[name] = json.loads(text)
        except ValueError:
            settings[name] = _WORDS.get(text.lower(), text)
    return settings


set_option = click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_parse,
    help="A setting by its name in TRL. The value is JSON, or else text. Repeat it for more.",
)
format_option = click.option("--format", "form", type=click.Choice(["table", "json"]), default="table")


def require(*packages: str) -> None:
    if missing := [package for package in packages if not doctor.installed(package)]:
        raise click.UsageError(f'this needs {", ".join(missing)}: install regraft with its "train" extra')
