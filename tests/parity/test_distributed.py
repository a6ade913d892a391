import functools
import json
import re

import pytest

from launching import torchrun
from parity.ranks import SCENARIOS

# The launches of each group share their processes, since starting the ranks takes longer than training does.
GROUPS = [("ddp", "fsdp2"), ("zero2",), ("zero3",)]
# In the default test run; the rest are slow. ZeRO's all run where DeepSpeed is installed.
QUICK = {"ddp": {"small-batches", "other-tier", "kto-lora"}, "fsdp2": {"grpo-lora", "dpo-full"}}


def cases():
    for launch in sum(GROUPS, ()):
        for scenario in SCENARIOS:
            marks = () if scenario in QUICK.get(launch, SCENARIOS) else pytest.mark.slow
            yield pytest.param(launch, scenario, marks=marks)


@pytest.fixture(scope="module")
def launched(request, tmp_path_factory):
    """A function that trains a group's selected cases, once."""
    selected = [item.callspec.params for item in request.session.items if item.path == request.path]

    @functools.cache
    def run(group):
        folder = tmp_path_factory.mktemp(group[0])
        jobs = ["{launch}:{scenario}".format(**case) for case in selected if case["launch"] in group]
        return folder, torchrun("-m", "parity.ranks", folder, *jobs)

    return run


@pytest.mark.parametrize(("launch", "scenario"), list(cases()))
def test_two_ranks_make_stocks_update(launch, scenario, launched):
    if launch.startswith("zero"):
        pytest.importorskip("deepspeed")
    folder, job = launched(next(group for group in GROUPS if launch in group))
    for rank in (0, 1):
        outcome = folder / f"{launch}-{scenario}-{rank}.json"
        assert outcome.exists(), "\n".join(re.findall(r"^\[rank.*", job.stdout, re.M)[-40:]) or job.stdout
        assert json.loads(outcome.read_text()) == {
            "ranks": 2,
            "wrapped": True,
            "differences": [],
            "equal weights": True,
            "tier": "as expected",
            "fused": "as expected",
        }
