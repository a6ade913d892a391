"""Run under torchrun: `-m ranks FOLDER MODULE:JOB...`.

Each module has `save_models(job)`, which runs before the ranks have met, and `run_job(job, folder)`.
What that returns is written to FOLDER/MODULE:JOB-RANK.json.
"""

import gc
import importlib
import json
import os
import sys
from pathlib import Path

import torch.distributed as dist


def main(folder, *names):
    gc.disable()  # the imports make many objects and no garbage
    pairs = (name.split(":", 1) for name in names)
    jobs = [(importlib.import_module(module), job) for module, job in pairs]
    gc.freeze()
    gc.enable()
    for module, job in jobs:
        module.save_models(job)
    for name, (module, job) in zip(names, jobs, strict=True):
        outcome = module.run_job(job, Path(folder))
        Path(folder, f"{name}-{os.environ['RANK']}.json").write_text(json.dumps(outcome))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
