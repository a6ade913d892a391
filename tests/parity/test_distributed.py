import pytest

from parity.ranks import SCENARIOS

# In the default test run; the rest are slow. ZeRO's all run where DeepSpeed is installed.
QUICK = {
    "ddp": {"small-batches", "other-tier", "out-of-memory"},
    "fsdp2": {"grpo-lora", "kto-full", "live-check"},
    "zero2": SCENARIOS,
    "zero3": SCENARIOS,
}


def jobs():
    for launch, quick in QUICK.items():
        for scenario in SCENARIOS:
            marks = () if scenario in quick else pytest.mark.slow
            yield pytest.param(f"parity.ranks:{launch}:{scenario}", marks=marks, id=f"{launch}-{scenario}")


@pytest.mark.parametrize("job", list(jobs()))
def test_two_ranks_make_stocks_update(job, on_two_ranks):
    if ":zero" in job:
        pytest.importorskip("deepspeed")
    for outcome in on_two_ranks(job):
        assert outcome == {
            "ranks": 2,
            "wrapped": True,
            "differences": [],
            "equal weights": True,
            "tier": "as expected",
            "fused": "as expected",
        }
