"""Lock each TRL release with the dependencies of its day."""

import tempfile
from collections.abc import Iterable
from datetime import date
from pathlib import Path

import click
from packaging.version import Version
from pypi_simple import PyPISimple

from regraft.core import caps
from tools import ROOT
from tools.uv import PYTHON, UvFailed, uv

LOCKS = ROOT / "matrix" / "locks"
TORCH = "torch==2.13.0"  # one for all, so that the environments share its files
DEPENDENCIES = ("peft", "requests", "pillow")  # LoRA; imported but not required by old GRPO; images
ALSO_NEEDED = {"1.15.0": ["triton==3.7.1"]}  # its stock head is a kernel; a CPU build of torch has no Triton


def lock_file(release: str) -> Path:
    return LOCKS / f"trl-{release}.txt"


def locked_releases() -> list[str]:
    return sorted((path.stem.removeprefix("trl-") for path in LOCKS.glob("trl-*.txt")), key=Version)


def resolve(release: str, *, also: Iterable[str] = (), prefer: str = "", day: date | None = None) -> str:
    """`name==version` lines. Those in `prefer` stay unless `also` needs them to move.

    What only torch needs is left to the installer, since it differs by platform and build.
    """
    wanted = [f"trl=={release}", *DEPENDENCIES, *also]
    torch = next((line for line in wanted if line.startswith("torch==")), TORCH)
    with tempfile.TemporaryDirectory() as folder:
        lock, excluded = Path(folder, "lock.txt"), Path(folder, "excluded.txt")
        lock.write_text(prefer)
        excluded.write_text("torch\n")
        options = ["--python-version", PYTHON, "--no-header", "--no-annotate", "--excludes", str(excluded)]
        options += ["--exclude-newer", f"{day}T23:59:59Z"] if day else []
        uv("pip", "compile", "-", "--output-file", lock, *options, stdin="\n".join(wanted))
        lines = {*lock.read_text().split(), torch, *(ALSO_NEEDED.get(release, []) if torch == TORCH else [])}
    return "".join(f"{line}\n" for line in sorted(lines, key=lambda line: line.partition("==")[0]))


def release_days() -> dict[str, date]:
    """Each stable release from the oldest supported one on, those above the cap too."""
    with PyPISimple() as index:
        files = index.get_project_page("trl").packages
    days = {file.version: file.upload_time.date() for file in files if file.version and file.upload_time}
    return {
        release: day
        for release, day in days.items()
        if not Version(release).is_prerelease
        and (caps.within(release, caps.supported()["trl"]) or caps.above_cap("trl", release))
    }


@click.command()
@click.argument("releases", nargs=-1)
def main(releases: tuple[str, ...]) -> None:
    """Write a lock for each of RELEASES, or for every release that has none."""
    days = release_days()
    if unknown := [release for release in releases if release not in days]:
        raise click.UsageError(f"the index has no supported, dated release {', '.join(unknown)} of trl")
    for release in releases or sorted(days.keys() - set(locked_releases()), key=Version):
        try:
            lock_file(release).write_text(resolve(release, day=days[release]))
        except UvFailed as error:
            raise click.ClickException(f"trl {release}: {error}") from error
        click.echo(f"wrote {lock_file(release).relative_to(ROOT)}")


if __name__ == "__main__":
    main()
