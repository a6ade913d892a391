"""`nox -s compat` checks every TRL release; `nox -s tests` runs the tests. `nox -l` lists the rest."""

import nox

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.reuse_existing_virtualenvs = True
nox.options.sessions = ["lint", "compat", "tests"]

UV = "uv>=0.9.9"


def run_tool(session: nox.Session, name: str, *arguments: str) -> None:
    session.install(UV, "-e", ".")
    session.run("python", "-m", f"tools.{name}", *arguments)


@nox.session
def compat(session: nox.Session) -> None:
    """Check every rule and pin on every TRL release. Arguments go to `regraft check`."""
    session.install("-e", ".")
    session.run("regraft", "check", *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests on the newest TRL. Arguments go to pytest: `-- -m slow` runs the long ones."""
    run_tool(session, "environments", "tests", "pytest", "-m", "not slow", *session.posargs)


@nox.session
def smoke(session: nox.Session) -> None:
    """Train stock and patched on real TRL releases. See `-- --help`."""
    run_tool(session, "smoke", *session.posargs)


@nox.session
def sweep(session: nox.Session) -> None:
    """Train every model family or PEFT method, stock and patched. A first `--cuda` simulates a GPU."""
    arguments, program = session.posargs, ["python", "-m", "tools.sweep"]
    if arguments[:1] == ["--cuda"]:
        session.env["USE_HUB_KERNELS"] = "0"
        device = ["python", "-m", "tools.simulated_cuda", "--kernels", "reference"]
        arguments, program = arguments[1:], [*device, *program]
    run_tool(session, "environments", "tests", *program, *arguments)


@nox.session
def release(session: nox.Session) -> None:
    """Lock, check, train and record a new release of TRL, and raise the caps: `-- VERSION`."""
    run_tool(session, "release", *session.posargs)


@nox.session
def mutants(session: nox.Session) -> None:
    """Edit the newest TRL at random, and see that `regraft check` and the release trial judge rightly."""
    run_tool(session, "environments", "tests", "python", "-m", "tools.mutation", *session.posargs)


@nox.session
def backtest(session: nox.Session) -> None:
    """Try each TRL release with only the rules and digests of the releases before it. See `-- --help`."""
    run_tool(session, "environments", "tests", "python", "-m", "tools.backtest", *session.posargs)


@nox.session
def locks(session: nox.Session) -> None:
    """Lock the TRL releases that have no lock yet, or those given."""
    run_tool(session, "locks", *session.posargs)


@nox.session
def tables(session: nox.Session) -> None:
    """Write the tables in docs/, and the digests of the validated releases, from the recorded results."""
    run_tool(session, "tables", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, format, types and the lines between packages."""
    run_tool(session, "environments", "lint", "ruff", "check")
    for command in (["ruff", "format", "--check"], ["mypy"], ["lint-imports"]):
        session.run("python", "-m", "tools.environments", "lint", *command)


@nox.session
def vllm(session: nox.Session) -> None:
    """Build an environment in which vLLM runs on a CPU, and run its tests there."""
    folder = session.cache_dir.resolve() / "vllm"
    session.install(UV)
    session.run("bash", "tools/vllm_cpu.sh", folder, external=True)
    session.run("uv", "pip", "install", "-p", folder, "-e", ".", external=True)
    script = '. "$0/bin/activate" && . "$0/vllm.env" && exec python -m pytest tests/features/vllm/real "$@"'
    session.run("bash", "-c", script, folder, *session.posargs, external=True)
