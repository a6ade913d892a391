"""`regraft bench` on tiny models. No test here looks at how long anything took."""

import json
import os
import sys
from xml.etree import ElementTree

import pytest
import torch
from click.testing import CliRunner
from torch.utils.checkpoint import checkpoint

from regraft import trials
from regraft.engine.kernels import logprobs, selfcheck, tiling
from regraft.tools.bench import chart, comparing, heads, isolation, long_rows, runs, texts, workloads
from regraft.tools.bench.matmuls import MatmulClock
from regraft.trainers import TRAINERS
from regraft.trials import Case
from regraft.trials.models import load_model
from regraft_compat.cli import main

TINY = Case(
    "dpo", prompt=(10, 10), completion=(5, 5), accumulation=1, options={"gradient_checkpointing": True}
)


def bench(*arguments):
    return CliRunner().invoke(main, ["bench", *map(str, arguments)])


@pytest.fixture
def in_process(monkeypatch):
    """As on a GPU, where one process makes all runs; a test's own patches then reach them."""
    for module in (comparing, heads):
        monkeypatch.setattr(module, "isolated", lambda _, function, *args: isolation.guarded(function, args))
    monkeypatch.setattr(workloads, "built_in", lambda on_gpu: {"tiny": TINY})


@pytest.fixture
def wrong_gradients(monkeypatch):
    """Only where the trainer asks for its metrics: the probe would notice, and choose stock code."""

    def too_steep(logits, targets, transform, request, gain=None, right=logprobs.statistics):
        return right(logits, targets, transform, request, gain and gain * (1.1 if request.extras else 1))

    monkeypatch.setattr(logprobs, "statistics", too_steep)


def test_a_workload_gives_json_and_a_chart(monkeypatch, tmp_path):
    monkeypatch.setattr(workloads, "built_in", lambda on_gpu: {"<b>&tiny": TINY})
    result = bench("<b>&tiny", "--set", "beta=0.2", "--format", "json", "--output", tmp_path / "out")
    assert result.exit_code == 0, result.output
    document = json.loads(result.stdout)
    assert document == json.loads((tmp_path / "out/bench.json").read_text()) and document["schema"] == 1
    (found,) = document["workloads"]
    assert found["agree"] is True and "dpo: tier: packed" in found["notes"] and found["product_share"] > 0
    stock, patched = found["stock"], found["patched"]
    assert found["speedup"] == pytest.approx(stock["step_seconds"] / patched["step_seconds"])
    for side in (stock, patched):  # four pairs of rows, each with its end token
        assert side["tokens_per_second"] * side["step_seconds"] == pytest.approx(8 * 16)
    # Policy and reference; packed, a pair has one prompt and no last tokens.
    assert (stock["layer_tokens"], patched["layer_tokens"]) == (2 * 8 * 16, 2 * 4 * 20)
    assert "<b>&tiny" in list(ElementTree.parse(tmp_path / "out/bench.svg").getroot().itertext())


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="weighs a process")
def test_a_process_is_weighed_and_its_death_is_reported():
    problem = heads.Problem("grpo", False, 2, 512, 8, 2**14)
    logits = 1024 * 2**14 * 4
    full, tiled = (
        isolation.isolated("memory", heads._measure, name, problem, 1)[1]
        for name in ("full logits", "regraft")
    )
    assert 2 * logits < full < 5 * logits and tiled < logits / 2
    with pytest.raises(isolation.Failed, match="its process died"):
        isolation.isolated("time", os._exit, 9)


def test_runs_that_differ_exit_1(in_process, wrong_gradients):
    result = bench("tiny")
    assert (
        result.exit_code == 1 and "NO" in result.stdout and "tiny: the weight update differs" in result.stdout
    )


def test_half_precision_is_unknown_not_agreed(in_process):
    result = bench("tiny", "--set", "bf16=true")
    assert result.exit_code == 0 and "unknown" in result.stdout and "cannot be compared" in result.stdout


def test_when_stock_runs_out_of_memory_patched_is_still_measured(in_process, monkeypatch, tmp_path):
    def train(case, patched, *more, real=runs.train):
        if not patched:
            raise torch.OutOfMemoryError("tried to allocate [bold]9 GiB")
        return real(case, patched, *more)

    monkeypatch.setattr(runs, "train", train)
    result = bench("tiny", "--output", tmp_path)
    assert result.exit_code == 3
    assert "tiny: stock failed: OutOfMemoryError: tried to allocate [bold]9 GiB" in result.stdout
    document = json.loads((tmp_path / "bench.json").read_text())
    assert document["workloads"][0]["patched"]["layer_tokens"] and "not measured" in chart.svg(document)


@pytest.mark.parametrize("trainer", ["grpo", "kto"])
def test_both_sides_count_the_same_data(trainer):
    case = TINY.but(trainer=trainer)
    stock, patched = (runs.train(case, patched).data_tokens for patched in (False, True))
    assert stock == patched and all(4 * 11 <= count <= 4 * 16 for count in stock)


def test_measuring_switches_no_saving_off():
    report = runs.train(TINY.but(trainer="grpo", batch=2, accumulation=4, steps=1), patched=True).run.report
    assert (
        report["grpo-regroup"].counts["regrouped"] and report["grpo"].counts["passes shared by micro-batches"]
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputed_matmuls_are_not_counted(reentrant):
    model, counts = load_model(TINY), []
    mlp = model.model.layers[0].mlp
    model.model.layers[0].forward = mlp.forward
    for wrap in (lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=reentrant)):
        clock = MatmulClock()
        with clock:
            wrap(model.model.layers[0], torch.ones(3, TINY.hidden, requires_grad=True)).sum().backward()
        counts.append(len(clock._spans))
    assert counts == [9, 9]  # three projections: the output, and the gradients of input and weight


def test_matmuls_in_inference_mode_are_counted():
    model, clock = load_model(TINY), MatmulClock()
    with clock, torch.inference_mode():
        model.model.layers[0].mlp(torch.ones(3, 1, TINY.hidden))
    assert len(clock._spans) == 3


@pytest.mark.parametrize("loss", ["grpo", "dpo"])
def test_heads_compute_the_same_gradient(loss, in_process):
    results = {result["head"]: result for result in heads.compare(heads.Problem(loss, True, 4, 6, 8, 50))}
    assert results["regraft"]["gradient_error"] < 1e-5 and results["trl"]["gradient_error"] < 1e-5
    liger = results["liger"]
    assert (
        "No module named 'liger_kernel'" in liger["error"]
        if "error" in liger
        else liger["gradient_error"] < 1e-5
    )


def test_a_head_whose_kernel_fell_back_is_not_timed_as_regrafts(in_process, as_gpu, monkeypatch):
    monkeypatch.setattr(selfcheck, "_faults", {})
    monkeypatch.setattr(selfcheck, "_run_check", lambda _: "it is wrong")
    *_, ours = heads.compare(heads.Problem("dpo", False, 4, 6, 8, 50))
    assert "it is wrong" in ours["error"] and "seconds" not in ours


@pytest.mark.parametrize(
    ("name", "text", "trainer"),
    [
        ("pairs.jsonl", '{"prompt": "é", "chosen": "a", "rejected": "b"}\n', "dpo"),
        ("labels.csv", "prompt,completion,label\r\né,a,true\r\n", "kto"),
        ("prompts.json", '[{"prompt": "é"}]', "grpo"),
    ],
)
def test_the_users_data_names_its_trainer(name, text, trainer, tmp_path):
    (tmp_path / name).write_text(text, "utf-8")
    rows = texts.read(str(tmp_path / name), 3)
    assert [row["prompt"] for row in rows] == ["é"] * 3 and texts.trainer_for(rows[0], None) == trainer


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gpro", "Did you mean grpo?"),
        ("dpo --set betta=1", "the nearest is beta"),
        ("dpo --set beta", "expected NAME=VALUE"),
        ("dpo --set max_steps=1", "at least 2"),
        ("dpo --set dtype=int3", "dtype must be"),
        ("dpo --model m", "either WORKLOADS or --model"),
        ("--data text.jsonl", "need --model"),
        ("--model . --data missing.jsonl", "there is no file"),
        ("--model . --data text.jsonl", "has the columns text, but dpo needs chosen and rejected"),
        ("--model . --data broken.jsonl", "cannot read 'broken.jsonl'"),
        ("--model .", "cannot load '.'"),
        ("dpo --output text.jsonl/out", "--output"),
    ],
)
def test_bad_input_is_named_before_anything_runs(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.jsonl").write_text('{"text": "a"}\n')
    (tmp_path / "broken.jsonl").write_text('{"prompt": \n')
    result = bench(*arguments.split())
    assert result.exit_code == 2 and message in result.stderr and "Running" not in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_pretrained_model_on_the_users_data(trainer, tmp_path):
    data = tmp_path / "data.jsonl"
    data.write_text("\n".join(map(json.dumps, texts.questions(trainer, 4, chat=True, seed=0))))
    small = ["max_steps=2", "per_device_train_batch_size=2", "num_generations=2"]
    if TRAINERS[trainer].has_teacher:
        small[-1] = f"teacher_model_name_or_path={workloads.SMOLLM2.removesuffix('-Instruct')}"
    options = ["--format", "json", *(f"--set={s}" for s in small)]
    if trainer not in ("grpo", "dpo", "kto"):  # its columns are taken for one of theirs
        options += ["--trainer", trainer]
    result = bench("--model", workloads.SMOLLM2, "--data", data, *options)
    (found,) = json.loads(result.stdout)["workloads"]
    assert (found["trainer"], found["agree"]) == (trainer, True)


def test_replayed_tokens_are_counted_and_measuring_leaves_replay_on(as_gpu):
    case = TINY.but(trainer="grpo", on_device=True, vocabulary=4096, completion=(1, 24))
    run = runs.train(case, patched=True).run
    assert run.report["grpo-rollouts"].counts["replayed steps"] > 20
    # Sampling and training each take one prompt, and all but the last token of four completions.
    assert run.step_tokens[1] == pytest.approx(2 * (10 + 4 * 23), abs=4)


def test_replayed_tokens_are_counted_in_every_run_of_a_process(as_gpu):
    first, second = (trials.train(trials.Case("grpo", completion=(1, 32)), patched=True) for _ in range(2))
    assert second.report["grpo-rollouts"].counts["replayed steps"]
    assert first.step_tokens == second.step_tokens
    assert second.tokens > second.report["grpo-rollouts"].counts["computed tokens"]


def test_a_long_row_is_measured_in_three_ways_that_agree(monkeypatch):
    monkeypatch.setattr(long_rows, "isolated", lambda _, function, *arguments: function(*arguments))
    monkeypatch.setattr(tiling, "LONG_ROW", 64)
    monkeypatch.setattr(tiling, "TILE", 32)
    calls, by_tile = [], tiling._checkpointed_by_tile
    monkeypatch.setattr(tiling, "_checkpointed_by_tile", lambda *given: calls.append(1) or by_tile(*given))
    found = [
        (x["way"], x["agree"], bool(calls)) for x in long_rows.compare(long_rows.Problem(True, 32, 96, 16))
    ]
    assert found == [("stock", True, False), ("untiled", True, False), ("tiled", True, True)]
