"""The command line, and the way in which the device reaches other processes."""

import os
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from on_gpu import why_there_is_no_device

ROOT = Path(__file__).parents[2]
DESCRIBE = (
    "import torch; count = torch.cuda.device_count();"
    " print(count, count and (torch.cuda.get_device_capability(), torch.cuda.mem_get_info()[1]))"
)


def launch(*arguments, **variables):
    """With -S, the launcher has only the standard library."""
    command = [sys.executable, "-S", "-m", "tools.simulated_cuda", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)


@pytest.fixture
def device():
    if reason := why_there_is_no_device():
        pytest.skip(reason)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gpus", "0", "true"], "not a number from 1 to 16"),
        (["--capability", "sm90", "true"], "such as 7.5"),
        (["--memory", "lots", "true"], "such as 16GiB"),
        (["--memory", "0GB", "true"], "such as 16GiB"),
        ([], "give a command"),
        (["no-such-program"], "cannot be started"),
    ],
)
def test_bad_input_is_named(arguments, message):
    done = launch(*arguments)
    assert done.returncode == 2 and message in done.stderr


def test_the_command_keeps_its_options_its_status_and_its_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('own')")
    script = "import sys; print(sys.argv[1:], 'torch' in sys.modules); sys.exit(3)"
    done = launch(sys.executable, "-c", script, "--gpus", "5", PYTHONPATH=str(tmp_path))
    assert (done.returncode, done.stdout.splitlines()[-2:]) == (3, ["own", "['--gpus', '5'] False"])


@pytest.mark.usefixtures("device")
def test_the_device_reaches_the_children_of_regraft_run(tmp_path):
    """Also one with a PYTHONPATH and a folder of its own, and with only the GPUs that are visible to it."""
    (script := tmp_path / "parent.py").write_text(
        textwrap.dedent(f"""
            import os, subprocess, sys
            print(any(type(finder).__name__ == "_UntilTrl" for finder in sys.meta_path), flush=True)
            os.chdir({str(tmp_path)!r})
            own = dict(PYTHONPATH=".", CUDA_VISIBLE_DEVICES="1")
            for more in (dict(), own, dict(CUDA_VISIBLE_DEVICES="")):
                subprocess.run([sys.executable, "-c", {DESCRIBE!r}], env=os.environ | more)
        """)
    )
    options = "--gpus", 2, "--capability", "8.6", "--memory", "1.5GB"
    done = launch(*options, sys.executable, "-m", "regraft_compat", "run", sys.executable, script)
    wanted = ["True", "2 ((8, 6), 1500000000)", "1 ((8, 6), 1500000000)", "0 0"]
    assert done.stdout.splitlines() == wanted, done.stderr


@pytest.mark.usefixtures("device")
def test_without_a_compiler_the_error_names_it(tmp_path):
    done = launch(sys.executable, "-c", "import torch", PATH=str(tmp_path), XDG_CACHE_HOME=str(tmp_path))
    assert done.returncode == 1 and "compiled with g++, which is not on PATH" in done.stderr


def test_a_cuda_build_of_torch_is_refused(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/version.py").write_text("__version__, cuda = '2.13.0+cu130', '13.0'")
    done = launch(sys.executable, "-c", "import torch", PYTHONPATH=str(tmp_path))
    assert done.returncode == 1 and "needs a CPU build of torch" in done.stderr


@pytest.mark.slow
@pytest.mark.usefixtures("device")
def test_processes_that_start_together_compile_once(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        runs = list(
            pool.map(lambda _: launch(sys.executable, "-c", DESCRIBE, XDG_CACHE_HOME=str(tmp_path)), "123")
        )
    assert [run.stdout[0] for run in runs] == ["1"] * 3
    assert sum("Compiling" in run.stderr for run in runs) == 1


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize(
    ("has_compiler", "lines"),
    [
        (
            True,
            [
                "1 passed, 1 skipped, 1 error",
                "2 failed",
                "assert 1 == 2",
                "device-side assert",
                "Exit status 7",
            ],
        ),
        (False, ["4 skipped", "4 tests of CUDA code were skipped: the simulated CUDA device needs g++"]),
    ],
)
def test_the_marker_passes_on_each_outcome(has_compiler, lines, tmp_path):
    shutil.copytree(ROOT / "tools/simulated_cuda", tmp_path / "tools/simulated_cuda")
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = -p on_gpu")
    (tmp_path / "test_marked.py").write_text(
        textwrap.dedent("""
            import os, pytest, torch
            pytestmark = pytest.mark.gpu
            def test_fails(): assert torch.cuda.device_count() == 2
            def test_skips(): pytest.skip()
            def test_hides():
                with pytest.raises(RuntimeError): torch.ones(1).cuda()[torch.tensor([1])]
            def test_dies(): os._exit(7)
        """)
    )
    variables = {"PYTHONPATH": str(ROOT / "tests")} | ({} if has_compiler else {"PATH": str(tmp_path)})
    command = [sys.executable, "-m", "pytest", "-rs"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)
    assert [line for line in lines if line not in done.stdout] == [], done.stdout
