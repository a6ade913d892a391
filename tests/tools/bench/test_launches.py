"""Counts of a GPU's launches, the predictions from them, and the budgets that the fast path must keep."""

import dataclasses
import gc
import json
import sys

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from regraft.engine import devices
from regraft.engine.devices import kernels, recording
from regraft.tools import doctor
from regraft.tools.bench import isolation, shapes, suite
from regraft.tools.bench.launches import branches, job, narrow, parts
from regraft.tools.bench.launches.counting import Counting, Counts
from regraft.tools.bench.launches.predicting import WORKS, Assumptions, Predictor, recordings
from regraft_compat.cli import main

CPU = torch.device("cpu")
TOKENS = ("token", "flash_token", "hybrid_token", "images_token")
X = torch.ones(4, 8)
ENDS = [torch.tensor([0, 4], dtype=torch.int32)] * 2


def counted(work, *arguments):
    counting = Counting(*arguments)
    with counting.installed():
        work()
    return counting.counts


@pytest.mark.parametrize(
    ("work", "launches", "waits"),
    [
        (lambda: (X + X).relu().sum(), 3, 0),
        (lambda: (X.T[1:].unsqueeze(0).detach(), torch.empty(3), X.to(X.dtype)), 0, 0),
        (lambda: X.T.reshape(-1), 1, 0),
        (lambda: torch.inference_mode()(torch.nn.functional.linear)(X[None].double(), X.double()), 3, 0),
        (lambda: X.sum().item(), 1, 1),
        (lambda: X[X > 0], 2, 1),
        (lambda: (X.tolist(), X.cpu()), 0, 2),
        (lambda: torch._foreach_copy_(list(torch.empty(4, 8)), list(X)), 1, 0),
        (lambda: kernels.rms_norm(X, X[0], 1e-6), 1, 0),
        (lambda: kernels.flash_attention([X[:, None]] * 3, ENDS, [4, 4], None, None), 1, 0),
        (lambda: devices.upload_all(CPU, np.arange(3), np.arange(2)), 1, 0),
        (lambda: (torch.from_numpy(np.arange(3)).to(CPU), torch.tensor([1], device=CPU)), 0, 2),
    ],
)
def test_known_operators_are_counted(work, launches, waits, as_gpu):
    assert +counted(work) == +Counts(launches=launches, kernels=launches, waits=waits)


def test_a_replay_is_one_launch_of_all_its_kernels():
    recorded, _ = recording.record(lambda: (X @ X.T).relu().view(-1).sum(), CPU)
    assert counted(lambda: (recorded.replay(), recorded.replay())) == Counts(launches=2, kernels=6)


def test_joined_adapters_are_not_taken_for_a_layers_weights():
    hidden, frozen, adapters = torch.ones(5, 12), torch.ones(6, 12), [torch.ones(3, 12), torch.ones(3, 12)]
    of_frozen = counted(lambda: hidden @ frozen.T, adapters, 3)
    of_joined = counted(lambda: hidden @ torch.cat(adapters).T, adapters, 3)
    assert (of_frozen["flops"], of_frozen["bytes"]) == (2 * 5 * 12 * 6, 0)
    assert (of_joined["flops"], of_joined["bytes"]) == (0, hidden.nbytes)


def test_a_replayed_token_costs_its_kernels_and_the_recording():
    def seconds(launches, kernels, completion=256):
        others = Counts(launches=1, kernels=1, tokens=1)
        found = {"token": Counts(launches=launches, kernels=kernels), "grpo": others, "no_grad": others}
        assumed = dataclasses.replace(Assumptions(), completion=completion)
        return Predictor(found, True, shapes.QWEN3["0.6B"], assumed).step_seconds("grpo")

    reading = 2 * 595_984_384 / 2.6e12  # Qwen3-0.6B, without its norms
    assert seconds(3000, 3000) - seconds(2000, 2000) == pytest.approx(256 * 1000 * 12e-6)
    replayed = 256 * (reading + 1000 * 2e-6) + 5 * 1000 * 12e-6
    assert seconds(1000, 1000) - seconds(30, 1000) == pytest.approx(256 * 1000 * 12e-6 - replayed)
    assert (recordings(500, 256), recordings(500, 257), recordings(4000, 1001)) == (1, 2, 2)


def extrapolated(patched):
    """From two and four layers: each further pair adds the same."""
    two, four, more = parts.count(patched, 2), parts.count(patched, 4), narrow.LAYERS // 2 - 1
    return {
        name: parts.Counts({key: n + more * (four[name][key] - n) for key, n in counts.items()})
        for name, counts in two.items()
    }


@pytest.fixture(scope="module")
def sides():
    if reason := branches.obstacle():
        pytest.skip(reason)
    gc.freeze()
    return {patched: extrapolated(patched) for patched in (False, True)}


def test_stock_counts(sides):
    if doctor.installed("trl") != "1.20.0":
        pytest.skip("each release has its own")
    assert {name: (counts["launches"], counts["waits"]) for name, counts in sides[False].items()} == {
        "token": (2788, 1),
        "flash_token": (2788, 1),
        "grpo": (10806, 14),
        "no_grad": (3143, 3),
        "dpo": (12515, 26),
        "kto": (17339, 35),
        "rloo": (10785, 14),
        "sft": (10849, 10),
        "reward": (10815, 8),
        "hybrid_token": (2273, 1),
        "hybrid_grpo": (8806, 15),
        "hybrid_no_grad": (2557, 4),
        "images_token": (2343, 1),
        "images_grpo": (14599, 18),
        "images_no_grad": (4466, 7),
    }
    seconds = [found["predicted_stock_seconds"] for found in job.summary(*sides.values())["predictions"]]
    assert seconds[:12:3] == pytest.approx([8.80, 0.25, 0.41, 0.30], abs=0.006)
    assert seconds[2:12:3] == pytest.approx([12.25, 1.34, 2.30, 1.65], abs=0.006)


@pytest.mark.parametrize(
    ("part", "what", "most"),
    [
        *((part, "launches", 60) for part in TOKENS),
        *((part, "kernels", 1200) for part in TOKENS),
        *((part, "waits", 1) for part in TOKENS),
        ("grpo", "launches", 5500),
        ("dpo", "launches", 6500),
        ("kto", "launches", 4500),
        *((part, "launches", 4000) for part in ("rloo", "sft", "reward", "hybrid_grpo")),
        ("images_grpo", "launches", 9500),
    ],
)
def test_budget(sides, part, what, most):
    assert 0 < sides[True][part][what] <= most


@pytest.mark.parametrize(
    ("work", "size", "least"),
    [
        ("grpo", "0.6B", 8),
        ("grpo", "8B", 4),
        ("dpo", "0.6B", 3.5),
        ("dpo", "8B", 3),
        ("kto", "0.6B", 3.5),
        ("kto", "8B", 3),
        ("sft", "8B", 2.5),
        ("reward", "8B", 4),
        ("hybrid", "8B", 4),
        ("images", "8B", 4),
    ],
)
def test_predicted_ratio(sides, work, size, least):
    predictions = job.summary(*sides.values())["predictions"]
    (found,) = (found for found in predictions if (found["work"], found["size"]) == (work, size))
    assert found["predicted_ratio"] >= least


def test_without_pillow_only_the_pictures_are_left_out(sides, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert list(narrow.other_models(2)) == ["hybrid"]
    without = ({part: n for part, n in side.items() if "images" not in part} for side in sides.values())
    assert {found["work"] for found in job.summary(*without)["predictions"]} == WORKS.keys() - {"images"}


@pytest.mark.slow
def test_extrapolation_gives_the_counts_of_all_layers(sides):
    whole = parts.count(patched=True)
    for name, counts in sides[True].items():
        assert [whole[name][key] for key in ("launches", "kernels", "waits")] == [
            counts[key] for key in ("launches", "kernels", "waits")
        ]


def test_predictions_are_marked_and_their_assumptions_printed(sides, monkeypatch, tmp_path):
    monkeypatch.setattr(job, "on_host", lambda _, patched: sides[patched])
    result = CliRunner().invoke(main, ["bench", "launches", "--output", str(tmp_path)])
    assert result.exit_code == 0 and "PREDICTED for an H100" in result.stdout and "12 us" in result.stdout
    document = json.loads((tmp_path / "bench.json").read_text())["launches"]
    assert f"{document['counts'][0]['stock']['launches']:,}" in result.stdout
    assert f"{document['predictions'][0]['predicted_ratio']:.2f}x" in result.stdout


def test_a_patched_side_that_fell_back_gives_no_figures(sides, monkeypatch):
    def on_host(function, patched):
        return isolation.guarded(function, (patched, 2)) if patched else sides[False]

    monkeypatch.setattr(job, "on_host", on_host)
    monkeypatch.setenv("REGRAFT_DISABLE", "grpo-rollouts")
    result = CliRunner().invoke(main, ["bench", "launches"])
    assert result.exit_code == 3 and "PREDICTED" not in result.stdout
    assert "not counted: patched: FellBack" in result.stdout and "REGRAFT_DISABLE" in result.stdout


def test_decoding_that_is_not_replayed_is_a_fallback(sides):
    case = narrow.case("grpo", 2)
    case.arguments["model"].model.norm.register_forward_hook(lambda *_: None)
    with branches.as_on_cuda(), pytest.raises(parts.FellBack, match="replayed steps"):
        parts._token(case, patched=True)


@pytest.mark.parametrize(("names", "status"), [(["launches"], 3), ([], 0)])
def test_an_old_trl_is_named(names, status, monkeypatch):
    monkeypatch.setattr(doctor, "installed", lambda _: "1.0.0")
    monkeypatch.setattr(suite, "default_names", lambda: ["launches"])
    result = CliRunner().invoke(main, ["bench", *names])
    assert result.exit_code == status and "launches: left out: TRL 1.0.0 is too old" in result.stdout
