"""A tiny config for almost any of transformers' causal types, made from its default one."""

import dataclasses

import transformers

VOCABULARY = 120
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    64: "max_position_embeddings n_positions max_seq_len max_target_positions context_length",
    48: "intermediate_size ffn_dim n_inner ffn_hidden_size decoder_ffn_dim dense_intermediate_size "
    "intermediate_size_mlp shared_intermediate_size dff d_inner",
    32: "hidden_size n_embd d_model word_embed_proj_dim embedding_size "
    "attention_hidden_size lru_width",
    16: "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size "
    "kv_lora_rank q_lora_rank global_head_dim expert_ffn_hidden_size",
    8: "head_dim qk_nope_head_dim qk_rope_head_dim v_head_dim linear_key_head_dim mamba_head_dim "
    "linear_value_head_dim hidden_size_per_layer_input mamba_num_heads mamba_n_heads mamba_d_head "
    "ssm_state_size state_size mamba_d_state",
    5: "sliding_window attention_window_size attention_chunk_size",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers num_attention_heads "
    "n_head n_heads decoder_attention_heads num_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts "
    "linear_num_value_heads chunk_size mamba_chunk_size rotary_dim",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk linear_num_key_heads eos_token_id",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace bos_token_id",
    0: "pad_token_id",
}
PECULIAR = {
    "bamba": {"attn_layer_indices": [1]},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma4_text": {
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "final_logit_softcapping": 3.0,
        "pad_token_id": None,  # its row of zeros would be normalized, which blows up rounding
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 5},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "hunyuan_v1_dense": {"head_dim": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_dt_rank": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 8},
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": {"layers_block_type": ["mamba", "moe", "attention", "mlp"]},
}


def tiny_config(kind, **more):
    """With no dropout, and weights large enough that every part of the model matters."""
    maker = transformers.CONFIG_MAPPING[kind]
    usual = maker().to_dict()
    sizes = {key: size for size, keys in SIZES.items() for key in keys.split()}
    settings = {key: size for key, size in sizes.items() if isinstance(usual.get(key), int)}
    settings |= {
        key: 0.0
        for key, value in usual.items()
        if ("drop" in key or "jitter" in key) and isinstance(value, float)
    }
    if "initializer_range" in usual:
        settings["initializer_range"] = 0.1
    if "kv_lora_rank" in usual:
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    if "is_decoder" in usual:
        settings["is_decoder"] = True
    declared = {field.name for field in dataclasses.fields(maker)}
    settings = {key: value for key, value in settings.items() if key in declared}
    return maker(**settings | PECULIAR.get(kind, {}) | more)
