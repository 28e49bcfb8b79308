"""The model families of docs/exactness.md: the route that `auto` gives each, and a tiny model's options."""

WINDOW = {"sliding_window": 16}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
FAMILIES = {
    "llama": ("tree", {}),
    "qwen2": ("tree", {}),
    "qwen3": ("tree", {"head_dim": 8}),
    "mistral": ("tree", WINDOW),
    "gemma3_text": ("tree", {**WINDOW, "head_dim": 8, "layer_types": ["sliding_attention", "full_attention"]}),
    "phi3": ("tree", WINDOW),
    "gpt2": ("tree", {}),
    "gpt_neox": ("tree", {}),
    "olmo2": ("tree", {}),
    "mixtral": ("tree", EXPERTS),
    "opt": ("tree", {"ffn_dim": 64, "word_embed_proj_dim": 16}),
    "granite": ("tree", {"logits_scaling": 4.0, "attention_multiplier": 0.3}),
    "cohere": ("tree", {"logit_scale": 0.25}),
    "gemma2": ("tokenwise", {**WINDOW, "head_dim": 8, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}),
    "lfm2": ("tree", {"layer_types": ["conv", "full_attention"]}),
    "qwen3_5_text": ("tree", {**LINEAR, "head_dim": 8, "layer_types": ["linear_attention", "full_attention"]}),
    "jamba": (
        "tokenwise",
        {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1},
    ),
    "mamba": ("tokenwise", {"state_size": 4}),
    "bloom": ("tokenwise", {}),
    "falcon": ("tokenwise", {}),
    "phimoe": ("tokenwise", {**WINDOW, **EXPERTS}),
    "phi3 longrope": ("padded", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 72}),
}
