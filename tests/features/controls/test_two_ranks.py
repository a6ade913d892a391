from pathlib import Path

import pytest

from launching import torchrun

SCRIPT = Path(__file__).with_name("ranks.py")


def test_the_controls_on_two_ranks(tmp_path):
    checks = ["advantages_and_skipping", "refilling", "replaying", "prefetching_and_resuming"]
    job = torchrun(SCRIPT, tmp_path, *checks, "waiting_in_the_background")
    assert job.returncode == 0, job.stdout
    assert "rank 1 of 2 agrees" in job.stdout


@pytest.mark.slow
def test_all_controls_at_once_and_then_an_error_in_one_ranks_background(tmp_path):
    job = torchrun(SCRIPT, tmp_path, "everything_in_float16", "failing_in_one_background", timeout=300)
    assert "[rank1]: KeyError: 'no answer'" in job.stdout, job.stdout
    assert "a deadlock?" not in job.stdout
