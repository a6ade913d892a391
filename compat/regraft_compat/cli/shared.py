"""What check, history, scan and cap have in common: options, progress, output and exit status."""

import functools
import gc
import importlib
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import click

from regraft_compat.claims.evaluation import Evaluator
from regraft_compat.errors import BadUsage, Exit, Unavailable
from regraft_compat.parallel import usable_processes
from regraft_compat.project.config import Config
from regraft_compat.project.files import replace_file
from regraft_compat.reports import json_data
from regraft_compat.reports.document import Document, printable
from regraft_compat.sources.catalog import Access, Catalog

ALL_FORMATS = ("table", "json", "markdown", "junit", "html", "sarif", "github")

FILE = click.Path(dir_okay=False, path_type=Path)


def repeated(*names: str, metavar: str, help: str, **more: Any) -> Callable:
    return click.option(*names, multiple=True, metavar=metavar, help=f"{help} May be repeated.", **more)


against_option = repeated(
    "--against", metavar="PACKAGE=RELEASE", help="Only this release: a version, folder, wheel or git+URL@REF."
)
_OPTIONS = (
    click.option("--verbose", "-v", is_flag=True, help="Show diffs and whole lists."),
    click.option(
        "--config",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="A matrix file or a pyproject.toml.",
    ),
    click.option("--index-url", metavar="URL", help="The package index. By default, pip's or uv's."),
    repeated(
        "--send-credentials-to",
        "credential_hosts",
        metavar="HOST",
        help="Let this host, which the project names, have variables and credentials.",
    ),
    click.option(
        "--cache-dir",
        type=click.Path(file_okay=False, path_type=Path),
        envvar="REGRAFT_CACHE_DIR",
        show_envvar=True,
        help="Where releases and verdicts are kept.",
    ),
    click.option("--offline", is_flag=True, help="Use only what is in the cache."),
    click.option(
        "--timeout",
        type=click.FloatRange(0, 3600, min_open=True),
        default=Access.timeout,
        metavar="SECONDS",
        help="How long a silent server is waited for.",
    ),
)


@dataclass(frozen=True)
class Invocation:
    access: Access
    config_file: Path | None

    def evaluator(self, config: Config) -> Evaluator:
        progress = click.get_current_context().with_resource(_progress())
        access = replace(self.access, project=config.declarations.indexes)
        return Evaluator(Catalog(config.packages, access), progress, usable_processes())


def harness_command(
    name: str, formats: Sequence[str], empty: dict[str, Any], describe: Callable[[Any], Document]
) -> Callable[[Callable], click.Command]:
    """Make a command of a function that returns a report. `empty` is its JSON when it gets no answer."""

    choice = click.Choice(formats)
    formatting = (
        click.option("--format", "form", type=choice, default="table", help="How to print the report."),
        repeated(
            "--report", "reports", type=(choice, FILE), metavar="FORMAT FILE", help="Also write it to a file."
        ),
    )

    def decorate(answer: Callable) -> click.Command:
        @functools.wraps(answer)
        def command(form: str, reports: Sequence[tuple[str, Path]], verbose: bool, **own: Any) -> None:
            access = Access(**{each.name: own.pop(each.name) for each in fields(Access) if each.name in own})
            gc.set_threshold(200_000, 20, 100)  # syntax trees are many small objects with no cycles
            try:
                report = answer(Invocation(access, own.pop("config")), **own)
                document = describe(report)
                document.is_full |= verbose
                for wanted, file in reports:
                    replace_file(
                        file, f"{click.unstyle(_rendered(name, wanted, report, document))}\n".encode()
                    )
            except (BadUsage, Unavailable, KeyboardInterrupt) as error:
                cause = str(error) or "interrupted before there was an answer"
                click.get_current_context().close()
                click.echo(f"Error: {printable(cause)}", err=True)
                if form == "json":
                    _print(json.dumps({"schema": json_data.SCHEMA, **empty, "error": cause}))
                sys.exit(Exit.BAD_USAGE if isinstance(error, BadUsage) else Exit.UNDETERMINED)
            except Exception:  # Python's own status, 1, would say that a pin is broken
                traceback.print_exc()
                sys.exit(Exit.UNDETERMINED)
            click.get_current_context().close()
            try:
                _publish(name, form, report, document)
            except (OSError, KeyboardInterrupt) as error:
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the exit fails again
                if not isinstance(error, BrokenPipeError):  # as with `| head`, which is no fault
                    cause = getattr(error, "strerror", "interrupted")
                    click.echo(f"Error: cannot write the report: {cause}", err=True)
                    sys.exit(Exit.UNDETERMINED)
            sys.exit(report.exit)

        options = reversed([*formatting, *_OPTIONS])
        return click.command(name)(functools.reduce(lambda f, option: option(f), options, command))

    return decorate


def _publish(name: str, form: str, report: Any, document: Document) -> None:
    for warning in report.warnings:
        click.echo(f"warning: {printable(warning)}", err=True)
    _print(_rendered(name, form, report, document), as_utf8=form != "table")
    if form not in ("table", "github"):  # the report goes to a program or a file, so the log gets the gist
        doubts = [item for item in document.items if item.state in ("unknown", "warning")]
        for item in doubts[:10] if name == "check" else ():
            click.echo(printable(f"{item.state}: {item.message}".partition("\n")[0]), err=True)
        click.echo(printable(document.summary), err=True)


def _rendered(name: str, form: str, report: Any, document: Document) -> str:
    if form == "json":
        answer = getattr(json_data, f"of_{name}")(report)
        return json.dumps({"schema": json_data.SCHEMA, **answer, "warnings": report.warnings})
    renderer = importlib.import_module(f"regraft_compat.reports.{'terminal' if form == 'table' else form}")
    return renderer.render(document)


def _print(text: str, as_utf8: bool = True) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    click.echo(text.encode() if as_utf8 else text.encode(encoding, "backslashreplace").decode(encoding))


@contextmanager
def _progress() -> Iterator[Callable[[int, int], None]]:
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = ("Reading releases", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(
        *columns, console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total, refresh=True)
