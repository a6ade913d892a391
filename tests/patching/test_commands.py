import json
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from click.testing import CliRunner

from launching import torchrun
from regraft.tools import doctor
from regraft_compat.cli import main

PLAIN_SCRIPT = """
import json, os, sys
assert __name__ == "__main__" and "torch" not in sys.modules
from neighbour import NAME
from trl import DPOTrainer
import regraft
with open(f"{sys.argv[1]}/{os.environ.get('RANK', 0)}.json", "w") as file:
    json.dump([NAME, sys.argv[2:], regraft.report()["dpo"].state], file)
"""


def regraft(*arguments):
    return CliRunner().invoke(main, arguments)


def run(*arguments, cwd=None):
    command = [sys.executable, "-m", "regraft_compat", "run", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


def test_diff_gives_each_rule_and_the_true_line_numbers():
    result = regraft("diff", "dpo")
    lines = result.stdout.splitlines()
    assert result.exit_code == 0 and lines[0].startswith("# ")
    assert lines[lines.index("# DPOTrainer.compute_ref_log_probs") + 1].startswith("# dpo-")
    assert any(line.startswith("+") and "_regraft." in line for line in lines)
    assert "GRPOTrainer" not in result.stdout
    start = next(number for number, line in enumerate(lines) if line.startswith("--- "))
    stock = Path(lines[start].removeprefix("--- ")).read_text().split("\n")
    first = int(lines[start + 2].removeprefix("@@ -").partition(",")[0])
    assert lines[start + 3][1:] == stock[first - 1]


def test_diff_of_an_unknown_name_lists_the_known():
    result = regraft("diff", "ppo")
    assert result.exit_code == 2 and "'grpo'" in result.stderr


def test_doctor_trains_each_trainer():
    result = regraft("doctor")
    assert result.exit_code == 0, result.output
    assert metadata.version("trl") in result.stdout and result.stdout.count("trains:") == 7
    assert "  grpo: applied\n" in result.stdout


@pytest.mark.parametrize(
    ("package", "version", "status", "text"),
    [
        ("transformers", "4.40.0", 1, "pip install 'transformers"),
        ("torch", None, 1, "error: torch is not installed"),
        ("vllm", "99.0", 0, "warning: vllm 99.0 is above the cap"),
    ],
)
def test_doctor_gives_the_constraint(monkeypatch, package, version, status, text):
    installed = doctor.installed
    monkeypatch.setattr(doctor, "installed", lambda name: version if name == package else installed(name))
    result = regraft("doctor")
    assert result.exit_code == status and text in result.stdout, result.output


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_run_patches_an_unmodified_script_on_each_rank(ranks, tmp_path):
    (tmp_path / "neighbour.py").write_text("NAME = 'beside the script'")
    (tmp_path / "train.py").write_text(PLAIN_SCRIPT)
    arguments = tmp_path / "train.py", tmp_path, "--help", "-m", "two words"
    program = Path(sys.executable).with_name("regraft")
    start = ["--no-python", program] if program.exists() else ["-m", "regraft_compat"]
    job = torchrun(*start, "run", *arguments) if ranks == 2 else run(*arguments)
    assert job.returncode == 0, job.stderr or job.stdout
    for rank in range(ranks):
        seen = json.loads((tmp_path / f"{rank}.json").read_text())
        assert seen == ["beside the script", ["--help", "-m", "two words"], "applied"]


@pytest.mark.parametrize(
    ("script", "status", "text"),
    [("raise SystemExit(7)", 7, ""), ("raise EOFError('cut short')", 1, "EOFError: cut short")],
)
def test_run_ends_as_the_script_does(tmp_path, script, status, text):
    (tmp_path / "ends.py").write_text(script)
    for arguments in (["ends.py"], ["-m", "ends"]):
        done = run(*arguments, cwd=tmp_path)
        assert done.returncode == status and text in done.stderr


def test_run_without_the_script(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "")  # `run` adds to it, which would patch every later test's children
    result = regraft("run", "nowhere.py")
    assert result.exit_code == 2 and "there is no file 'nowhere.py'" in result.stderr
