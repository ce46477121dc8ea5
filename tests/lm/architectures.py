"""Tiny models of the causal architectures in transformers, made by shrinking each one's default config."""

import copy

import torch

VOCABULARY = 257  # that of the tokenizer `bytes`
MOST_PARAMETERS = 3_000_000

_SIZES = {
    32: "hidden_size d_model n_embd embed_dim emb_dim embedding_size embedding_dim word_embed_proj_dim lru_width "
    "input_embedding_size output_embedding_size attention_hidden_size",
    48: "intermediate_size ffn_dim n_inner d_inner dff d_ff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dim_ff "
    "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size mlp_intermediate_size",
    16: "head_dim d_head dim_head kv_channels v_head_dim qk_head_dim kv_lora_rank q_lora_rank o_lora_rank "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim "
    "global_head_dim swa_head_dim mamba_d_head mamba_head_dim mamba_headdim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size mamba_chunk_size "
    "chunk_size hidden_size_per_layer_input",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads n_mamba_heads "
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers zero_expert_num",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads num_kv_heads decoder_attention_heads "
    "encoder_attention_heads num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts "
    "linear_num_key_heads index_n_heads linear_num_value_heads linear_num_heads "
    "swa_num_attention_heads swa_num_key_value_heads",
    1: "num_expert_group n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers",
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size shape_vocab_size",
    128: "max_position_embeddings n_positions",
}
_TINY = {key: size for size, keys in _SIZES.items() for key in keys.split()}

_HYBRID = ["linear_attention", "full_attention"] * 2
# What the rules above leave inconsistent, and the switches of losses that are off by default.
_OWN = {
    "bamba": {"attn_layer_indices": [1], "z_loss_coefficient": 0.01},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "codegen": {"n_head": 4},
    "hrm_text": {"num_layers_per_stack": 1, "H_cycles": 1, "L_cycles": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 4},
    "axk1": {"head_dim": 8},
    "deepseek_v3": {"head_dim": 8},
    "longcat_flash": {"head_dim": 8},
    "youtu": {"head_dim": 8},
    "bailing_hybrid": {"layer_types": _HYBRID, "head_dim": 8},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 2},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "dots1": {"n_shared_experts": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_attention_heads": 4, "head_dim": 24},
    "xlstm": {"num_blocks": 4, "chunk_size": 64},
    "reformer": {
        "axial_pos_embds": False,
        "attn_layers": ["local"] * 2,
        "feed_forward_size": 48,
        "local_attn_chunk_length": 32,
    },
    "zamba": {
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
        "attention_head_dim": 32,
        "attention_hidden_size": 64,
    },
    "zaya": {"num_experts_per_tok": 1},
}


def names():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def _shrunk(settings):
    layers = settings.get("num_hidden_layers")
    small = {}
    for key, value in settings.items():
        if key in _TINY and (value is None or type(value) is int):
            small[key] = _TINY[key]
        elif key in ("per_layer_config", "attention_layers"):  # the config derives them again
            continue
        elif isinstance(value, list) and key in _TINY:
            small[key] = _TINY[key]
        elif key.endswith("_config") and isinstance(value, dict):
            small[key] = _shrunk(value)
        elif isinstance(value, list) and len(value) == layers:
            small[key] = value[:3] + value[-1:]
        elif key.endswith("token_id") and isinstance(value, int | list):
            small[key] = VOCABULARY - 1 if key == "eos_token_id" else min(value, 1) if key == "pad_token_id" else 0
        elif isinstance(value, float) and ("drop" in key or "jitter" in key):
            small[key] = 0.0
        elif key in ("is_decoder", "output_router_logits"):
            small[key] = True
        else:
            small[key] = value
    return small


def tiny_model(name, **changes):
    """Return a new model of that architecture with seeded weights, and without dropout."""
    from transformers import CONFIG_MAPPING, AutoModelForCausalLM

    kind = CONFIG_MAPPING[name]
    config = kind.from_dict(_shrunk(kind().to_dict()) | _OWN.get(name, {}) | changes)
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"{name} still has {size:,} parameters.")
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32)
