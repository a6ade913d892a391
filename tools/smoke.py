"""Train stock and patched in one environment per TRL release."""

import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import click
from packaging.utils import canonicalize_name

from regraft.core import caps
from regraft.upstream.sources.installed import TRUST
from tools import ROOT, results
from tools.environments import Environment
from tools.locks import TORCH, lock_file, locked_releases, resolve
from tools.selection import anchors, eras
from tools.uv import PYTHON, UvFailed

# And the folder of its results.
SUITES = {
    "release": "",
    "families": "families",
    "adapters": "adapters",
    "options": "options",
    "random": "random",
}
SWEEPS = ("families", "adapters")
CASES = 75  # of the random suite
_MOVING = ("transformers", "peft", "accelerate")
_TIME_LIMIT = 7200  # seconds; a deadlock must end


@dataclass(frozen=True)
class Plan:
    suites: tuple[str, ...]
    folder: Path | None  # where to record the results
    dependencies: tuple[str, ...] = ()
    newest: bool = False
    tests: tuple[str, ...] = ()
    cases: int = CASES
    seed: int = 0
    above_caps: bool = False


def run_release(release: str, plan: Plan) -> bool:
    started = time.monotonic()
    try:
        name, lock = _name_and_lock(release, plan)
        environment = Environment(name, lock, "smoke")
        environment.install()
    except UvFailed as error:
        click.echo(f"trl-{release}: could not be installed, so nothing is known: {error}")
        return False
    versions = {package: _pinned(lock)[package] for package in results.STACK} | {"python": PYTHON}
    with environment.shared_bytecode():
        outcomes = [_run_suite(environment, suite, versions, plan) for suite in plan.suites]
    for passed, output in outcomes:
        shown = output.strip().rpartition("\n")[2] if passed else f"FAILED\n{output}"
        click.echo(f"{name}: {shown}")
    if not outcomes:
        click.echo(f"{name}: installed in {time.monotonic() - started:.0f} s")
    return all(passed for passed, _ in outcomes)


def _name_and_lock(release: str, plan: Plan) -> tuple[str, str]:
    lock, asked = lock_file(release).read_text(), _pinned("\n".join(plan.dependencies))
    if plan.newest:
        limits = {package: "" if plan.above_caps else caps.supported()[package] for package in _MOVING}
        ranges = [f"{package}{limit}" for package, limit in limits.items() if package not in asked]
        lock = resolve(release, also=[*ranges, *plan.dependencies])
    elif asked:
        lock = resolve(release, also=plan.dependencies, prefer=lock)
    named = dict.fromkeys([*(_MOVING if plan.newest else ()), *asked])
    return "+".join([f"trl-{release}", *(f"{name}-{_pinned(lock)[name]}" for name in named)]), lock


def _pinned(lines: str) -> dict[str, str]:
    pins = (line.partition("==") for line in lines.split())
    return {canonicalize_name(name): version for name, _, version in pins}


def _run_suite(
    environment: Environment, suite: str, versions: dict[str, str], plan: Plan
) -> tuple[bool, str]:
    made_by = results.maker() if plan.folder else {}
    with tempfile.TemporaryDirectory() as scratch:
        record = Path(scratch, "record")
        if suite in SWEEPS:
            command = ["python", "-m", "tools.sweep", suite, f"--seed={plan.seed}", f"--log={record}"]
        else:
            command = ["pytest", *_pytest_arguments(suite, plan, record)]
        try:
            done = subprocess.run(
                [environment.programs / command[0], *command[1:]],
                cwd=ROOT,
                env=environment.variables | {TRUST: "1"},  # the suites judge a new release, not the trial
                capture_output=True,
                text=True,
                timeout=_TIME_LIMIT,
            )
            passed, output = done.returncode == 0, done.stdout + (done.stderr if done.returncode else "")
        except subprocess.TimeoutExpired:
            passed, output = False, f"no end after {_TIME_LIMIT} s"
        read = results.logged_cases if suite in SWEEPS else results.recorded_cases
        cases = read(record) if record.is_file() else []
    passed = passed and bool(cases)
    if plan.folder:
        path = plan.folder / SUITES[suite] / f"{environment.folder.name}.json"
        results.write(path, versions, made_by, passed, cases)
    return passed, output


def _pytest_arguments(suite: str, plan: Plan, junit: Path) -> list[str]:
    arguments = [f"tests/parity/test_{suite}.py"]
    if suite == "release":
        arguments += [*plan.tests, "-m", "not slow"]
    elif suite == "random":
        arguments += [f"--cases={plan.cases}", f"--cases-seed={plan.seed}"]
    arguments += ["-q", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider"]
    return [
        *arguments,
        f"--basetemp={junit.parent}/tests",
        f"--junitxml={junit}",
        "-o",
        "junit_family=xunit1",
    ]


def _expand(words: tuple[str, ...]) -> list[str]:
    locked = locked_releases()
    groups = {"all": locked, "anchors": anchors(locked), "newest": locked[-1:]}
    releases = [release for word in words for release in groups.get(word, [word])] or eras(locked)
    if unlocked := [release for release in releases if release not in locked]:
        names = " ".join(unlocked)
        raise click.UsageError(f"no lock for trl {names}: if it is a release, run `nox -s locks -- {names}`")
    return list(dict.fromkeys(releases))


def _check_pins(_: object, __: object, pins: tuple[str, ...]) -> tuple[str, ...]:
    for pin in pins:
        if not re.fullmatch(r"[\w.-]+==[\w.+!]+", pin) or pin.startswith("trl=="):
            raise click.BadParameter(f"expected a dependency of TRL as NAME==VERSION, found {pin!r}")
    return pins


@click.command(epilog=f"Every lock has {TORCH}.")
@click.argument("releases", nargs=-1)
@click.option(
    "--with", "dependencies", multiple=True, callback=_check_pins, help="NAME==VERSION to use instead."
)
@click.option("--newest", is_flag=True, help="Use the newest dependencies under the caps, not the lock's.")
@click.option("--above-caps", is_flag=True, help="As --newest, but whatever the caps say.")
@click.option("--suite", "suites", multiple=True, type=click.Choice(list(SUITES)), default=["release"])
@click.option(
    "--tests", multiple=True, type=click.Path(exists=True), help="Run these with the release suite."
)
@click.option("--cases", type=click.IntRange(1), default=CASES, help="Of the random suite, for each release.")
@click.option("--seed", type=int, default=0, help="Of the random suite and the sweeps.")
@click.option("--results", "folder", type=Path, help="Record the results in this folder.")
@click.option("--install-only", is_flag=True, help="Make the environments and stop.")
@click.option("--jobs", type=click.IntRange(1), default=min(4, os.cpu_count() or 1), help="Releases at once.")
def main(
    releases: tuple[str, ...],
    dependencies: tuple[str, ...],
    newest: bool,
    above_caps: bool,
    suites: tuple[str, ...],
    tests: tuple[str, ...],
    cases: int,
    seed: int,
    folder: Path | None,
    install_only: bool,
    jobs: int,
) -> None:
    """Train on RELEASES: versions, `newest`, `anchors` or `all`. Without any, on one release of each era."""
    if tests and "release" not in suites:
        raise click.UsageError("--tests run with the release suite: add --suite release")
    chosen = _expand(releases)
    plan = Plan(
        () if install_only else suites,
        folder,
        dependencies,
        newest or above_caps,
        tests,
        cases,
        seed,
        above_caps,
    )
    with ThreadPoolExecutor(jobs) as pool:
        outcomes = list(pool.map(lambda release: run_release(release, plan), chosen))
    failed = [release for release, passed in zip(chosen, outcomes, strict=True) if not passed]
    click.echo(f"{len(chosen) - len(failed)} of {len(chosen)} passed" + "".join(f"; not {r}" for r in failed))
    sys.exit(bool(failed))


if __name__ == "__main__":
    main(prog_name="nox -s smoke --")
