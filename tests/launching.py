"""Start two real ranks on this machine's loopback interface."""

import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest


def torchrun(*arguments, timeout=1800):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]  # any free port
    variables = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")])),
    }
    command = [*launcher, *map(str, arguments)]
    with subprocess.Popen(
        command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as job:
        try:
            output, _ = job.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            job.terminate()  # torchrun then ends its ranks, which a kill would leave behind
            output = f"{job.communicate()[0]}\nno end after {timeout} s: a deadlock?"
    return subprocess.CompletedProcess(command, job.returncode, output)


@pytest.fixture(scope="session")
def on_two_ranks(request, tmp_path_factory):
    """A function from a test's parameter `job` to each rank's outcome. See `ranks.py`.

    Starting the ranks takes longer than training does, so the selected tests' jobs share one launch.
    """
    users = (
        item for item in request.session.items if request.fixturename in getattr(item, "fixturenames", ())
    )
    # A process that has used FSDP cannot go back to DDP.
    jobs = sorted((item.callspec.params["job"] for item in users), key=lambda job: ":fsdp2:" in job)

    def stage_of(job):
        return tuple(re.findall(r":zero\d:", job))  # each needs processes of its own

    @functools.cache
    def launch(stage):
        folder = tmp_path_factory.mktemp("ranks")
        return folder, torchrun(
            "-m", "ranks", folder, *(job for job in jobs if stage_of(job) == stage)
        ).stdout

    def outcomes(job):
        folder, output = launch(stage_of(job))
        files = [folder / f"{job}-{rank}.json" for rank in (0, 1)]
        if not all(map(Path.exists, files)):
            pytest.fail("\n".join(re.findall(r"^\[rank.*", output, re.M)[-40:]) or output)
        return [json.loads(file.read_text()) for file in files]

    return outcomes
