"""The config.json of each family fixture, with keys spelled and nested as that family publishes them."""

import json
import math

from transformers import Qwen3_5MoeTextConfig

VOCABULARY = 259
SPECIAL_TOKENS = {"bos_token_id": 256, "eos_token_id": 257, "pad_token_id": 258}
EPSILON = 0.002  # Large, so that using it where a fixed 1e-6 belongs, or the reverse, shows in the logits.


def kind(model_type: str, architecture: str) -> dict:
    return {"architectures": [architecture], "model_type": model_type}


BASE = SPECIAL_TOKENS | {
    "torch_dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "hidden_size": 96,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}
DECODER = BASE | {"num_hidden_layers": 2, "intermediate_size": 64, "hidden_act": "silu", "rms_norm_eps": EPSILON}
ROTARY = DECODER | {
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "attention_bias": False,
    "rope_theta": 3000.0,
    "rope_scaling": None,
}

LLAMA = kind("llama", "LlamaForCausalLM") | ROTARY | {"mlp_bias": False}
LLAMA_ROPE = LLAMA | {
    "torch_dtype": "float32",
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 20,
    "rope_theta": 500.0,
    # Of the ten frequencies, two are kept, two are blended and six are divided by the factor.
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.25,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
}
GRANITE = ROTARY | {
    **kind("granitemoe", "GraniteMoeForCausalLM"),
    "tie_word_embeddings": True,
    "num_attention_heads": 8,
    "intermediate_size": 32,
    "num_local_experts": 9,
    "num_experts_per_tok": 5,
    "embedding_multiplier": 3.5,
    "residual_multiplier": 0.7,
    "attention_multiplier": 0.2,
    "logits_scaling": 1.7,
}

QWEN3 = kind("qwen3", "Qwen3ForCausalLM") | ROTARY | {"head_dim": 20, "use_sliding_window": False}
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 4, "moe_intermediate_size": 32}
SPARSE_LAYERS = {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}
QWEN3_MOE = QWEN3 | kind("qwen3_moe", "Qwen3MoeForCausalLM") | EXPERTS | SPARSE_LAYERS | {"head_dim": 12}

DELTA_NET = DECODER | {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "attention_bias": False,
    "full_attention_interval": 2,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 12,
}
SHARED_EXPERTS = EXPERTS | {"num_experts": 5, "num_experts_per_tok": 3, "shared_expert_intermediate_size": 20}
PARTIAL_ROPE = {"rope_theta": 300.0, "partial_rotary_factor": 0.4}
QWEN3_NEXT = kind("qwen3_next", "Qwen3NextForCausalLM") | DELTA_NET | SHARED_EXPERTS | SPARSE_LAYERS | PARTIAL_ROPE
QWEN3_5_TEXT = DELTA_NET | {
    "layer_types": ["linear_attention", "full_attention"],
    "attn_output_gate": True,
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "rope_parameters": PARTIAL_ROPE | {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [2, 1, 1]},
}


def qwen3_5(model_type: str, architecture: str, text: dict) -> dict:
    vision = {
        "model_type": model_type,
        "depth": 1,
        "hidden_size": 8,
        "intermediate_size": 12,
        "num_heads": 2,
        "num_position_embeddings": 4,
        "out_hidden_size": text["hidden_size"],
        "patch_size": 2,
    }
    return kind(model_type, architecture) | {
        "tie_word_embeddings": text["tie_word_embeddings"],
        "text_config": {"model_type": f"{model_type}_text"} | text,
        "vision_config": vision,
    }


def without(config: dict, *keys: str) -> dict:
    return {key: value for key, value in config.items() if key not in keys}


def as_saved_by_transformers(text: dict) -> dict:
    config = Qwen3_5MoeTextConfig(architectures=["Qwen3_5MoeForCausalLM"], **text)
    return json.loads(config.to_json_string())


QWEN3_5_MOE_TEXT = without(QWEN3_5_TEXT | SHARED_EXPERTS, "intermediate_size")

NEMOTRON = BASE | {
    **kind("nemotron_h", "NemotronHForCausalLM"),
    "layer_norm_epsilon": EPSILON,
    "intermediate_size": 160,
    "mlp_hidden_act": "relu2",
    "mamba_hidden_act": "silu",
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "mamba_num_heads": 6,
    "mamba_head_dim": 12,
    "ssm_state_size": 20,
    "n_groups": 2,
    "conv_kernel": 4,
    "chunk_size": 32,
    "use_conv_bias": True,
    "use_bias": False,
    "mamba_proj_bias": False,
    "attention_bias": False,
    "mlp_bias": False,
    # Decoys: the inner width is not expand * hidden_size, and these two bound the step only at initialisation.
    "expand": 2,
    "time_step_min": 0.05,
    "time_step_max": 0.1,
}
NEMOTRON_MOE = NEMOTRON | {
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 44,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
}
NEMOTRON_NANO = NEMOTRON_MOE | {
    "layers_block_type": ["mamba", "moe", "attention", "mamba"],
    "n_routed_experts": 15,
    "num_experts_per_tok": 6,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "time_step_limit": [0.02, 0.6],
}
NEMOTRON_SUPER = NEMOTRON_MOE | {
    "hidden_size": 72,
    "mamba_num_heads": 9,
    "n_groups": 3,
    "ssm_state_size": 10,
    "num_hidden_layers": 4,
    "hybrid_override_pattern": "ME*E",
    "moe_latent_size": 32,
    "moe_intermediate_size": 64,
    "n_routed_experts": 11,
    "num_experts_per_tok": 7,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 5.0,
    "time_step_limit": [0.0, math.inf],
    "num_nextn_predict_layers": 1,
    "mtp_hybrid_override_pattern": "*E",
}

KIMI = DECODER | {
    **kind("kimi_linear", "KimiLinearForCausalLM"),
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "kv_lora_rank": 20,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 6,
    "v_head_dim": 8,
    "mla_use_nope": True,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 32,
    "moe_renormalize": True,
    "moe_router_activation_func": "sigmoid",
    "use_grouped_topk": True,
    "num_nextn_predict_layers": 0,
}
KDA = {"num_heads": 3, "head_dim": 12, "short_conv_kernel_size": 4}
KIMI_LINEAR = without(KIMI, "max_position_embeddings") | {
    "model_max_length": 4096,
    "head_dim": 24,  # A decoy, as in the release: it sizes nothing.
    "rope_theta": 10000.0,  # Another: nothing is rotated.
    "rope_scaling": None,
    "linear_attn_config": KDA | {"head_dim": 20, "kda_layers": [1], "full_attn_layers": [2]},
    "q_lora_rank": None,
    "num_experts": 15,
    "num_experts_per_token": 6,
    "num_shared_experts": 2,
    "num_expert_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 2.446,
}
K3_QUANTIZATION = {
    "quant_method": "compressed-tensors",
    "format": "mxfp4-pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "input_activations": None,
            "output_activations": None,
            "weights": {
                "num_bits": 4,
                "type": "float",
                "strategy": "group",
                "group_size": 32,
                "symmetric": True,
                "scale_dtype": "torch.uint8",
            },
        }
    },
    # Incomplete, as in the release: the latent projections and *_res_proj match nothing, yet are BF16.
    "ignore": [
        "re:.*self_attn.*",
        "re:.*shared_experts.*",
        r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
        "re:.*lm_head.*",
        "re:.*vision_tower.*",
        "re:.*mm_projector.*",
    ],
}
K3_TEXT = KIMI | {
    "num_hidden_layers": 5,
    "attn_res_block_size": 2,
    "hidden_act": "situ",
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0,
    "linear_attn_config": KDA
    | {"kda_layers": [1, 2, 3], "full_attn_layers": [4, 5], "gate_lower_bound": -5.0, "use_full_rank_gate": True},
    "q_lora_rank": 28,
    "mla_use_output_gate": True,
    "num_experts": 7,
    "num_experts_per_token": 4,
    "num_shared_experts": 1,
    "num_expert_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
    "routed_expert_hidden_size": 64,
    "latent_moe_use_norm": True,
    "quantization_config": K3_QUANTIZATION,
}
K3 = SPECIAL_TOKENS | {
    **kind("kimi_k3", "KimiK3ForConditionalGeneration"),
    "text_config": K3_TEXT,
    "vision_config": {"patch_size": 2},
}

CONFIGS = {
    "llama": LLAMA | {"torch_dtype": "float16", "tie_word_embeddings": True, "intermediate_size": 160},
    "llama-rope-llama3": LLAMA_ROPE,
    "granitemoe": GRANITE,
    "qwen3": QWEN3,
    "qwen3-moe": QWEN3_MOE | {"mlp_only_layers": [1], "norm_topk_prob": False, "num_experts": 13},
    "kimi-k3": K3,
    "kimi-linear": KIMI_LINEAR,
    "nemotron-h": NEMOTRON | {"num_hidden_layers": 5, "hybrid_override_pattern": "M-*M-"},
    "nemotron-3-nano": NEMOTRON_NANO,
    "nemotron-3-super": NEMOTRON_SUPER,
    "qwen3-next": QWEN3_NEXT,
    "qwen3-5": qwen3_5("qwen3_5", "Qwen3_5ForConditionalGeneration", QWEN3_5_TEXT | {"tie_word_embeddings": True}),
    "qwen3-5-moe": qwen3_5("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", QWEN3_5_MOE_TEXT),
    "qwen3-5-moe-text": as_saved_by_transformers(
        without(QWEN3_5_MOE_TEXT, "attn_output_gate", "mlp_only_layers", "mtp_num_hidden_layers")
    ),
    "qwen3-mobe": QWEN3_MOE | kind("qwen3_moe", "Qwen3MoBEForCausalLM") | {"num_B": 3, "activation": "silu"},
    "value-residual": QWEN3 | {"num_hidden_layers": 3, "value_residual": True},
    "layer-scale": LLAMA | {"head_dim": 24, "attention_layer_scale": True},
}
