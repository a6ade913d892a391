import pytest

from launching import torchrun

MODULE = "features.controls.ranks"
CHECKS = (
    "advantages_and_skipping",
    "refilling",
    "replaying",
    "prefetching_and_resuming",
    "waiting_in_the_background",
)


@pytest.mark.parametrize("job", [f"{MODULE}:{check}" for check in CHECKS], ids=CHECKS)
def test_the_controls_on_two_ranks(job, on_two_ranks):
    assert on_two_ranks(job) == ["rank 0 of 2 agrees", "rank 1 of 2 agrees"]


@pytest.mark.slow
def test_all_controls_at_once_and_then_an_error_in_one_ranks_background(tmp_path):
    jobs = f"{MODULE}:everything_in_float16", f"{MODULE}:failing_in_one_background"
    job = torchrun("-m", "ranks", tmp_path, *jobs, timeout=300)
    assert "[rank1]: KeyError: 'no answer'" in job.stdout, job.stdout
    assert "a deadlock?" not in job.stdout
