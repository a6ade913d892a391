"""The `regraft` command. Each subcommand is a module, loaded only when it is used."""

import importlib

import click

_PACKAGES = dict.fromkeys(("check", "history", "scan", "cap", "diff"), __name__)
_PACKAGES |= dict.fromkeys(("doctor", "run", "bench", "plan"), "regraft.tools.commands")


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_PACKAGES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _PACKAGES:
            return None
        return importlib.import_module(f"{_PACKAGES[cmd_name]}.{cmd_name}").command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="regraft")
def main() -> None:
    """Faster trainers for TRL, and the checks that keep code working across upstream releases."""
