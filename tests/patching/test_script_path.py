import subprocess
import sys


def test_a_script_finds_its_own_folder_as_under_python(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os; os.chdir(os.pardir); print(__file__, os.path.isfile(__file__))"
    )
    plain, run = (
        subprocess.check_output([sys.executable, *launcher, "train.py"], cwd=tmp_path, text=True)
        for launcher in ([], ["-m", "regraft_compat", "run"])
    )
    assert run == plain and run.endswith(" True\n")
