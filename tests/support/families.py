"""A dense random model of each family, with awkward sizes, made and saved by transformers."""

import copy
import json

import torch

from support.models import write_byte_tokenizer

COMMON = {"vocab_size": 301, "initializer_range": 0.06, "pad_token_id": 253, "bos_token_id": 254, "eos_token_id": 255}
SIZES = {"hidden_size": 180, "num_attention_heads": 9, "num_hidden_layers": 2, "max_position_embeddings": 512}
GQA = SIZES | {"num_key_value_heads": 3, "intermediate_size": 203, "rope_theta": 5000.0}
BIGCODE = {"model_type": "gpt_bigcode", "n_embd": 140, "n_head": 7, "n_layer": 2, "n_positions": 130}
FALCON = SIZES | {"model_type": "falcon", "ffn_hidden_size": 203}
GEMMA = GQA | {"head_dim": 96, "query_pre_attn_scalar": 70, "sliding_window": 11}
GEMMA4 = GQA | {"model_type": "gemma4_text", "head_dim": 20, "global_head_dim": 40, "sliding_window": 11}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"], "hidden_size_per_layer_input": 0}
HYBRID = GQA | {"head_dim": 40, "layer_types": ["linear_attention", "full_attention"]}
HYBRID |= {
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 9,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 20,
}
SHARED_EXPERT = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 75}
SHARED_EXPERT |= {"shared_expert_intermediate_size": 90}
NEMOTRON = GQA | {"model_type": "nemotron_h", "head_dim": 40, "n_groups": 3, "mamba_num_heads": 9}
NEMOTRON |= {"mamba_head_dim": 20, "ssm_state_size": 24, "chunk_size": 16}
LATENT = SIZES | {"num_key_value_heads": 9, "intermediate_size": 203, "rope_theta": 5000.0, "rms_norm_eps": 1e-3}
LATENT |= {"q_lora_rank": 72, "kv_lora_rank": 88, "qk_nope_head_dim": 24, "qk_rope_head_dim": 16, "v_head_dim": 48}
LATENT |= {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 75, "first_k_dense_replace": 1}
YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 128, "beta_fast": 32, "beta_slow": 1}
SHORT_CONTEXT = 40
MINISTRAL3_ROPE = {"type": "yarn", "rope_theta": 5000.0, "factor": 32.0, "original_max_position_embeddings": 16}
MINISTRAL3_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3, "max_position_embeddings": 512}


def longrope(name, pairs):
    factors = {
        "short_factor": [1 + pair / 20 for pair in range(pairs)],
        "long_factor": [2.0 + pair for pair in range(pairs)],
    }
    length = {"original_max_position_embeddings": SHORT_CONTEXT}
    # Under the name su, transformers 5.17 does not find the length at the top level.
    return length | {"rope_scaling": {"type": name, **factors} | (length if name == "su" else {})}


# As transformers 4 wrote them. Saving the model gives the style of transformers 5.
CONFIGS = {
    "mistral": GQA | {"model_type": "mistral", "sliding_window": 11},
    "mistral-alternating": GQA
    | {"model_type": "ministral", "head_dim": 20, "sliding_window": 11}
    | {"layer_types": ["full_attention", "sliding_attention"]},
    "mixtral": GQA | {"model_type": "mixtral", "num_local_experts": 5, "sliding_window": 33},
    "ministral3": SIZES
    | {"model_type": "ministral3", "num_key_value_heads": 3, "head_dim": 24, "intermediate_size": 203}
    | {"rope_parameters": MINISTRAL3_ROPE},
    "gpt-oss": GQA
    | {"model_type": "gpt_oss", "head_dim": 20, "sliding_window": 11, "num_local_experts": 5, "swiglu_limit": 0.9}
    | {
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "truncate": False}
    },
    "bigcode": BIGCODE,
    "bigcode-multi-head": BIGCODE
    | {"multi_query": False, "scale_attn_weights": False, "n_inner": 203, "initializer_range": 0.04},
    "starcoder2": GQA | {"model_type": "starcoder2", "sliding_window": 11},
    "falcon-7b": FALCON,
    "falcon-40b": FALCON | {"new_decoder_architecture": True, "num_kv_heads": 3},
    "falcon-one-norm": FALCON | {"new_decoder_architecture": True, "num_kv_heads": 3, "num_ln_in_parallel_attn": 1},
    "falcon-sequential": FALCON | {"parallel_attn": False, "multi_query": False, "bias": True},
    "qwen2": GQA | {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 11, "max_window_layers": 1},
    "qwen3": GQA
    | {"model_type": "qwen3", "head_dim": 96, "sliding_window": 11, "tie_word_embeddings": True}
    | {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}},
    "qwen3-moe": GQA
    | {"model_type": "qwen3_moe", "num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 75}
    | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1]},
    "qwen3-moe-normalized": GQA
    | {"model_type": "qwen3_moe", "num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 75}
    | {"norm_topk_prob": True, "attention_bias": True},
    "qwen3.5": HYBRID | {"model_type": "qwen3_5_text"},
    "qwen3.5-moe": HYBRID | SHARED_EXPERT | {"model_type": "qwen3_5_moe_text", "attention_bias": True},
    "qwen3-next": HYBRID
    | SHARED_EXPERT
    | {"model_type": "qwen3_next", "mlp_only_layers": [1], "norm_topk_prob": False, "linear_conv_kernel_dim": 3},
    "nemotron-h": NEMOTRON | {"hybrid_override_pattern": "M-M*-", "num_hidden_layers": 5},
    "nemotron3": NEMOTRON
    | {"layers_block_type": ["mamba", "moe", "attention", "moe"], "num_hidden_layers": 4, "moe_latent_size": 44}
    | {"n_routed_experts": 7, "num_experts_per_tok": 3, "routed_scaling_factor": 5.0}
    | {"moe_intermediate_size": 75, "moe_shared_expert_intermediate_size": 150},
    "deepseek": LATENT
    | {"model_type": "deepseek_v3", "n_group": 3, "topk_group": 2}
    | {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    "glm4-lite": LATENT | {"model_type": "glm4_moe_lite"},
    "glm4-moe": GQA
    | {"model_type": "glm4_moe", "head_dim": 24, "attention_bias": True, "use_qk_norm": True}
    | {"n_routed_experts": 9, "num_experts_per_tok": 3, "moe_intermediate_size": 75, "routed_scaling_factor": 2.5}
    | {"n_group": 3, "topk_group": 2, "partial_rotary_factor": 0.5},
    "minimax-m2": GQA
    | {"model_type": "minimax_m2", "head_dim": 24, "rotary_dim": 12, "intermediate_size": 75}
    | {"num_local_experts": 7, "num_experts_per_tok": 3},
    "phi3": GQA | {"model_type": "phi3", "sliding_window": 11} | longrope("su", 10),
    "phi4-mini": GQA | {"model_type": "phi3", "partial_rotary_factor": 0.6} | longrope("longrope", 6),
    "gemma2": GEMMA | {"model_type": "gemma2", "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3": GEMMA
    | {"model_type": "gemma3_text", "sliding_window_pattern": 2, "rope_local_base_freq": 300.0}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4-moe": GEMMA4
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "final_logit_softcapping": 3.0}
    | {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 75},
    "gemma4-small": GEMMA4
    | {"num_hidden_layers": 4, "layer_types": GEMMA4["layer_types"] * 2, "num_kv_shared_layers": 2}
    | {"hidden_size_per_layer_input": 20, "vocab_size_per_layer_input": 301, "use_double_wide_mlp": True},
}


def config_of(keys):
    from transformers import AutoConfig

    return AutoConfig.for_model(**copy.deepcopy(keys))


def write_config(folder, keys):
    (folder / "config.json").write_text(json.dumps(keys))


def write_model(folder, keys, **saving):
    """Returns transformers' model, with the attention that implements soft-capping."""
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    config = config_of(COMMON | keys)
    # Transformers 5.17, with which the GPU tests run, ignores three keys that later releases follow.
    if config.model_type == "minimax_m2" and "rotary_dim" in keys:
        config.rope_parameters.setdefault("partial_rotary_factor", config.rotary_dim / config.head_dim)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager")
    for module in model.modules():
        if type(module).__name__ == "GptOssExperts":
            module.limit = keys.get("swiglu_limit", module.limit)
        elif type(module).__name__ == "NemotronHMamba2Mixer":
            module.time_step_limit = config.time_step_limit
    for parameter in model.eval().requires_grad_(False).parameters():
        if parameter.dim() == 1:  # norms and biases start out all alike
            parameter += 0.2 * torch.randn_like(parameter)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # as initialized, most heads would forget a token at once
            parameter.copy_(torch.linspace(-5, 0, len(parameter)))
        elif "conv1d" in name:
            parameter *= 8
        elif name.endswith("_proj_bias"):  # of stacked experts
            parameter += 0.2 * torch.randn_like(parameter)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.1)
        elif name.endswith("layer_scalar"):
            buffer.uniform_(0.3, 1)
            # Gemma 4 leaves the scale of its scores to these norms.
            model.get_parameter(name.replace("layer_scalar", "self_attn.q_norm.weight")).mul_(0.2)
    model.save_pretrained(folder, **saving)
    write_byte_tokenizer(folder)
    return model
