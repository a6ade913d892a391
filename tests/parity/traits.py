"""What the sweep of default configs on text cannot show: settings that checkpoints have, and images."""

from dataclasses import dataclass, field
from importlib import metadata

from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

PROMPT_TUNING = "prompt tuning"
IMAGES = "images in the batch"
WINDOW = {"sliding_window": 8}  # shorter than most rows
BALANCING = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
MIXED_LAYERS = {"layer_types": ["sliding_attention", "full_attention"]}
SOFT_CAPS = {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4}
LONG_ROPE = {"rope_type": "dynamic", "factor": 4.0}
DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
DELTA_NET |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
MAMBA_2 = {"mamba_n_heads": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
FEW_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
FEW_EXPERTS |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
GEMMA_4 = (
    WINDOW | MIXED_LAYERS | {"per_layer_config": {1: {"head_dim": 16}}, "hidden_size_per_layer_input": 8}
)
SHARED_KV = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": MIXED_LAYERS["layer_types"] * 2,
}
SHARED_KV |= {"per_layer_config": {1: {"head_dim": 16}, 3: {"head_dim": 16}}, "use_double_wide_mlp": True}
GEMMA_EXPERTS = {"enable_moe_block": True, "top_k_experts": 2, "attention_k_eq_v": True}
OLD_SFT = {"<1.3": "stock", ">=1.3": "packed"}  # their entropy needs a column more than stock's rows
NO_PADDED_ATTENTION = {"reward": "stock", "distillation": "stock", "sft": OLD_SFT}
# In transformers 4, LFM2's convolutions read the tokens in the padding, so attention too runs on padded rows.
LFM2_TIERS = NO_PADDED_ATTENTION if metadata.version("transformers").startswith("4.") else {}

# What stock TRL raises for a model that it cannot train, by trainer.
NO_PROCESSOR = {"kto": r"AttributeError: '\w+Processor' object has no attribute 'pad_token_id'"}
# Old DPO drops Qwen's grid of patches, and calls Gemma's processor without a text.
NO_INPUT = {"dpo": r"TypeError: 'NoneType' object is not (iterable|subscriptable)"}
NO_DECODER_INPUT = r"ValueError: You (have to specify either decoder_input_ids|must specify exactly one of)"
NO_ENCODER = {
    "grpo": NO_DECODER_INPUT,
    "dpo": NO_DECODER_INPUT,
    "rloo": NO_DECODER_INPUT,
    "sft": NO_DECODER_INPUT,
    "distillation": NO_DECODER_INPUT,
    "kto": NO_DECODER_INPUT + r"|ValueError: (Unexpected key in batch 'answer_|KTO only supports causal)",
}
NO_VIRTUAL_TOKENS = {
    "distillation": r"ValueError: .*[Pp]rompt",
    "dpo": r"RuntimeError: The size of tensor a \(\d+\) must match the size of tensor b",
    "kto": r"ValueError: Logits \(batch and sequence length dim\) and labels must have the same shape",
}


@dataclass(frozen=True)
class Family:
    name: str
    model_type: str
    trait: str
    traits: dict = field(default_factory=dict)
    tier: str = "packed"
    other_tiers: dict = field(default_factory=dict)  # by trainer
    refusals: dict = field(default_factory=dict)
    attention: str | None = None
    lora: bool = True
    quick: bool = False  # also in the default test run

    def tier_with(self, trainer):
        return self.other_tiers.get(
            trainer, OLD_SFT if trainer == "sft" and self.trait == IMAGES else self.tier
        )

    def suits(self, trainer):
        if trainer != "reward":
            return True
        is_text = self.trait not in (IMAGES, PROMPT_TUNING)
        return is_text and self.model_type in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES


FAMILIES = [
    Family("Llama", "llama", "tied embeddings", {"tie_word_embeddings": True}, lora=False, quick=True),
    Family("Llama, eager", "llama", "eager attention", attention="eager"),
    Family("Llama, dynamic RoPE", "llama", "frequencies follow the length",
           {"rope_scaling": LONG_ROPE, "max_position_embeddings": 16},
           other_tiers={"sft": OLD_SFT}),
    Family("Qwen2", "qwen2", "attention biases", lora=False),
    Family("Mistral", "mistral", "sliding window", WINDOW, quick=True),
    Family("Mistral, eager", "mistral", "sliding window", WINDOW, attention="eager"),
    Family("Gemma 2", "gemma2", "soft caps, window", WINDOW | SOFT_CAPS, quick=True),
    Family("Gemma 2, eager", "gemma2", "soft caps, window", WINDOW | SOFT_CAPS, attention="eager"),
    Family("Gemma 3", "gemma3_text", "local and global layers", WINDOW | MIXED_LAYERS),
    Family("Gemma 4", "gemma4_text", "shared KV, heads that differ by layer", GEMMA_4 | SHARED_KV),
    Family("Gemma 4, experts", "gemma4_text", "experts beside the MLP", GEMMA_4 | GEMMA_EXPERTS, lora=False),
    Family("GPT-2", "gpt2", "absolute positions", lora=False, quick=True),
    Family("GPT-2, eager", "gpt2", "scale by layer", {"scale_attn_by_inverse_layer_idx": True},
           attention="eager"),
    Family("Granite", "granite", "logit scale", {"logits_scaling": 0.5, "attention_multiplier": 0.2},
           quick=True),
    Family("Mixtral", "mixtral", "auxiliary loss", BALANCING, lora=False, quick=True),
    Family("Qwen3 MoE", "qwen3_moe", "auxiliary loss", BALANCING, lora=False),
    Family("LFM2", "lfm2", "convolution layers", {"layer_types": ["conv", "full_attention"]},
           other_tiers=LFM2_TIERS, quick=True),
    Family("Qwen3.5", "qwen3_5_text", "linear attention", DELTA_NET),
    Family("Mamba", "mamba", "state space", lora=False),
    Family("Bamba", "bamba", "Mamba 2 beside attention", MAMBA_2 | {"attn_layer_indices": [1]}, lora=False),
    Family("BLOOM", "bloom", "attention on padded rows", other_tiers=NO_PADDED_ATTENTION),
    Family("OPT", "opt", "positions from the mask"),
    Family("LLaVA", "llava", IMAGES, refusals=NO_PROCESSOR),
    Family("LLaVA-NeXT", "llava_next", IMAGES, refusals=NO_PROCESSOR, lora=False),
    Family("Gemma 3, vision", "gemma3", IMAGES, refusals=NO_PROCESSOR | NO_INPUT),
    Family("Gemma 4, vision", "gemma4", IMAGES, refusals=NO_PROCESSOR, lora=False),
    Family("Qwen2.5-VL", "qwen2_5_vl", IMAGES, refusals=NO_PROCESSOR | NO_INPUT),
    Family("Qwen3-VL", "qwen3_vl", IMAGES, refusals=NO_PROCESSOR | NO_INPUT),
    Family("T5", "t5", "encoder-decoder", tier="stock", refusals=NO_ENCODER),
    Family("Llama, prompt tuning", "llama", PROMPT_TUNING, tier="rows",
           other_tiers={"dpo": "rows+stock", "sft": "stock"}, refusals=NO_VIRTUAL_TOKENS),
]  # fmt: skip
