"""No files import each other: not in a function, under TYPE_CHECKING, or through a package's `__init__`."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def import_graph(folders):
    files = {
        ".".join(path.relative_to(folder).with_suffix("").parts).removesuffix(".__init__"): path
        for folder in folders
        for path in folder.rglob("*.py")
    }
    return {module: imported_by(module, files) for module in files}


def imported_by(module, files):
    package = module if files[module].stem == "__init__" else module.rpartition(".")[0]
    named = set()
    for node in ast.walk(ast.parse(files[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            named |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = package.rsplit(".", node.level - 1)[0] if node.level else None
            source = ".".join(filter(None, (base, node.module)))
            named |= {name if (name := f"{source}.{alias.name}") in files else source for alias in node.names}
    # Importing a module runs its packages' `__init__`, but those of the importer have begun already.
    entered = {parent for name in named for parent in parents(name)} - {module, *parents(module)}
    return (named | entered) & files.keys()


def parents(name):
    return {name.rsplit(".", depth)[0] for depth in range(1, name.count(".") + 1)}


def cycle_in(*folders):
    try:
        graphlib.TopologicalSorter(import_graph(folders)).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_no_files_import_each_other():
    assert cycle_in(ROOT / "patches", ROOT / "compat") is None


@pytest.mark.parametrize(
    "files",
    [
        {"a.py": "import b", "b.py": "def f():\n    import a"},
        {"a.py": "import b", "b.py": "if TYPE_CHECKING:\n    from a import A"},
        {"a.py": "from p import inner", "p/__init__.py": "import a", "p/inner.py": ""},
        {"p/__init__.py": "from .inner import f", "p/inner.py": "from p import NAME"},
    ],
    ids=["in a function", "for types", "through __init__", "with its own package"],
)
def test_each_kind_of_cycle_is_found(files, tmp_path):
    (tmp_path / "p").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert cycle_in(tmp_path)


def test_the_commands_help_imports_no_training_library():
    """Listing the commands imports each of them."""
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "regraft_compat", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "regraft.tools.bench.tables" in imported
    assert not imported & {"torch", "transformers", "trl"}
