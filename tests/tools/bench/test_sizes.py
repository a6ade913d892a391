"""The GPU's workloads, at a size that a CPU can run. No test here looks at how long anything took."""

import json
import os
import sys
import time
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from click.testing import CliRunner

from regraft.tools.bench import comparing, isolation, limits, runs, shapes, suite, workloads
from regraft.tools.bench.budget import UNLIMITED, Budget
from regraft.tools.bench.peers import running, training, unsloth
from regraft.trials import gpu, models
from regraft_compat.cli import main

CASES = workloads.qwen3()


def bench(*arguments):
    return CliRunner().invoke(main, ["bench", *map(str, arguments)])


@pytest.fixture
def in_process(monkeypatch):
    """As on a GPU, where one process makes stock's and the patched runs."""
    for module in (comparing, suite):
        monkeypatch.setattr(module, "isolated", lambda _, function, *args: isolation.guarded(function, args))
    monkeypatch.setattr(runs, "weigh", runs.train)


@pytest.fixture
def fake_unsloth(monkeypatch, tmp_path):
    def install(source):
        (tmp_path / "unsloth.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.mark.parametrize(("size", "weights"), [("0.6B", 596e6), ("1.7B", 1721e6), ("8B", 8191e6)])
def test_a_shape_is_that_of_the_model_that_is_made(size, weights, monkeypatch):
    monkeypatch.setattr(gpu, "device", lambda: torch.device("meta"))
    case = CASES[f"dpo-{size.lower()}"]
    made = list(models.load_model(case).parameters())
    assert {(weight.device.type, weight.dtype) for weight in made} == {("meta", torch.bfloat16)}
    assert sum(weight.numel() for weight in made) == pytest.approx(weights, rel=1e-3)
    assert sum(weight.nbytes for weight in made if weight.ndim > 1) == shapes.QWEN3[size].weight_bytes
    assert shapes.Shape.of(case) == shapes.QWEN3[size] and torch.get_default_dtype() == torch.float32


def test_a_workload_is_set_beside_its_limit_and_its_peers(in_process, monkeypatch, tmp_path):
    answers = {
        "unsloth": {"status": "measured", "step_seconds": 123.0, "peak_bytes": None},
        "liger": {"status": "failed", "reason": "no kernel"},
    }
    monkeypatch.setattr(running, "measure", lambda name, *_: answers[name])
    monkeypatch.setattr(models, "model_folder", None)  # nothing goes through the disk
    result = bench("dpo-tiny", "--set", "max_steps=2", "--output", tmp_path)
    assert result.exit_code == 0, result.output
    assert "123.000" in result.stdout and "dpo-tiny: liger failed: no kernel" in result.stdout
    assert ("CPU timings" in result.stdout) != gpu.is_present()
    document = json.loads((tmp_path / "bench.json").read_text())
    (found,) = document["workloads"]
    rates = limits.Rates(**document["machine"]["rates"])
    assert found["limit_seconds"] == limits.least_seconds(CASES["dpo-tiny"], rates) > 0
    assert found["peers"][0]["speedup"] == found["stock"]["step_seconds"] / 123
    assert found["peers"][1] == {"name": "liger", "status": "failed", "reason": "no kernel"}


def test_the_limit_counts_matmuls_and_readings_of_the_weights():
    shape, rates = shapes.QWEN3["8B"], limits.Rates(1e15, 1e12)
    layers, head = 2 * shape.layer_weights / 1e15, 2 * shape.head_weights / 1e15
    dpo = 3 * 8 * ((375 + 2 * 160) * layers + 2 * 160 * head)
    grpo = 3 * 500 * layers + 2 * 8 * 256 * (layers + head) + 256 * 15.136e9 / 1e12
    assert limits.least_seconds(CASES["dpo-8b"], rates) == pytest.approx(dpo)
    assert limits.least_seconds(CASES["grpo-8b"], rates) == pytest.approx(grpo, rel=1e-4)


@pytest.mark.parametrize(
    ("free", "bfloat16", "reason"),
    [(None, True, "it needs a GPU"), (16 * 2**30, True, "it does not fit"), (2**40, False, "no bfloat16")],
)
def test_a_shape_that_cannot_run_is_left_out_with_its_reason(free, bfloat16, reason, monkeypatch):
    monkeypatch.setattr(gpu, "free_bytes", lambda: free)
    monkeypatch.setattr(gpu, "has_bfloat16", lambda: bfloat16)
    result = bench("grpo-8b", "--set", "dtype=bfloat16")
    assert result.exit_code == 3 and "grpo-8b: left out: " in result.stdout and reason in result.stdout


@pytest.mark.parametrize(
    ("bfloat16", "settings", "wanted"),
    [
        (True, {}, ("bfloat16", True, False)),
        (True, {"dtype": "float16", "fp16": True}, ("float16", False, True)),
        (False, {}, ("float16", False, True)),
        (False, {"dtype": "float32", "bf16": False}, ("float32", False, False)),
    ],
)
def test_half_precision_is_the_gpus_own_unless_it_is_set(bfloat16, settings, wanted, monkeypatch):
    monkeypatch.setattr(gpu, "has_bfloat16", lambda: bfloat16)
    case = suite.built_in(["dpo-0.6b"], settings)["dpo-0.6b"]
    assert (case.dtype, case.options["bf16"], case.options.get("fp16", False)) == wanted


def test_the_default_on_a_gpu_has_a_budget(monkeypatch):
    asked = []
    monkeypatch.setattr(gpu, "is_present", lambda: True)
    monkeypatch.setattr(
        suite, "run", lambda jobs, _, __, budget, ___: asked.append((jobs, budget)) or sys.exit()
    )
    bench(), bench("grpo-8b")
    (jobs, budget), (_, when_named) = asked
    assert list(jobs)[:3] == ["parity", "grpo-0.6b", "dpo-0.6b"] and len(jobs) == 10
    assert 400 < budget.left() < 540 and when_named == UNLIMITED


def test_a_run_stops_at_the_deadline_and_gives_no_figure(in_process, monkeypatch):
    steps, ended = [], runs.Watcher.on_step_end
    monkeypatch.setattr(runs.Watcher, "on_step_end", lambda *a, **k: steps.append(ended(*a, **k)))
    monkeypatch.setattr(Budget, "left", lambda _: 0 if steps else 60)
    result = bench("dpo-tiny", "kto-tiny", "--minutes", 1, "--format", "json")
    document = json.loads(result.stdout)
    assert (result.exit_code, len(steps), document["workloads"]) == (3, 1, [])
    assert [job["name"] for job in document["left_out"]] == ["dpo-tiny", "kto-tiny"]


@pytest.mark.parametrize("gpu", ["0", pytest.param("1", marks=pytest.mark.slow)])
def test_an_agents_eight_turns_compute_each_token_once(gpu, monkeypatch):
    pytest.importorskip("transformers", "5")
    monkeypatch.setenv("REGRAFT_AS_GPU", gpu)
    settings = {"dtype": "float32", "bf16": False, "max_steps": 2}
    case = workloads.with_settings(workloads.rollouts()["agent-tiny"], settings)
    stock, patched = (runs.train(case, side) for side in (False, True))
    assert not comparing._differences(stock, patched) and patched.run.logs[0]["tools/call_frequency"] > 6
    counts, prompt = patched.run.report["grpo-rollouts"].counts, case.prompt[0]
    assert counts["turns that kept their KV cache"] == 2 * 7
    assert counts["computed tokens"] <= 1.1 * (sum(patched.data_tokens) - 2 * 7 * prompt)


def test_vllm_gets_a_folder_and_its_own_name_for_a_replys_length(tmp_path):
    case = training._switched_on("vllm", workloads.rollouts()["agent-tiny-64"], tmp_path)
    assert "vllm" in running.names(case) and case.batch * case.accumulation == 64
    assert case.options["vllm_mode"] == "colocate" and case.options["generation_kwargs"] == {"max_tokens": 4}
    assert (
        transformers.AutoConfig.from_pretrained(case.arguments["model"].name_or_path).hidden_size
        == case.hidden
    )


def test_an_absent_peer_is_named(monkeypatch):
    monkeypatch.setitem(running._PACKAGES, "liger", "not_installed")
    found = running.measure("liger", CASES["dpo-tiny"], UNLIMITED)
    assert found == {"status": "absent", "reason": "not_installed is not installed"}


def test_unsloth_is_imported_first_and_elsewhere(fake_unsloth):
    fake_unsloth('import sys\nraise ImportError(f\'before {sorted({"trl", "regraft"} - set(sys.modules))}\')')
    found = running.measure("unsloth", CASES["dpo-tiny"], UNLIMITED)
    assert found["status"] == "failed" and found["reason"].endswith("ImportError: before ['regraft', 'trl']")
    assert "unsloth" not in sys.modules


def test_a_peer_is_stopped_when_its_time_is_up(fake_unsloth, monkeypatch):
    fake_unsloth("import time; time.sleep(600)")
    assert running.measure("unsloth", CASES["dpo-tiny"], Budget(time.time() + 5))["status"] == "left out"
    monkeypatch.setattr(running, "_MOST_SECONDS", 0.2)
    found = running.measure("unsloth", CASES["dpo-tiny"], Budget.of(minutes=5))
    assert found["status"] == "left out" and "stopped after" in found["reason"]


def test_unsloth_gets_a_folder_and_then_random_weights(monkeypatch, tmp_path):
    seen = []

    def from_pretrained(folder, **_):
        model, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(loading.values())
        return model, transformers.AutoTokenizer.from_pretrained(folder)

    def get_peft_model(model, r, target_modules, **_):
        seen.append(float(model.lm_head.weight.detach().std()))
        return peft.get_peft_model(model, peft.LoraConfig(r=r, target_modules=target_modules))

    loader = SimpleNamespace(from_pretrained=from_pretrained, get_peft_model=get_peft_model)
    monkeypatch.setitem(sys.modules, "unsloth", SimpleNamespace(FastLanguageModel=loader))
    assert training.train("unsloth", CASES["dpo-tiny"].but(steps=2), tmp_path)["step_seconds"] > 0
    assert seen == [pytest.approx(0.02, rel=0.1)]


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files")
def test_unsloths_checkpoint_takes_no_room(tmp_path):
    unsloth.write_hollow_checkpoint(CASES["dpo-0.6b"].but(vocabulary=512), tmp_path)
    file = os.stat(tmp_path / "model.safetensors")
    assert file.st_size > 800e6 and 512 * file.st_blocks < 1e6


@pytest.mark.skipif(gpu.is_present(), reason="a GPU compiles")
def test_generation_that_was_not_compiled_gives_no_figure(tmp_path):
    with pytest.raises(LookupError, match="did not compile"):
        training.train("compiled", CASES["grpo-tiny"].but(steps=1), tmp_path)


@pytest.mark.slow
def test_a_peer_answers_from_its_own_process():
    found = running.measure("continuous-batching", CASES["grpo-tiny"], UNLIMITED)
    assert found["status"] == "measured" and found["step_seconds"] > 0, found
