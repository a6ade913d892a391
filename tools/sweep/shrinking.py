"""A family's own default config, made small by the names of its fields."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

import transformers

from regraft.trials.data import EOS, PAD

Config = transformers.PretrainedConfig
Fields = dict[str, Any]

VOCABULARY, HIDDEN, HEADS, HEAD = 40, 32, 4, 8
WINDOW = 12  # shorter than most rows, so that whatever changes with the length is seen to change
_MOST_LAYERS = 4
_LAYER_COUNT = r"(num_hidden|num|n|decoder|encoder|num_decoder|num_encoder)_layers?|layers|depth|num_blocks"

# Beyond these lengths attention becomes sparse, chunked or scaled.
_LIMITS = (
    r"\w*window_(size|len)|attention_chunk_size|local_attention|\w+_chunk_length|index_topk|indexer_budget"
)
_LIMITS += r"|rel_extent|floor_scale|log_scaling_n_floor|index_(block_size|num_local_tokens)"

# The first pattern that matches a field's whole name gives the largest value that the field may keep.
_LARGEST = {
    r"num_kv_shared_layers|num_mtp_layers|num_nextn_predict_layers|insert_layer_id": 0,
    r"n_layers_per_attn_res_block|n_groups?|topk_group|num_expert_group": 1,
    r"first_k_dense_replace|num_dense_layers|\w+_layer_offset": 1,
    r"n_(in|out)put_layers|loop_layer_index_start|index_num_sink_tokens|moe_layer_end_index": 1,
    r"num_layers_per_stack|aligner_num_add_layers|resampler_depth": 1,
    r"conf_num_hidden_layers|num_global_layers": 1,
    r"\w*num_key_value_heads|num_query_groups|num_experts_per_tok(en)?|top_k_experts|moe_(top)?_?k": 2,
    r"index(er)?_(n|num)_heads|linear_num_key_heads|o_groups|zero_expert_num|heads_per_ngram": 2,
    r"\w+_layer_period|layer_group_size|n_recurrent_layers|split_ngram_parts": 2,
    r"hc_sinkhorn_iters|hc_count|hc_mult|loop_num_passes|index_topk_blocks": 2,
    r"num_codebooks|num_quantizers": 2,
    r"loop_layer_index_end": 3,
    r"mamba_n(um)?_heads|n_mamba_heads|\w*(d|dim)_head|mamba_head_?dim": HEAD,
    r"\w*heads?|\w+_experts|qk_(no|ro)pe_head_dim|rotary_dim|d_rel|\w*state_size|mamba_d_state": HEADS,
    r"index_(kpool|compression)|hc_lowrank|patch_size": 4,
    r"\w*head_(dim|size)|d_kv|kv_channels|\w+_rank|hidden_size_per_layer_input": HEAD,
    r"sliding_window": WINDOW,
    r"(mamba_)?chunk_size|index_pool_size|block_multiple_of|\w+_up_to_multiple_of|\w+_divisible_by": 16,
    r"\w*(intermediate_size|intermediate_size_mlp|ffn_dim|ffn_hidden_size)|d_ff|dff|dim_ff|d_inner": 24,
    r"mlp_dim|feed_forward_size|moe_hidden_size|share_expert_dim": 24,
    r"\w*vocab(_size)?(_per_layer_input|_base)?|num_embeddings": VOCABULARY,
    r"mamba_d_ssm|attention_hidden_size": 2 * HIDDEN,
    r"\w*(hidden_sizes?|hidden_dim|embed_dim|embedding_(size|dim))(_global)?": HIDDEN,
    r"\w+_(in|out)(put)?_(dim|size)": HIDDEN,
    r"n_embd|d_model|emb_dim|lru_width|codebook_(dim|size)|\w*proj(ection)?_dim|\w+_channels?": HIDDEN,
    r"(max_)?(image|img)_size": 16,
    r"(max|num)_position_embeddings|n_positions|max_seq_len": 256,
}

# What the names cannot tell, by the config's type: a value that it leaves open, or sizes that must agree.
_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": HEAD, "indexer_budget": WINDOW}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
_INDEXED = ["sliding_attention", "indexed_attention", "indexed_attention"]
_CONVOLUTION = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
_HYBRID = ["linear_attention", "hybrid", "hybrid"]
_SPECIAL: dict[str, Fields] = {
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 100}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE, "sliding_attention": _MROPE}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]} | _EXPERTS,
    "deepseek_v2": _EXPERTS,
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16}},
    "dots1": _EXPERTS,
    "emu3": {"vocabulary_map": {"<image>": 100, "<|extra_200|>": 101}},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "kolibri1_1": {
        "head_dim": 16,
        "num_hidden_layers": 3,
        "layer_types": _INDEXED,
        "index_layers": [1],
        "kv_source_layers": [0, 1, 1],
    },
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "lfm2": _CONVOLUTION,
    "lfm2_moe": _CONVOLUTION,
    "mamba2": {"num_heads": 2 * HIDDEN // HEAD},
    "paddleocr_vl_text": {"rope_parameters": _MROPE},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 100},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 100},
    "qwen4_exp_text": _INDEXER | {"indexer_compress_ratio": 4},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds": False},
    "step3p5": {"sliding_window": WINDOW},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": len(_HYBRID), "layers_block_type": _HYBRID},
}


def small_configs(model_type: str, short_limits: bool) -> Iterator[Config | Exception]:
    """Ways to make the family small, the best first. A way that its config rejects gives the error.

    With `short_limits` the rows exceed each length at which its attention changes. Without, they do not.
    """
    for picks_layers in (True, False):
        try:
            default = transformers.AutoConfig.for_model(model_type)
            yield type(default)(**_small_fields(default, picks_layers, short_limits))
        except Exception as error:  # a config can reject a value in any way
            yield error


def _small_fields(default: Config, picks_layers: bool, short_limits: bool) -> Fields:
    stored = _arguments(default)
    fields: Fields = {}
    for name, value in stored.items():
        if isinstance(value, Config):
            named = {"model_type": value.model_type} if value.model_type else {}
            fields[name] = _small_fields(value, picks_layers, short_limits) | named
        elif type(value) is float and re.search("drop|jitter", name):
            fields[name] = 0.0
        elif type(value) is int and short_limits and re.fullmatch(_LIMITS, name):
            fields[name] = min(value, WINDOW)
        elif (small := _small(name, value)) != value:
            fields[name] = small
    wanted = {"pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": EOS, "is_decoder": True}
    wanted |= {"initializer_range": 0.1}  # wide, so that a wrong mask or position shows
    fields |= {name: value for name, value in wanted.items() if name in stored}
    unset = {"head_dim": HEAD, "num_key_value_heads": 2}  # few checkpoints leave these open
    fields |= {name: value for name, value in unset.items() if stored.get(name, value) is None}
    if "kv_lora_rank" in stored:  # latent attention has a key for each head, and rotates only a part of it
        fields["num_key_value_heads"] = HEADS
        fields |= {"head_dim": fields.get("qk_rope_head_dim", HEAD)} if "head_dim" in fields else {}
    if stored.get("unpadded_vocab_size"):
        fields["vocab_size"] = VOCABULARY + 4
    fields |= _layers(default, stored, picks_layers) | _rope(default, fields)
    return fields | _SPECIAL.get(default.model_type, {})


def _arguments(config: Config) -> Fields:
    """What would make this config again. Its other attributes are worked out from these."""
    aliases, stored = config.attribute_map, vars(config)
    names = [*inspect.signature(type(config).__init__).parameters, "pad_token_id", "eos_token_id"]
    return {name: stored[aliases.get(name, name)] for name in names if aliases.get(name, name) in stored}


def _small(name: str, value: object) -> object:
    largest = next((size for pattern, size in _LARGEST.items() if re.fullmatch(pattern, name)), None)
    if largest is not None and isinstance(value, list):
        return [_small(name, each) for each in value]
    return min(value, largest) if largest is not None and type(value) is int else value


def _layers(default: Config, stored: Fields, picks: bool) -> Fields:
    """A layer of each kind, if the config lists them. Otherwise the first few, as the config makes them."""
    counts = {n: count for n, count in stored.items() if re.fullmatch(_LAYER_COUNT, n) and type(count) is int}
    if not counts:  # the layers that its encoder is read at
        return {
            name: [0] * len(x)
            for name, x in stored.items()
            if name == "vision_feature_layer" and type(x) is list
        }
    total = max(counts.values())
    lists = {name: x for name, x in stored.items() if isinstance(x, list | tuple) and len(x) == total}
    chosen = list(range(min(total, _MOST_LAYERS)))
    if picks:
        firsts = {list(x).index(kind) for x in lists.values() for kind in x}
        chosen = sorted(firsts if len(firsts) > 1 else range(min(total, 2)))[:_MOST_LAYERS]
    fields: Fields = dict.fromkeys(counts, len(chosen))
    fields |= {name: [_small(name, x[index]) for index in chosen] for name, x in lists.items()}
    for name, value in stored.items():
        names_layers = re.search(r"layers?(_ids)?$|_(indexes|idxs)$", name) and name not in lists
        if names_layers and isinstance(value, list) and set(map(type, value)) == {int}:
            fields[name] = [new for new, old in enumerate(chosen) if old in value] or [len(chosen) - 1]
    if differing := default.to_dict().get("per_layer_config"):
        own = [{int(index): x for index, x in differing.items()}.get(index, {}) for index in chosen]
        fields["per_layer_config"] = {index: _one_layer(x, stored) for index, x in enumerate(own) if x}
    return fields


def _one_layer(own: Fields, stored: Fields) -> Fields:
    heads = {"num_key_value_heads": HEADS, "head_dim": 2 * HEADS} if "kv_lora_rank" in stored else {}
    return {name: _small(name, value) for name, value in own.items()} | heads


def _rope(default: Config, fields: Fields) -> Fields:
    """Positions with a height and a width divide a head's frequencies among them."""
    rope = getattr(default, "rope_parameters", None)
    knows_sections = "mrope_section" in (getattr(default, "ignore_keys_at_rope_validation", None) or ())
    if (
        not isinstance(rope, dict)
        or "rope_type" not in rope
        or not (knows_sections or "mrope_section" in rope)
    ):
        return {}
    pairs = int(fields.get("head_dim", HEAD) * rope.get("partial_rotary_factor", 1)) // 2
    return {"rope_parameters": rope | {"mrope_section": [pairs // 3, pairs // 3, pairs - 2 * (pairs // 3)]}}
