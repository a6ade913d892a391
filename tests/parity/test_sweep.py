"""A few draws from each sweep, held to the recorded result. See --cases and --cases-seed."""

import json
import os
import random
from importlib import metadata

import pytest
from click.testing import CliRunner
from tools.sweep import __main__ as command
from tools.sweep import outcomes

from regraft.engine.scoring import scorer
from tools import results


def recorded(suite):
    """The cases that stock trained, of the result that has the installed releases."""
    for result in results.read(results.RESULTS / suite).values():
        if all(
            result["versions"][name] == metadata.version(name) for name in ("trl", "transformers", "peft")
        ):
            return [
                case for case in result["cases"] if case["tier"] not in (outcomes.NOT_BUILT, outcomes.REFUSED)
            ]
    pytest.skip(f"no sweep of the {suite} is recorded with these releases")


@pytest.mark.parametrize("suite", outcomes.SUITES)
def test_a_few_draws_end_as_recorded(suite, pytestconfig):
    for case in random.Random(pytestconfig.option.cases_seed).sample(
        recorded(suite), pytestconfig.option.cases
    ):
        [found] = outcomes.of(suite, case["name"], [case["trainer"]], seed=0)
        assert (found["passed"], found.get("tier")) == (True, case["tier"]), found


def spoil(monkeypatch, change):
    """A fault that the probe does not see, since it is only in real batches."""
    score = scorer.score

    def spoiled(model, plan, batch, *args, **kwargs):
        if len(batch.input_ids) > 4:
            change(model)
        return score(model, plan, batch, *args, **kwargs)

    monkeypatch.setattr(scorer, "score", spoiled)
    monkeypatch.setattr(command, "_warm_up", lambda *_: None)


def sweep(log, *names):
    done = CliRunner().invoke(command.main, ["families", *names, "--trainer=sft", f"--log={log}"])
    return done.exit_code, done.output


FAULTS = {
    "the weight update differs": lambda model: model.lm_head.weight.data.mul_(1.01),
    "only the patched run fails: ZeroDivisionError": lambda model: 1 / 0,
    "its process died": lambda model: os._exit(1),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_the_sweep(fault, monkeypatch, tmp_path):
    spoil(monkeypatch, FAULTS[fault])
    status, output = sweep(tmp_path / "log", "llama")
    assert status == 1 and fault in output


def test_a_log_spares_what_has_passed_and_nothing_else(monkeypatch, tmp_path):
    spoil(monkeypatch, lambda model: None)
    log, passed = tmp_path / "log", {"name": "llama", "trainer": "sft", "tier": "rows", "passed": True}
    failed = {"name": "qwen2", "trainer": "sft", "passed": False}
    log.write_text(f'{json.dumps(passed)}\n{json.dumps(failed)}\n{{"name": "qw')
    assert sweep(log, "llama", "qwen2") == (0, "qwen2: sft packed\n1 rows, 1 packed\n")


@pytest.mark.slow
@pytest.mark.parametrize(("as_gpu", "decoding"), [("0", "eager"), ("1", "replayed")])
def test_a_case_that_samples_says_how_it_was_decoded(as_gpu, decoding, monkeypatch):
    monkeypatch.setenv("REGRAFT_AS_GPU", as_gpu)
    [found] = outcomes.of("families", "llama", ["grpo"], seed=0)
    assert (found["passed"], found["decoding"], found["decoding_notes"]) == (True, decoding, [])


def test_a_sweep_that_trained_nothing_fails(monkeypatch, tmp_path):
    spoil(monkeypatch, lambda model: None)
    status, output = sweep(tmp_path / "log", "blip")
    assert status == 1 and output.endswith("1 absent\n")


def test_a_sweep_in_which_most_cases_fall_back_does_not_pass():
    packed, stock = [{"tier": "packed"}] * 40, [{"tier": "stock"}] * 41
    assert outcomes.are_mostly_slow(packed + stock)
    assert not outcomes.are_mostly_slow(packed * 2 + stock) and not outcomes.are_mostly_slow(stock[:3])
