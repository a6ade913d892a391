"""Training against a real vLLM on the CPU: `nox -s vllm`."""

import dataclasses
import gc
import importlib
import threading
import time

import pytest
import torch
import transformers
from packaging.version import Version

from features.controls.oracle import (
    OTHER,
    RELEASE,
    TOKENIZER,
    VARIED,
    assert_update,
    expected_update,
    logged,
    logps,
    policy,
    prepare,
    scripted,
)
from regraft.features.vllm import startup
from regraft.trials import measure
from regraft.trials.models import model_folder

vllm = pytest.importorskip("vllm", reason="`nox -s vllm` builds one")

MATCHES, DIFFERS = 1e-3, 5e-2  # the largest gap between the sampler's and the trainer's log-probs


class Engine(vllm.LLM):
    """The real engine, in float32. A CPU cannot sleep, so `sleep` discards the weights as level 2 does."""

    def __init__(self, *, enable_sleep_mode=False, dtype="float32", **options):
        super().__init__(dtype=dtype, enforce_eager=True, **options)
        self.sampled, self.loads = [], []
        self.weights = self.llm_engine.model_executor.driver_worker.model_runner.model
        load = self.weights.load_weights

        def counted(weights):
            self.loads.append(names := [])
            return load(names.append(name) or (name, weight) for name, weight in weights)

        self.weights.load_weights = counted

    def sleep(self, level):
        for weight in self.weights.parameters():
            weight.data.zero_()

    def wake_up(self, tags=None):
        pass

    def generate(self, *arguments, **options):
        outputs = super().generate(*arguments, **options)
        answers = [output.outputs[0] for output in outputs]
        self.sampled.append(
            [
                torch.tensor([at[t].logprob for t, at in zip(a.token_ids, a.logprobs, strict=True)])
                for a in answers
            ]
        )
        return outputs


@pytest.fixture
def colocated(tmp_path, monkeypatch):
    monkeypatch.setattr(vllm, "LLM", Engine)  # some releases import it when they start the engine
    module = "trl.generation.vllm_generation" if Version("0.28") <= RELEASE else "trl.trainer.grpo_trainer"
    monkeypatch.setattr(importlib.import_module(module), "LLM", Engine, raising=False)

    def train(tables, steps, *, lora=True, before=None, arguments=(), **options):
        engine = {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 64}
        case = scripted(tables, steps, **engine, **options)
        targets = {"target_modules": ["q_proj", "v_proj"]}
        case = case.but(model_type="llama", hidden=256, spread=0.05, lora=lora, lora_options=targets)
        case = case.but(arguments=dict(arguments))
        TOKENIZER.save_pretrained(model_folder(case))
        run, record = prepare(case, tmp_path)
        engine = getattr(run.trainer, "vllm_generation", run.trainer).llm
        if before:
            before(run.trainer)
        return measure(run), record, engine

    yield train
    gc.collect()


def gap(run, record, engine, call, step):
    """Between what vLLM reported in one call and the policy as it was before one step."""
    model = policy(run.case, record.weights[step])
    pairs = zip(record.calls[call], engine.sampled[call], strict=True)
    return max((logps(model, row) - sampled).abs().max().item() for row, sampled in pairs)


@pytest.mark.parametrize("lora", [True, False])
def test_after_each_sync_the_sampler_is_the_trainer(colocated, lora):
    run, record, engine = colocated([VARIED, OTHER] * 3, 3, lora=lora)
    assert max(gap(run, record, engine, step, step) for step in range(3)) < MATCHES
    assert gap(run, record, engine, 2, 1) > DIFFERS  # so a missed sync would show
    if lora and Version("1.21") > RELEASE:  # later, TRL reloads the whole model
        first, *later = engine.loads
        adapted = [f"model.layers.{layer}.self_attn.{part}_proj.weight" for layer in "01" for part in "qv"]
        assert (len(first), later) == (21, [adapted, adapted])
        assert run.report["vllm-sync"].counts["syncs"] == 3


def test_every_generation_after_a_sleep_has_the_trained_weights(colocated):
    tables = [VARIED, OTHER, [1.0] * 4, VARIED, OTHER]  # the second step samples twice
    run, record, engine = colocated(tables, 2, vllm_enable_sleep_mode=True, dynamic_sampling=True)
    assert max(gap(run, record, engine, call, step) for call, step in enumerate([0, 1, 1])) < MATCHES
    loads_per_call = 2 if Version("0.28") > RELEASE else 1  # these releases reload first, which is harmless
    assert [len(names) for names in engine.loads] == [21] * loads_per_call * len(record.calls)


@pytest.mark.skipif(
    not Version("0.28") <= RELEASE < Version("1.10"), reason="this release does not reload last"
)
def test_without_the_repair_reload_weights_undoes_training(colocated, monkeypatch):
    monkeypatch.setenv("REGRAFT_DISABLE", "vllm")
    run, record, engine = colocated([VARIED, OTHER] * 2, 2, lora=False, vllm_enable_sleep_mode=True)
    assert gap(run, record, engine, 1, step=0) < MATCHES
    assert gap(run, record, engine, 1, step=1) > DIFFERS


@pytest.mark.skipif(not Version("0.26") <= RELEASE < Version("1.9"), reason="this release has no such helper")
@pytest.mark.parametrize("repaired", [True, False])
def test_each_turn_of_a_custom_rollout_has_the_trained_weights(colocated, monkeypatch, repaired):
    from trl.experimental.openenv import generate_rollout_completions

    def two_turns(prompts, trainer):
        generate_rollout_completions(trainer, prompts)
        rows = generate_rollout_completions(trainer, prompts)
        return {name: [row[name] for row in rows] for name in ("prompt_ids", "completion_ids", "logprobs")}

    monkeypatch.setenv("REGRAFT_DISABLE", "" if repaired else "vllm-sleep")
    run, record, engine = colocated(
        [VARIED, OTHER] * 2, 2, lora=False, arguments={"rollout_func": two_turns}, vllm_enable_sleep_mode=True
    )
    engine.sampled = engine.sampled[1::2]
    right, wrong = (1, 0) if repaired else (0, 1)
    assert gap(run, record, engine, 1, step=right) < MATCHES
    assert gap(run, record, engine, 1, step=wrong) > DIFFERS


def test_tis_truncates_the_ratio_to_vllm(colocated):
    def never_sync(trainer):  # vLLM then samples from the base model
        trainer._last_loaded_step = 0

    run, record, engine = colocated([VARIED, OTHER], 1, tis_threshold=1.05, before=never_sync)
    start, rows = record.weights[0], record.calls[0]
    model = policy(run.case, start)
    ratios = [
        (logps(model, row).detach() - own).exp() for row, own in zip(rows, engine.sampled[0], strict=True)
    ]
    wanted = expected_update(run.case, start, rows, factors=[ratio.clamp(max=1.05) for ratio in ratios])
    assert_update(record.update(0), wanted, unlike=expected_update(run.case, start, rows, factors=ratios))


def test_a_prefetched_batch_comes_from_the_step_before(colocated):
    run, record, engine = colocated([VARIED, OTHER] * 3, 3, async_grpo_prefetch=True)
    assert logged(run, "stale_steps") == [0, 1, 1]
    assert max(gap(run, record, engine, call, step) for call, step in enumerate([0, 0, 1])) < MATCHES


def test_an_early_stop_leaves_no_prefetched_request_in_the_engine(colocated):
    started = threading.Event()

    class StopWhileSampling(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = started.wait(60)

    def before(trainer):
        engine = getattr(trainer, "vllm_generation", trainer).llm.llm_engine
        step = engine.step

        def announced():
            if threading.current_thread() is not threading.main_thread() and not started.is_set():
                started.set()
                time.sleep(1)  # training ends meanwhile
            return step()

        engine.step = announced
        trainer.add_callback(StopWhileSampling())

    run, _, engine = colocated([VARIED, OTHER] * 3, 3, async_grpo_prefetch=True, before=before)
    assert run.trainer.state.global_step == 1
    assert not engine.llm_engine.has_unfinished_requests()


def test_float16_reaches_the_sampler(colocated):
    run, record, engine = colocated([VARIED, OTHER], 1, grpo_fp16=True)
    assert {weight.dtype for weight in engine.weights.parameters()} == {torch.float16}
    assert gap(run, record, engine, 0, 0) < DIFFERS


def test_the_engine_takes_the_keywords_of_the_affected_releases():
    keywords = startup.options("0.19.0", sleeps=True, float16=True)
    assert len(keywords) == 2
    assert keywords.keys() <= {field.name for field in dataclasses.fields(vllm.EngineArgs)}
