"""A really quantised model, with bitsandbytes' kernels for a CPU."""

import peft
import pytest
import torch
import transformers

import tiny
from engine.generation.test_graphs import ours
from engine.kernels.test_decode_layers import on_the_gpu
from regraft.engine.probe import live
from regraft.trials import Case, differences, train
from regraft.trials.models import model_folder

pytest.importorskip("bitsandbytes")


def quantised(case):
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        model_folder(case), quantization_config=settings, device_map={"": "cpu"}, dtype=torch.float32
    )
    return case.but(arguments={"model": model})


@pytest.mark.usefixtures("as_gpu")
def test_qlora_keeps_the_fused_layers_and_the_replay(monkeypatch):
    monkeypatch.setenv("REGRAFT_STRICT", "1")
    case = Case("grpo", "qwen3", hidden=64, completion=(1, 40), options={"gradient_checkpointing": True})
    stock, patched = train(quantised(case), patched=False), train(quantised(case), patched=True)
    assert differences(stock, patched) == []
    assert patched.report["grpo-rollouts"].counts["replayed steps"]
    assert patched.report["layers"].notes == ("fused: norms, rotary embedding, gated MLPs, LoRA",)
    assert set(patched.report[live.TOPIC].counts) == {"agreed"}
    monkeypatch.setattr(live, "check", lambda model, plan, *_: plan)  # which runs PEFT's own layers
    with tiny.forwards_run() as classes:
        patched.trainer.train()
    homes = {cls.__module__ for cls in classes}
    assert "bitsandbytes.nn.modules" in homes and "peft.tuners.lora.bnb" not in homes


@pytest.mark.slow
@pytest.mark.gpu(capability="8.0")
def test_a_replayed_token_dequantises_each_weight_once_as_stock_does(simulator, references, monkeypatch):
    """With double quantisation, whose scales are on the GPU too."""
    monkeypatch.setenv("REGRAFT_STRICT", "1")
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(
        model_folder(Case("sft", "qwen3", hidden=64, vocabulary=tiny.VOCABULARY)),
        quantization_config=settings,
        device_map={"": 0},
        dtype=torch.float32,
    )
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))

    def run(generate, tokens):
        torch.manual_seed(3)
        with simulator.counting() as counts:
            return generate(on_the_gpu(tokens)), counts

    run(lambda given: ours(model, given), 13)
    (found, longer), (_, shorter) = (run(lambda given: ours(model, given), tokens) for tokens in (13, 12))
    (wanted, stock), (_, first) = (run(lambda given: model.generate(**given), tokens) for tokens in (13, 12))
    assert torch.equal(found, wanted) and longer.replays == shorter.replays + 1
    token, stocks = (
        longer.kernels_by_name - shorter.kernels_by_name,
        stock.kernels_by_name - first.kernels_by_name,
    )
    # Here bitsandbytes dequantises in torch, with one shift for each weight.
    assert [sum(n for name, n in x.items() if "shift" in name) for x in (token, stocks)] == [14, 14]
    assert token["regraft.engine.kernels.decode_linear_triton.linear_kernel"] == 8


def test_trials_do_not_make_bitsandbytes_repack_for_inference():
    """It does so in evaluation mode, where the CPU has AVX-512 for bfloat16."""
    case = quantised(Case("sft", "qwen3", hidden=64, steps=1))
    layers = [module for module in case.arguments["model"].modules() if hasattr(module, "quant_state")]
    for layer in layers:
        layer.support_avx512bf16_for_cpu = True
    assert train(case, patched=True).report["sft"].counts["packed"]
    assert layers and not any(getattr(x.weight.quant_state, "packing_format_for_cpu", False) for x in layers)
