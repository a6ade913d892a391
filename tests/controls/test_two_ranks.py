from pathlib import Path

from launching import torchrun


def test_the_controls_on_two_ranks(tmp_path):
    job = torchrun(Path(__file__).with_name("ranks.py"), tmp_path)
    assert job.returncode == 0, job.stdout
    assert "rank 1 of 2 agrees" in job.stdout
