"""async_grpo_prefetch."""

import threading

import pytest
import torch
import transformers
from datasets import Dataset
from packaging.version import Version

from features.controls.oracle import (
    FLAT,
    OTHER,
    RELEASE,
    VARIED,
    assert_update,
    error,
    expected_update,
    logged,
    logps,
    observe,
    policy,
    prepare,
    scripted,
)
from regraft.engine.kernels.selfcheck import recognise
from regraft.features.controls.background import BackgroundTask
from regraft.features.controls.snapshot import Snapshot
from regraft.trials import Case, measure, train

PATIENCE = 60  # seconds; only a failing test waits this long


def prefetching(steps, tables=None, **options):
    return scripted(tables or [VARIED, OTHER] * steps, steps=steps, async_grpo_prefetch=True, **options)


def is_background():
    return threading.current_thread() is not threading.main_thread()


def is_stopped():
    return not any(thread.name == "regraft-prefetch" for thread in threading.enumerate())


@pytest.mark.parametrize("lora", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_batch_is_one_step_stale_and_corrected(tmp_path, lora):
    case = prefetching(3, beta=0.1, learning_rate=0.06 if lora else 0.02).but(lora=lora)
    run, record = observe(case, tmp_path)
    assert record.prompts == [[0, 1], [2, 3], [4, 5]]  # in order, and none after the last step
    assert logged(run, "stale_steps") == [0, 1, 1]
    for step in (1, 2):
        weights, rows, behaviour = (
            record.weights[step],
            record.calls[step],
            policy(case, record.weights[step - 1]),
        )
        wanted = expected_update(case, weights, rows, old=[logps(behaviour, row) for row in rows])
        assert_update(record.update(step), wanted, unlike=expected_update(case, weights, rows))
    assert is_stopped()


def test_rewards_are_computed_while_a_step_trains_and_never_with_its_model(tmp_path):
    rewarded, runners = threading.Event(), set()

    def signal(prompts, **_):
        if is_background():
            rewarded.set()
        return [0.0] * len(prompts)

    class HoldTheStep(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            assert rewarded.wait(PATIENCE)

    run, _ = prepare(prefetching(2, bf16=True).but(rewards=[signal]), tmp_path)
    run.trainer.add_callback(HoldTheStep())
    embedding = run.trainer.model.get_input_embeddings()
    embedding.register_forward_hook(lambda module, *_: runners.add((module is embedding, is_background())))
    measure(run)
    assert (False, True) in runners
    assert (True, True) not in runners


@pytest.mark.slow
def test_a_batch_that_serves_several_steps_is_sampled_one_step_before_its_first(tmp_path):
    run, record = observe(prefetching(6, num_iterations=3), tmp_path)
    assert record.prompts == [[0, 1], [2, 3]]
    assert logged(run, "stale_steps") == [0, None, None, 1, None, None]


@pytest.mark.parametrize("prompts", [pytest.param(2, marks=pytest.mark.slow), 4])
def test_the_order_of_prompts_is_stock_across_epochs(tmp_path, prompts):
    case = scripted([VARIED] * prompts, steps=5, shuffle_dataset=True)
    _, stock = observe(case, tmp_path, patched=False)
    run, record = observe(case.with_options(async_grpo_prefetch=True), tmp_path)
    assert record.prompts == stock.prompts
    assert logged(run, "stale_steps") == [0, 1, 1, 1, 1]


@pytest.mark.skipif(Version("1.9") > RELEASE, reason="this release refuses a streamed data set")
@pytest.mark.slow
def test_a_streamed_data_set_is_read_ahead_and_refilled_from(tmp_path):
    case = prefetching(3, [FLAT, VARIED, OTHER, OTHER], dynamic_sampling=True)
    stream = Dataset.from_list(case.rows).to_iterable_dataset()
    run, _ = observe(case.but(arguments={"train_dataset": stream}), tmp_path)
    assert (logged(run, "stale_steps"), logged(run, "refilled_groups")) == ([0, 1, 1], [1, 0, 1])


@pytest.mark.parametrize("as_gpu", ["0", "1"])
def test_the_background_never_sets_the_trainers_generator(as_gpu, tmp_path, monkeypatch):
    """Rewinding it under a checkpointed pass would give the backward pass other dropout masks."""
    monkeypatch.setenv("REGRAFT_AS_GPU", as_gpu)
    set_state, from_background = torch.set_rng_state, []
    monkeypatch.setattr(
        torch, "set_rng_state", lambda state: (from_background.append(is_background()), set_state(state))
    )
    run, _ = observe(prefetching(2), tmp_path)
    assert run.report["controls-prefetch"].counts["batches sampled in the background"] == 1
    assert from_background and not any(from_background)


def test_a_trial_of_a_layer_in_the_background_leaves_the_trainers_generator_alone():
    def trial():
        return torch.nn.Linear(3, 2)(torch.randn(3)).tolist()

    before = torch.get_rng_state()
    found = BackgroundTask(lambda: recognise(trial), 5, torch.device("cpu"), None).wait()
    assert torch.equal(torch.get_rng_state(), before)
    assert found is not None and found == recognise(trial)


@pytest.mark.gpu
@pytest.mark.parametrize("has_own_stream", [True, False])
def test_sampling_in_the_background_has_a_stream_of_its_own(has_own_stream):
    first, second = (
        BackgroundTask(torch.cuda.current_stream, 5, torch.device("cuda:0"), None, has_own_stream).wait()
        for _ in range(2)
    )
    assert first == second and (first != torch.cuda.current_stream()) == has_own_stream
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


@pytest.mark.slow
@pytest.mark.gpu
def test_prefetched_rollouts_are_sampled_on_that_stream(references):
    seen = set()

    def reward(completions, **_):
        seen.add((is_background(), torch.cuda.current_stream() != torch.cuda.default_stream()))
        return list(map(float, range(len(completions))))

    case = Case("grpo", layers=1, completion=(4, 4), accumulation=1, rewards=[reward])
    train(case.with_options(async_grpo_prefetch=True), patched=True)
    assert seen == {(False, False), (True, True)}


def test_a_reward_function_in_the_background_can_load_a_model_and_seed_its_own_numbers():
    def reward():
        torch.nn.Linear(3, 2, device="meta")  # as `from_pretrained` does
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            return torch.nn.Linear(3, 2)(torch.randn(3)).tolist()

    assert BackgroundTask(reward, 5, torch.device("cpu"), None).wait() == reward()


@pytest.mark.slow
def test_a_run_repeats_exactly_with_dropout_and_checkpointing(tmp_path):
    case = prefetching(4, gradient_checkpointing=True).but(lora_options={"lora_dropout": 0.3})
    (one, _), (other, _) = observe(case, tmp_path), observe(case, tmp_path)
    assert one.completions == other.completions
    assert error(one.update, other.update) < 1e-5


@pytest.mark.slow
def test_evaluation_between_steps_does_not_take_the_prefetched_batch(tmp_path):
    case = prefetching(3, eval_strategy="steps", eval_steps=1).but(evaluate=True)
    run, _ = observe(case, tmp_path)
    assert logged(run, "stale_steps")[:3] == [0, 1, 1]
    assert sum("eval_controls/uniform_groups" in entry for entry in run.trainer.state.log_history) == 4


def test_an_error_in_the_background_reaches_the_caller(tmp_path):
    def broken(prompts, **_):
        if is_background():
            raise KeyError("the judge is down")
        return [0.0] * len(prompts)

    with pytest.raises(KeyError, match="the judge is down"):
        observe(prefetching(3).but(rewards=[broken]), tmp_path)
    assert is_stopped()


@pytest.mark.parametrize("how", ["early stop", "error"])
def test_the_thread_is_gone_when_training_ends_early(tmp_path, how):
    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = True
            if how == "error":
                raise KeyboardInterrupt

    run, _ = prepare(prefetching(5), tmp_path)
    run.trainer.add_callback(Stop())
    if how == "error":
        with pytest.raises(KeyboardInterrupt):
            measure(run)
    else:
        measure(run)
    assert run.trainer.state.global_step == 1
    assert is_stopped()


def test_switching_the_snapshots_adapter_leaves_the_policy_alone(tmp_path):
    case = prefetching(1).but(lora_options={"target_modules": ["q_proj"], "modules_to_save": ["norm"]})
    model = prepare(case, tmp_path)[0].trainer.model
    trained, snapshot = [weight.requires_grad for weight in model.parameters()], Snapshot(model, False).model
    with snapshot.disable_adapter():
        assert [weight.requires_grad for weight in model.parameters()] == trained
    assert snapshot.lm_head.weight.data_ptr() == model.lm_head.weight.data_ptr()
