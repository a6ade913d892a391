"""The estimated weights against those of really loaded models."""

import pytest
import transformers
from peft import LoraConfig, get_peft_model

from regraft.tools.plan import shape
from regraft.tools.plan.settings import Settings
from regraft.trials import Case
from regraft.trials.models import model_folder

ENCODER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
DELTA_NET |= {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
MODELS = {
    "llama": {"tie_word_embeddings": True},
    "gpt2": {},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2},
    "qwen3_5_text": DELTA_NET,
    "gemma3": {"vision_config": ENCODER | {"image_size": 16, "patch_size": 4}, "mm_tokens_per_image": 4},
}


def held(weight):
    state = getattr(weight, "quant_state", None)
    return weight.nbytes + (state.absmax.nbytes if state else 0)


@pytest.mark.parametrize("in_4_bits", [False, True])
@pytest.mark.parametrize("kind", MODELS)
def test_the_weights_are_the_loaded_models(kind, in_4_bits):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("this release of transformers lacks the family")
    loading = {"dtype": "bfloat16"}
    if in_4_bits:
        pytest.importorskip("bitsandbytes")
        loading |= {
            "device_map": "cpu",
            "quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True),
        }
    folder = model_folder(Case("dpo", kind, MODELS[kind], hidden=128))
    config = transformers.AutoConfig.from_pretrained(folder)
    model = getattr(transformers, config.architectures[0]).from_pretrained(folder, **loading)
    real = sum(map(held, get_peft_model(model, LoraConfig(r=2, target_modules="all-linear")).parameters()))
    settings = Settings(
        dtype="bfloat16", bf16=False, use_peft=True, lora_r=2, lora_target_modules="all-linear"
    )
    found = shape.measure(config, settings.but(load_in_4bit=in_4_bits))
    assert found.weights.base_bytes + found.weights.adapter_bytes == pytest.approx(real, rel=0.005)
    assert bool(found.recurrent_bytes) == (kind == "qwen3_5_text")
