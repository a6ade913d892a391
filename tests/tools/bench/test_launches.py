"""Counts of a GPU's launches, host times, and the budgets that the fast path must keep."""

import contextlib
import functools
import gc
import json
import sys

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from regraft.emulation import attention, graph, kernels
from regraft.emulation.counting import Counting, Counts
from regraft.engine.device import upload_all
from regraft.tools import doctor
from regraft.tools.bench import isolation, suite
from regraft.tools.bench.launches import branches, host_time, job, narrow, parts, sides, steps
from regraft.tools.bench.launches.host_time import BETWEEN, Ratio
from regraft.tools.bench.launches.sides import Side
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
        (lambda: attention.varlen([X[:, None]] * 3, ENDS, [4, 4], None, None), 1, 0),
        (lambda: upload_all(CPU, np.arange(3), np.arange(2)), 1, 0),
        (lambda: (torch.from_numpy(np.arange(3)).to(CPU), torch.tensor([1], device=CPU)), 0, 2),
    ],
)
def test_known_operators_are_counted(work, launches, waits, as_gpu):
    assert +counted(work) == +Counts(launches=launches, kernels=launches, waits=waits)


def test_a_replay_is_one_launch_of_all_its_kernels():
    captured, _ = graph.capture(lambda: (X @ X.T).relu().view(-1).sum(), CPU)
    assert counted(lambda: (captured.replay(), captured.replay())) == Counts(launches=2, kernels=6)


def test_joined_adapters_are_not_taken_for_a_layers_weights():
    hidden, frozen, adapters = torch.ones(5, 12), torch.ones(6, 12), [torch.ones(3, 12), torch.ones(3, 12)]
    of_frozen = counted(lambda: hidden @ frozen.T, adapters, 3)
    of_joined = counted(lambda: hidden @ torch.cat(adapters).T, adapters, 3)
    assert (of_frozen["flops"], of_frozen["bytes"]) == (2 * 5 * 12 * 6, 0)
    assert (of_joined["flops"], of_joined["bytes"]) == (0, hidden.nbytes)


@pytest.fixture(scope="module")
def countable():
    if reason := branches.obstacle():
        pytest.skip(reason)
    gc.freeze()


@pytest.fixture(scope="module")
def counts(countable):
    """A function from a side to its counts. Each takes many seconds, so the default run has only one."""
    return functools.cache(parts.count)


@pytest.fixture(scope="module")
def measured(counts):
    """One side's counts for all, and host times that are made up, so that no test depends on a clock."""
    timed = dict.fromkeys([*counts(Side.PATCHED), *host_time.NAMES], Ratio(0.6, 0.7, 0.8))
    return job.Measurements(dict.fromkeys(Side, counts(Side.PATCHED)), dict.fromkeys(Side, timed))


@pytest.mark.slow
def test_plain_stocks_counts(counts):
    if doctor.installed("trl") != "1.21.0":
        pytest.skip("each release has its own")
    found = {name: (part["launches"], part["waits"]) for name, part in counts(Side.PLAIN).items()}
    assert [found[name] for name in ("token", "grpo", "no_grad", "dpo")] == [
        (2788, 1),
        (10806, 14),
        (3143, 3),
        (12515, 26),
    ]


@pytest.mark.slow
def test_hub_kernels_and_tuning_save_launches_and_bytes_but_no_matmul(counts):
    plain, stock, tuned = (counts(side)["packed_sft"] for side in (Side.PLAIN, Side.STOCK, Side.TUNED))
    assert plain["launches"] > stock["launches"] > tuned["launches"]
    assert plain["bytes"] > stock["bytes"] > tuned["bytes"]
    # Forward, again for checkpointing, and the gradient of the input.
    for found in (plain, stock, tuned):
        assert found["flops"] / found["tokens"] == pytest.approx(3 * 2 * narrow.SHAPE.layer_weights)


@pytest.mark.slow
def test_dropout_is_one_kernel_for_each_adapter(counts):
    stock = counts(Side.STOCK)
    assert stock["dropout_token"]["kernels"] - stock["token"]["kernels"] == 7 * narrow.LAYERS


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
def test_budget(counts, part, what, most):
    assert 0 < counts(Side.PATCHED)[part][what] <= most


def test_spare_memory_saves_the_recomputation(counts):
    kept, recomputed = (counts(Side.PATCHED)[part] for part in ("packed_sft", "recomputed_packed_sft"))
    assert kept["flops"] / kept["tokens"] == pytest.approx(2 * 2 * narrow.SHAPE.layer_weights, rel=0.03)
    assert kept["launches"] < 0.8 * recomputed["launches"]


def test_without_pillow_only_the_images_are_left_out(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert list(narrow.other_models(2)) == ["hybrid"]


@pytest.mark.slow
def test_extrapolation_gives_the_counts_of_all_layers(counts):
    whole = parts.count_layers(Side.PATCHED, narrow.LAYERS)
    for name, part in counts(Side.PATCHED).items():
        assert [whole[name][key] for key in ("launches", "kernels", "waits")] == [
            part[key] for key in ("launches", "kernels", "waits")
        ]


def test_a_round_is_compared_with_itself_so_that_a_busy_moment_cancels():
    rounds = [({"dpo": 0.5 * load, BETWEEN: 0.1 * load}, {"dpo": load, BETWEEN: 9}) for load in (1, 4, 2)]
    assert host_time.ratios(rounds) == {"dpo": (0.5,) * 3, BETWEEN: pytest.approx((0.1,) * 3)}


def test_the_timed_flash_attention_is_the_real_one_in_a_single_call(as_gpu):
    states = [torch.randn(tokens, heads, 8) for tokens, heads in ((5, 4), (9, 2), (9, 2))]
    ends = [torch.tensor(x, dtype=torch.int32) for x in ([0, 3, 5], [0, 3, 9])]
    for window in (None, 2):
        arguments = states, ends, [3, 6], None, window
        torch.testing.assert_close(host_time._flash_attention(*arguments), attention.varlen(*arguments))


@pytest.mark.slow
def test_every_part_that_is_predicted_is_timed(counts):
    with isolation.host_process() as plain, isolation.host_process() as patched:
        found = host_time.measure({Side.PLAIN: plain, Side.PATCHED: patched}, layers=2, rounds=2)
    assert found[Side.PLAIN].keys() == {*counts(Side.PLAIN), *host_time.NAMES}
    assert found[Side.PATCHED].keys() == found[Side.PLAIN].keys() - {"token", "dropout_token"}
    assert found[Side.PLAIN]["dpo"] == (1, 1, 1) and min(found[Side.PATCHED].values()).low > 0


def test_predictions_are_marked_and_have_ranges_and_assumptions(measured, monkeypatch, tmp_path):
    monkeypatch.setattr(job, "measure", lambda: measured)
    result = CliRunner().invoke(main, ["bench", "launches", "--output", str(tmp_path)])
    assert result.exit_code == 0 and "PREDICTED for an H100" in result.stdout
    assert "18 (15 to 21) us" in result.stdout and "0.70 (0.60-0.80)" in result.stdout
    document = json.loads((tmp_path / "bench.json").read_text())["launches"]
    assert f"{document['counts'][0]['stock']['launches']:,}" in result.stdout
    assert {found["work"] for found in document["predictions"]} == steps.STEPS.keys()
    for found in document["predictions"]:
        assert all(key.startswith("predicted_") for key in found.keys() - {"work", "title", "size"})
        for side, key in (("stock", "predicted_ratio"), ("tuned", "predicted_ratio_to_tuned")):
            low, high = found[f"{key}_range"]
            assert found[key] == found[f"predicted_{side}_seconds"] / found["predicted_patched_seconds"]
            assert low < found[key] < high and f"{found[key]:.1f}x ({low:.1f}-{high:.1f})" in result.stdout


def test_a_patched_side_that_fell_back_gives_no_figures(countable, monkeypatch):
    def in_process(function, *arguments):
        return isolation.guarded(function, arguments)

    monkeypatch.setattr(job, "host_process", lambda: contextlib.nullcontext(in_process))
    monkeypatch.setenv("REGRAFT_DISABLE", "grpo-rollouts")
    result = CliRunner().invoke(main, ["bench", "launches"])
    assert result.exit_code == 3 and "PREDICTED" not in result.stdout
    assert "not counted: patched: FellBack" in result.stdout and "REGRAFT_DISABLE" in result.stdout


def test_decoding_that_is_not_replayed_is_a_fallback(countable):
    case = narrow.case("grpo", 2)
    case.arguments["model"].model.norm.register_forward_hook(lambda *_: None)
    with sides.running(Side.PATCHED), pytest.raises(parts.FellBack, match="no decoding step was replayed"):
        parts._token(case, patched=True)


@pytest.mark.parametrize(("names", "status"), [(["launches"], 3), ([], 0)])
def test_an_old_trl_is_named(names, status, monkeypatch):
    monkeypatch.setattr(doctor, "installed", lambda _: "1.0.0")
    monkeypatch.setattr(suite, "default_names", lambda: ["launches"])
    result = CliRunner().invoke(main, ["bench", *names])
    assert result.exit_code == status and "launches: left out: TRL 1.0.0 is too old" in result.stdout
