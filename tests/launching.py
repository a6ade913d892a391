"""Start two real ranks on this machine's loopback interface."""

import os
import subprocess
import sys
from pathlib import Path


def torchrun(*arguments, timeout=900):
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
