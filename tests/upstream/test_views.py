"""The views hold the code to what releases have, and the matrix holds the releases to the views."""

import ast
import os
import re
from pathlib import Path

import platformdirs
import pytest

import regraft
from compat.commands import Project
from regraft.upstream import configs, trainers, views
from regraft_compat.project.config import for_checking
from regraft_compat.sources.catalog import Access, Catalog

SOURCES = {path: path.read_text("utf-8") for path in Path(regraft.__file__).parent.rglob("*.py")}
A_TRAINER = re.compile(r"(self\._|run\.)?(trainer|double)")
ITS_ARGS = re.compile(rf"({A_TRAINER.pattern}\.)?args")


def windowed(module):
    owners = {
        name for view, names in views.VIEWS.items() if view.__module__ == module.__name__ for name in names
    }
    declared = (symbol.rpartition(".") for symbol, version_range in views.attributes() if version_range)
    return {name for owner, _, name in declared if owner in owners}


def undeclared_guesses(source):
    """What `getattr` or `hasattr` asks of a trainer or its args, though no view gives it a version range."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Call(ast.Name("getattr" | "hasattr"), [owner, ast.Constant(str(name)), *_]):
                for pattern, module in (A_TRAINER, trainers), (ITS_ARGS, configs):
                    # Every config is a dataclass.
                    if pattern.fullmatch(ast.unparse(owner)) and name not in {
                        *windowed(module),
                        "__dataclass_fields__",
                    }:
                        yield name


def test_only_an_attribute_with_a_version_range_is_read_with_a_default():
    found = {path: [*undeclared_guesses(text)] for path, text in SOURCES.items() if "attr(" in text}
    assert {path: guesses for path, guesses in found.items() if guesses} == {}


@pytest.mark.parametrize(
    "code", ['getattr(trainer, "toolz", None)', 'hasattr(self._trainer, "beta")', 'getattr(args, "tools", 0)']
)
def test_a_typo_a_needless_default_and_the_wrong_owner_are_found(code):
    assert [*undeclared_guesses(code)]


def test_no_trainer_is_typed_any():
    assert [path for path, text in SOURCES.items() if re.search(r"\b_?trainer: Any\b", text)] == []


def test_a_renamed_attribute_turns_the_check_red(tmp_path, monkeypatch):
    """This needs the package index, or a cache that `nox -s compat` has filled."""
    cache = Path(os.environ.get("REGRAFT_CACHE_DIR") or platformdirs.user_cache_path("regraft"))
    project = Project(tmp_path / "app", cache, None)
    monkeypatch.chdir(project.folder)
    files = Catalog(for_checking().packages, Access(cache_dir=cache)).find("trl", "1.0.0").open()
    project.write(
        {
            f"copy/{path}": re.sub(rb"self\.(reward_weights|tools)\b", rb"self.\1_v2", content)
            for path, content in files.read_many(files.paths)
        }
    )
    outcome = project.run("check", "--against", f"trl={project.folder / 'copy'}")
    assert outcome.status == 1
    broken = {result["pin"] for result in outcome.with_status("broken")}
    assert broken >= {"trl.GRPOTrainer.reward_weights", "trl.GRPOTrainer.tools"}
    assert outcome.statuses("trl.GRPOTrainer.temperature") == {"1.0.0": "ok"}
