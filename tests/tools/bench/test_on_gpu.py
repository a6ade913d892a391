"""The whole command on the simulated CUDA device, without a network. Its times there mean nothing."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from on_gpu import why_there_is_no_device

ROOT = Path(__file__).parents[3]
WORKLOADS = ["grpo-tiny", "dpo-tiny", "reward-tiny"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "memory", "half"),
    [("9.0", "80GiB", "bfloat16"), ("7.5", "15GiB", "float16")],
    ids=["H100", "T4"],
)
def test_bench_runs_offline_to_its_end(capability, memory, half, tmp_path):
    if reason := why_there_is_no_device():
        pytest.skip(reason)
    pytest.importorskip("triton")
    device = [
        "tools.simulated_cuda",
        "--capability",
        capability,
        "--memory",
        memory,
        "--kernels",
        "reference",
    ]
    command = [Path(sys.executable).with_name("regraft"), "bench", "parity", *WORKLOADS]
    command += ["--no-peers", "--output", tmp_path]
    environment = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(tmp_path / "empty"),
        "USE_HUB_KERNELS": "1",
    }
    done = subprocess.run(
        [sys.executable, "-m", *device, *command], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"Half precision on this GPU is {half}. Stock has no Hub kernels, because" in done.stdout
    document = json.loads((tmp_path / "bench.json").read_text())
    assert document["machine"]["kind"] == "GPU" and document["left_out"] == []
    assert all(result["agree"] for result in document["parity"])
    assert sum(f" {half} " in result["name"] for result in document["parity"]) == 2
    assert [result["name"] for result in document["workloads"]] == WORKLOADS
    for result in document["workloads"]:
        assert result["speedup"] > 0 and result["limit_seconds"] > 0
        assert result["patched"]["layer_tokens"] < result["stock"]["layer_tokens"]
        assert min(result[side]["added_bytes"] for side in ("stock", "patched")) > 0
