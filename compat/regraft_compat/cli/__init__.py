"""The `regraft` command. Each subcommand is a module of this package, loaded only when it is used."""

import importlib.util

import click

_COMMANDS = ("check", "history", "scan", "cap", "diff", "doctor", "run", "bench", "plan")


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS or not importlib.util.find_spec(f"{__name__}.{cmd_name}"):
            return None
        return importlib.import_module(f"{__name__}.{cmd_name}").command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="regraft")
def main() -> None:
    """Faster trainers for TRL, and the checks that keep code working across upstream releases."""
