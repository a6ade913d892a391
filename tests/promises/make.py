"""Store what the importable regraft writes and answers. See README.md."""

import contextlib
import json
import pickle
import shutil
import socket
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import regraft
from promises import commands, surface, training
from regraft.trials import build, measure

PROJECT = """[project]
name = "app"
dependencies = ["{name}>=1.0,<={cap}"]

[tool.regraft]
packages.{name} = {{}}
training = "training"
"""


def write(path, value):
    path.write_text(json.dumps(value, indent=0) + "\n")


def store_training(release):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        fresh = build(training.CASE, Path("output"), patched=True).trainer
        fresh.model.unload().save_pretrained("base")
        fresh.processing_class.save_pretrained("base")
        case = training.ON_BASE.with_options(save_strategy="steps", save_steps=training.SAVED_AT)
        measure(build(case, Path("output"), patched=True))
        spare = shutil.ignore_patterns("README.md", "tokenizer*", "chat_template*")
        shutil.copytree(Path("output", training.CHECKPOINT), training.CHECKPOINT, ignore=spare)
        resumed = training.outcome(training.resume())
        resumed["versions"] = {name: metadata.version(name) for name in ("trl", "transformers", "torch")}
        write(release / "resumed.json", resumed)
        for name in ("base", training.CHECKPOINT):
            shutil.copytree(name, release / name)
        config = regraft.GRPOConfig("output", use_cpu=True, bf16=False, report_to=[], **training.CONTROLS)
        (release / "config.pickle").write_bytes(pickle.dumps(config))


def store_recorded(release):
    """A baseline of `scan` and the results of `cap --run`, and the answers of the commands that read them."""
    baseline, runs, answers = release / "baseline", release / "runs", {}
    baseline.mkdir()
    (baseline / "pyproject.toml").write_text(PROJECT.format(name="lib", cap="2.0"))
    with tempfile.TemporaryDirectory() as folder, commands.project_in(Path(folder), baseline) as project:
        project.spawn(*commands.RECORDED["baseline"].split(), "--write-baseline")
        shutil.copy("regraft-baseline.json", baseline)
    runs.mkdir()
    (runs / "app.py").write_text("import steady\n\nassert steady.WORKS\n")
    (runs / "pyproject.toml").write_text(PROJECT.format(name="steady", cap="1.0"))
    with tempfile.TemporaryDirectory() as folder, commands.project_in(Path(folder), runs) as project:
        project.spawn("cap", "steady", "--run", "python app.py")
        shutil.copytree("training", runs / "training")
    for name, line in commands.RECORDED.items():
        with (
            tempfile.TemporaryDirectory() as folder,
            commands.project_in(Path(folder), release / name) as project,
        ):
            answers[name] = commands.ask_harness(project, line)
    return answers


def store_answers(release):
    stored, answers = release / "project", store_recorded(release)
    (stored / "training").mkdir(parents=True)
    shutil.copy(Path(regraft.__file__).parents[2] / "matrix/training/trl-1.20.0.json", stored / "training")
    with tempfile.TemporaryDirectory() as folder, commands.project_in(Path(folder), stored) as project:
        project.spawn("scan", "app.py", "--write-pins")
        shutil.copy("regraft.toml", stored)
    for name, line in commands.HARNESS.items():
        with tempfile.TemporaryDirectory() as folder, commands.project_in(Path(folder), stored) as project:
            answers[name] = commands.ask_harness(project, line)
    with tempfile.TemporaryDirectory() as folder, commands.project_in(Path(folder), stored) as project:
        answers["pytest"] = commands.ask_plugin(project)
    with contextlib.chdir(release):
        answers |= {name: commands.ask_tool(line) for name, line in (commands.TOOLS | commands.BENCH).items()}
    write(release / "answers.json", answers)
    failed = [name for name, facts in answers.items() if {"exit 2", "exit 3"} & set(facts)]
    assert failed == ["bad usage"], f"an error promises little: {failed}"


def make(release):
    release.mkdir(parents=True)
    (release / "surface.txt").write_text("\n".join(surface.describe()) + "\n")
    store_training(release)
    store_answers(release)
    local = [tempfile.gettempdir(), sys.prefix, str(Path.home()), socket.gethostname(), "127.0.0.1"]
    for path in filter(Path.is_file, release.rglob("*")):
        if found := [text for text in local if text.encode() in path.read_bytes()]:
            sys.exit(f"{path} names this machine: {found}")


if __name__ == "__main__":
    make(Path(sys.argv[1]).resolve())
