"""`regraft run` with a command: every Python below it is patched."""

import json
import os
import signal
import subprocess
import sys
import venv

import pytest

import projects

ASK = "import sys; assert 'regraft' not in sys.modules; import trl, regraft; print(regraft.report()['dpo'])"
TRAIN = """
import datasets, trl

args = trl.DPOConfig("out", use_cpu=True, bf16=False, max_steps=1, logging_steps=1, report_to="none")
data = datasets.load_dataset("data", split="train")
trainer = trl.DPOTrainer("model", args=args, train_dataset=data)
trainer.train()
with open(f"rank-{args.process_index}-of-{args.world_size}", "w") as file:
    file.write(str(trainer.state.log_history[0]["regraft/fast_path"]))
"""


def run(folder, *arguments, **variables):
    command = [sys.executable, "-m", "regraft_compat", "run", *map(str, arguments)]
    return subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, timeout=600
    )


def logged(folder):
    return json.loads((folder / "out/checkpoint-2/trainer_state.json").read_text())["log_history"]


@pytest.mark.slow
def test_the_trl_command_trains_patched_with_the_files_controls(tmp_path):
    projects.make(tmp_path, "grpo", advantage_clip=0.5)
    (tmp_path / "trl").mkdir()  # a folder of that name does not hide the command
    done = run(tmp_path, "trl", "grpo", "--config", "run.yaml", "--dynamic_sampling", REGRAFT_STRICT="1")
    assert done.returncode == 0, done.stderr
    assert "Controls: advantage_clip=0.5, dynamic_sampling=True." in done.stderr
    assert [entry["regraft/fast_path"] for entry in logged(tmp_path)] == [1, 1]


@pytest.mark.slow
def test_the_trl_command_on_two_ranks(tmp_path):
    projects.make(tmp_path, "dpo")
    launch = "--nproc_per_node 2 --rdzv_backend c10d --rdzv_endpoint 127.0.0.1:0 --local_addr 127.0.0.1"
    done = run(tmp_path, "trl", "dpo", "--config", "run.yaml", *launch.split(), GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "out/checkpoint-2/rng_state_1.pth").exists()
    assert done.stderr.count("regraft: DPO on ") == done.stderr.count("regraft: DPO is done: ") == 1
    assert [entry["regraft/fast_path"] for entry in logged(tmp_path)] == [1, 1]


def test_a_python_below_a_shell_is_patched_once_it_imports_trl(tmp_path):
    done = run(tmp_path, "sh", "-c", '"$0" -c "$1"', sys.executable, ASK)
    assert done.stdout == "dpo: applied\n", done.stderr


def test_a_program_keeps_its_status_and_its_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = 'ran'")
    code = "import sys, sitecustomize; print(sitecustomize.MINE, 'regraft' in sys.modules); sys.exit(7)"
    (tmp_path / "job").write_text(f'#!/bin/sh\nexec "{sys.executable}" -c "{code}"\n')
    assert "cannot be started: Permission denied" in run(tmp_path, "job").stderr
    (tmp_path / "job").chmod(0o755)
    paths = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    done = run(tmp_path, "job", PYTHONPATH=paths)
    assert (done.returncode, done.stdout, done.stderr) == (7, "ran False\n", "")


def test_a_python_without_regraft_says_so(tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    (tmp_path / "regraft").mkdir()  # as a clone beside the user's files
    only_ours = 'PYTHONPATH="${PYTHONPATH%%:*}" other/bin/python -c "import trl"'
    done = run(tmp_path, "sh", "-c", only_ours)
    assert "No module named 'trl'" in done.stderr and "runs stock" not in done.stderr
    (tmp_path / "trl.py").write_text("print('stock')")
    done = run(tmp_path, "sh", "-c", only_ours)
    assert done.stdout == "stock\n" and "has no regraft, so TRL runs stock there" in done.stderr
    done = run(tmp_path, "sh", "-c", only_ours, REGRAFT_STRICT="1")
    assert (done.returncode, done.stdout) == (1, "") and "unset it" in done.stderr


@pytest.mark.parametrize("name", ["PIPE", "XFSZ", "TERM"])
def test_a_program_dies_of_the_signals_that_it_would_alone(name, tmp_path):
    done = run(tmp_path, "sh", "-c", f"ulimit -c 0; kill -{name} $$; echo ignored")
    assert (done.returncode, done.stdout) == (-getattr(signal, f"SIG{name}"), "")


@pytest.mark.parametrize(
    ("name", "text", "way_out"),
    [
        ("dpo.yaml", "use_peft: true", "regraft run trl TRAINER --config FILE"),
        ("job.sh", "trl dpo --config dpo.yaml", "regraft run bash FILE"),
        ("job", "#!/bin/sh\r\ntrue\r\n", "Unix line endings"),
    ],
)
def test_a_file_that_is_no_program_is_not_read_as_python(name, text, way_out, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    (tmp_path / name).chmod(0o755)
    done = run(tmp_path, name)
    assert done.returncode == 2 and way_out in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
def test_torchrun_patches_each_rank(tmp_path):
    projects.make(tmp_path, "dpo")
    (tmp_path / "train.py").write_text(TRAIN)
    launch = "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    done = run(tmp_path, "torchrun", *launch.split(), "train.py", GLOO_SOCKET_IFNAME="lo", REGRAFT_STRICT="1")
    assert done.returncode == 0, done.stderr
    assert [(tmp_path / f"rank-{rank}-of-2").read_text() for rank in (0, 1)] == ["1.0", "1.0"]
