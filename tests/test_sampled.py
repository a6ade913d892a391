import itertools
import subprocess
import sys
from pathlib import Path

AXES = {"x": "abc", "y": "de", "z": "fg"}


def test_the_default_run_has_each_value_and_the_slow_run_all_other_combinations(tmp_path):
    marks = "".join(
        f"@pytest.mark.parametrize({name!r}, {list(values)})\n" for name, values in reversed(AXES.items())
    )
    (tmp_path / "test_it.py").write_text(
        f"import pytest\n@pytest.mark.sampled\n{marks}def test(x, y, z): ..."
    )
    (tmp_path / "pytest.ini").write_text(f"[pytest]\npythonpath = {Path(__file__).parent}\nmarkers = slow")
    (tmp_path / "conftest.py").write_text("pytest_plugins = ['sampled']")

    def selected(expression):
        command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", expression]
        lines = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
        return [line.rstrip("]").partition("[")[2].split("-") for line in lines if "::" in line]

    quick, slow = selected("not slow"), selected("slow")
    assert len(quick) == 3 and {value for case in quick for value in case} == set("abcdefg")
    assert sorted(map(tuple, quick + slow)) == list(itertools.product(*AXES.values()))
