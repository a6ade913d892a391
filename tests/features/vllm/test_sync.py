"""What a release's sync method sends to a recorder in vLLM's place. real/ has the engine."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from accelerate import Accelerator
from packaging.version import Version
from safetensors.torch import load_file

from features.controls.oracle import RELEASE
from regraft.features.controls import trainer_copy
from regraft.features.controls.snapshot import Snapshot
from regraft.features.vllm import startup
from regraft.trials import Case, build

CASE = Case("grpo", layers=1, lora_options={"target_modules": ["o_proj"], "modules_to_save": ["norm"]})
ADAPTED = "model.layers.0.self_attn.o_proj.weight"
IS_TRLS = Version("1.21") <= RELEASE
ours = pytest.mark.skipif(IS_TRLS, reason="this release's sync is left to it")
trls = pytest.mark.skipif(not IS_TRLS, reason="this release has no reload and no adapter sync")
LAYER = "base_model.model.model.layers.0.self_attn.o_proj.base_layer"


def syncing(folder, *, patched=True, mode="colocate", sleeps=False, case=CASE):
    """The trainer, and a function that syncs once and returns each call's weights."""
    trainer, calls = build(case, folder, patched=patched).trainer, []
    llm, client = Mock(), Mock()
    engine = llm.llm_engine.model_executor.driver_worker.model_runner.model
    engine.load_weights = lambda weights: calls.append({name: weight.clone() for name, weight in weights})
    client.update_named_param = lambda name, weight: engine.load_weights([(name, weight)])
    if Version("0.28") <= RELEASE:
        from trl.generation.vllm_generation import VLLMGeneration

        owner = object.__new__(VLLMGeneration)
        vars(owner).update(model=trainer.model, accelerator=trainer.accelerator, is_fsdp_enabled=False)
        vars(owner).update(mode=mode, enable_sleep_mode=sleeps, _dist=getattr(trainer, "_dist", None))
        vars(owner).update(lora_sync=False, _adapter_name="default", _lora_version=0, _lora_dir=str(folder))
        method = owner.sync_weights
    else:
        owner, method = trainer, trainer._move_model_to_vllm
        trainer.vllm_mode, trainer.args.vllm_enable_sleep_mode = mode, sleeps
    owner.llm, owner.vllm_client = llm, client

    def sync():
        calls.clear()
        method()
        (llm if mode == "colocate" else client).reset_prefix_cache.assert_called_once()
        llm.reset_mock(), client.reset_mock()
        return list(calls)

    return SimpleNamespace(model=trainer.model, sync=sync, method=method, engine=engine, owner=owner)


@ours
def test_the_first_sync_is_stocks_in_one_call_and_later_ones_hold_what_changed(tmp_path):
    stock = {
        name: weight for call in syncing(tmp_path, patched=False).sync() for name, weight in call.items()
    }
    patched = syncing(tmp_path)
    (first,) = patched.sync()
    torch.testing.assert_close(first, stock)
    (second,) = patched.sync()
    assert {name for name in second if "norm" not in name} == {ADAPTED}
    assert "model.norm.weight" in second

    with torch.no_grad():
        patched.model.get_input_embeddings().weight.mul_(2)
    assert patched.sync()[0].keys() - second.keys() == {"model.embed_tokens.weight"}


@ours
def test_everything_is_sent_after_a_sleep_that_discards_weights(tmp_path):
    patched = syncing(tmp_path, sleeps=True)
    (first,), (second,) = patched.sync(), patched.sync()
    assert first.keys() > {ADAPTED, "lm_head.weight"}
    assert (second.keys() == first.keys()) == (Version("0.25") <= RELEASE)


@ours
def test_a_failed_sync_is_repeated_whole(tmp_path):
    patched = syncing(tmp_path)
    load, patched.engine.load_weights = patched.engine.load_weights, lambda weights: [next(weights), 1 / 0]
    with pytest.raises(ZeroDivisionError):
        patched.sync()
    patched.engine.load_weights = load
    assert "lm_head.weight" in patched.sync()[0]


@pytest.mark.skipif(Version("1.11") <= RELEASE, reason="this release's server takes a fixed list of weights")
def test_a_server_gets_only_what_changed(tmp_path):
    patched = syncing(tmp_path, mode="server")
    first, second = ({name for call in patched.sync() for name in call} for _ in range(2))
    assert ADAPTED in second
    assert "lm_head.weight" in first - second


@pytest.mark.skipif(Version("1.11") <= RELEASE, reason="this release merges into a copy")
def test_every_rank_merges_although_one_sends_to_the_server(tmp_path, monkeypatch):
    first = syncing(tmp_path, mode="server")
    before = first.model.get_submodule(LAYER).weight.clone()
    first.sync()
    other = syncing(tmp_path, mode="server")
    monkeypatch.setattr(Accelerator, "is_main_process", False)
    other.method()
    rounded = first.model.get_submodule(LAYER).weight
    assert not rounded.equal(before)
    assert other.model.get_submodule(LAYER).weight.equal(rounded)


@trls
def test_every_reload_is_whole_and_clears_the_cache_of_image_features(tmp_path):
    """vLLM rebuilds a fused layer from what one reload holds, and from 0.36 refuses one that is not whole."""
    patched, reloads = syncing(tmp_path), []
    engine = patched.owner.llm.llm_engine
    runner = engine.model_executor.driver_worker.model_runner
    runner.reload_weights = lambda weights_iterator, **_: reloads.append(dict(weights_iterator).keys())
    patched.method(), patched.method()
    assert reloads[1] == reloads[0] > {ADAPTED, "lm_head.weight"}
    assert engine.reset_encoder_cache.call_count == 2


@trls
def test_with_prefetch_a_server_gets_the_snapshots_adapter(tmp_path):
    patched = syncing(tmp_path, mode="server", case=CASE.but(lora_options={}))
    owner, weights = patched.owner, dict(patched.model.named_parameters())
    owner.lora_sync = True
    trainer = SimpleNamespace(vllm_generation=owner, use_vllm=False)
    double = SimpleNamespace(model=Snapshot(patched.model, merges_adapters=True).model)
    factor = LAYER.replace("base_layer", "lora_B")
    sampled_with = weights[f"{factor}.default.weight"].detach().clone()
    weights[f"{factor}.default.weight"].data += 1  # training goes on meanwhile
    with trainer_copy.vllm_on_snapshot(trainer, double):
        patched.method()
    name, folder = owner.vllm_client.load_lora_adapter.call_args.args
    assert owner.vllm_client.model == name
    assert load_file(f"{folder}/adapter_model.safetensors")[f"{factor}.weight"].equal(sampled_with)
    owner.vllm_client.update_named_params.assert_not_called()


@pytest.mark.parametrize(
    ("release", "is_split"), [("0.16.0", False), ("0.17.0rc1", True), ("0.21.1+cpu", True), ("0.22.0", False)]
)
def test_the_image_cache_is_off_only_where_sleep_splits_it(release, is_split):
    assert startup.options(release, sleeps=True, float16=False) == (
        {"mm_processor_cache_gb": 0} if is_split else {}
    )
    assert startup.options(release, sleeps=False, float16=False) == {}
