"""A small model of every family on synthetic weights, and what each is asked.

The recorded answers depend on all of this, so add cases and leave the present ones as they are.
"""

import hashlib
import json
import random
from contextlib import contextmanager
from dataclasses import dataclass

from harness import nccl, tiny
from harness.probes import POLICIES
from harness.server import Worker, bits, ids, request, route

# Four ranks divide the heads, and few of the widths.
COMMON = {
    "vocab_size": tiny.VOCAB_SIZE,
    "hidden_size": 70,
    "intermediate_size": 90,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
}
DENSE = {**COMMON, "num_key_value_heads": 2, "head_dim": 24}
LATENT = {
    **COMMON,
    "first_k_dense_replace": 1,
    "q_lora_rank": 28,
    "kv_lora_rank": 36,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "moe_intermediate_size": 22,
    "routed_scaling_factor": 2.5,
}
EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1}
DEEPSEEK = {**LATENT, **EXPERTS, "n_group": 4, "topk_group": 2}
INDEXER = {"index_n_heads": 19, "index_head_dim": 16, "index_topk": 21}
KIMI = {**LATENT, "num_experts": 8, "num_experts_per_token": 2, "num_shared_experts": 1}
KIMI_LAYERS = {"full_attn_layers": [2], "kda_layers": [1], "short_conv_kernel_size": 4}
KIMI_LAYERS |= {"num_heads": 4, "head_dim": 20}
QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 22}
QWEN_DELTA = {
    **DENSE,
    "head_dim": 32,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 18,
    "linear_conv_kernel_dim": 3,
}
V4 = {
    **COMMON,
    **EXPERTS,
    **INDEXER,
    "model_type": "deepseek_v4",
    "num_hidden_layers": 3,
    "head_dim": 24,
    "qk_rope_head_dim": 4,
    "q_lora_rank": 28,
    "o_groups": 4,
    "o_lora_rank": 10,
    "sliding_window": 16,
    "compress_ratios": [4, 0, 128],
    "index_topk": 5,
    "moe_intermediate_size": 22,
    "num_hash_layers": 1,
}
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}}
MXFP4 = {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"}
K3 = {
    **KIMI,
    "linear_attn_config": {**KIMI_LAYERS, "gate_lower_bound": -0.5, "use_full_rank_gate": True},
    "mla_use_output_gate": True,
    "moe_intermediate_size": 32,
    "routed_expert_hidden_size": 64,
    "latent_moe_use_norm": True,
    "hidden_act": "situ",
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0,
    "attn_res_block_size": 2,
    "quantization_config": MXFP4,
}
LLAMA = {**DENSE, "model_type": "llama", "attention_bias": True, "mlp_bias": True}
KIMI_K2 = {**DEEPSEEK, "model_type": "kimi_k2", "n_group": 1, "topk_group": 1}
FOUR_BITS = {
    **DENSE,
    **QWEN_EXPERTS,
    "model_type": "qwen3_moe",
    "hidden_size": 64,
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "modules_to_not_convert": ["k_proj"]}
FP8_AND_NVFP4 = {
    "quantized_layers": {"self_attn": {"quant_algo": "FP8"}, "experts": {"quant_algo": "NVFP4"}}
}
GLM = {**DEEPSEEK, **INDEXER, "model_type": "glm_moe_dsa", "n_group": 1, "topk_group": 1}

MIXTRAL = {**DENSE, "num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 22}
GROWING_QUERIES = {"llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 16}
MINISTRAL3 = {**DENSE, "model_type": "ministral3", "rope_parameters": GROWING_QUERIES}
LONG_ROPE = {"rope_type": "longrope", "long_factor": [1 + i / 2 for i in range(12)]}
GEMMA4 = {
    **DENSE,
    "model_type": "gemma4_text",
    "num_hidden_layers": 3,
    "layer_types": ["full_attention", "sliding_attention", "full_attention"],
    "sliding_window": 20,
    "global_head_dim": 40,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "num_kv_shared_layers": 1,
    "hidden_size_per_layer_input": 10,
    "vocab_size_per_layer_input": tiny.VOCAB_SIZE,
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 2,
    "moe_intermediate_size": 22,
    "final_logit_softcapping": 5,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default"},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
    },
}
GPT_OSS = {
    **MIXTRAL,
    "model_type": "gpt_oss",
    "hidden_size": 64,
    "intermediate_size": 32,
    "sliding_window": 20,
    "rope_parameters": {"rope_type": "default"},
    "quantization_config": {"quant_method": "mxfp4"},
}


@dataclass(frozen=True)
class Case:
    config: dict
    flags: tuple = ()

    def save(self, folder):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        tiny.save_tokenizer(folder)
        return folder


CASES = {
    "llama": Case(LLAMA),
    "llama-float32": Case(LLAMA, ("--dtype", "float32")),
    "llama-int8": Case(LLAMA, ("--quantize", "int8")),
    "llama-int4": Case(LLAMA, ("--quantize", "int4")),
    "qwen3-moe-awq": Case({**FOUR_BITS, "quantization_config": AWQ}),
    "qwen3-moe-nvfp4": Case({**FOUR_BITS, "quantization_config": FP8_AND_NVFP4}),
    "llama-fp8-cache": Case(LLAMA, ("--kv-cache-dtype", "fp8")),
    "mistral": Case({**DENSE, "model_type": "mistral", "sliding_window": 20}),
    "qwen2": Case({**DENSE, "model_type": "qwen2"}),
    "qwen3": Case({**DENSE, "model_type": "qwen3"}),
    "qwen3-moe": Case({**DENSE, **QWEN_EXPERTS, "model_type": "qwen3_moe"}),
    "qwen3-vl": Case({"model_type": "qwen3_vl", "text_config": DENSE}),
    "qwen3-vl-moe": Case({"model_type": "qwen3_vl_moe", "text_config": {**DENSE, **QWEN_EXPERTS}}),
    "smollm3": Case({**DENSE, "model_type": "smollm3", "no_rope_layer_interval": 2}),
    "ministral3": Case(MINISTRAL3),
    "mistral3": Case({"model_type": "mistral3", "text_config": DENSE}),
    "mixtral": Case({**MIXTRAL, "model_type": "mixtral"}),
    "minimax-m2": Case({**MIXTRAL, "model_type": "minimax_m2", "rotary_dim": 12}),
    "glm-4.5": Case({**DENSE, **EXPERTS, "model_type": "glm4_moe", "moe_intermediate_size": 22}),
    "gpt-oss": Case(GPT_OSS),
    "phi3": Case(
        {
            **DENSE,
            "model_type": "phi3",
            "original_max_position_embeddings": 64,
            "rope_scaling": LONG_ROPE,
        }
    ),
    "gemma3": Case(
        {**DENSE, "model_type": "gemma3_text", "sliding_window": 20, "sliding_window_pattern": 2}
    ),
    "gemma4": Case(GEMMA4),
    "qwen3.5": Case({**QWEN_DELTA, "model_type": "qwen3_5_text"}),
    "qwen3.5-moe": Case(
        {
            **QWEN_DELTA,
            **QWEN_EXPERTS,
            "model_type": "qwen3_5_moe_text",
            "shared_expert_intermediate_size": 30,
        }
    ),
    "qwen3-next": Case(
        {
            **QWEN_DELTA,
            **QWEN_EXPERTS,
            "model_type": "qwen3_next",
            "shared_expert_intermediate_size": 30,
            "decoder_sparse_step": 2,
        }
    ),
    "deepseek-v3-fp8": Case({**DEEPSEEK, **FP8, "model_type": "deepseek_v3"}),
    "deepseek-v3.2": Case({**DEEPSEEK, **INDEXER, "model_type": "deepseek_v32"}),
    "deepseek-v4": Case(V4),
    "deepseek-v4-fp4": Case({**V4, **FP8, "hidden_size": 64, "moe_intermediate_size": 32}),
    "glm": Case(GLM),
    "glm-flash": Case({**DEEPSEEK, "model_type": "glm4_moe_lite", "n_group": 1, "topk_group": 1}),
    "glm-int8": Case(GLM, ("--quantize", "int8")),
    "glm-fp8-cache": Case(GLM, ("--kv-cache-dtype", "fp8")),
    "kimi-k2": Case(KIMI_K2),
    "kimi-k2.5": Case({"model_type": "kimi_k25", "text_config": KIMI_K2}),
    "kimi-linear": Case({**KIMI, "model_type": "kimi_linear", "linear_attn_config": KIMI_LAYERS}),
    "kimi-k3": Case({"model_type": "kimi_k3", "text_config": K3}),
}


@contextmanager
def served(folder, device, *flags, prefix=(), router_flags=(), ranks=1, stages=1):
    """`device` is cpu or cuda, and `prefix` a command that runs the worker."""
    flags = ["--synthetic-weights", *flags]
    if device == "cuda":
        worker = nccl.group(folder, ranks, *flags, stages=stages)
    else:
        worker = Worker(
            folder, *flags, ranks=ranks, stages=stages, launch=lambda _: {"prefix": prefix}
        )
    with worker, route(folder, [worker], *router_flags) as router:
        yield router


def answers(server, device):
    """The first request's tokens, and a hash of every bit of all answers."""
    # The emulator is slow. On the CPU the prompt crosses a block of attention's keys.
    length, policies = (270, POLICIES) if device == "cpu" else (34, ["filters"])
    rng = random.Random(0)
    prompt = [int(rng.random() * 256) for _ in range(length)]
    requests = [
        request(
            prompt if index == 0 else prompt[: 3 * index],
            12 if device == "cpu" else 3,
            sampling={**POLICIES[name], "seed": index},
            stopping={"ignore_eos": True},
            logprobs={"top": 3, "prompt": True},
        )
        for index, name in enumerate(policies)
    ]
    replies = server.generate_all(requests)
    return {
        "class": replies[0].fingerprint.partition("-text_")[0],
        "tokens": " ".join(map(str, ids(replies[0]))),
        "bits": hashlib.sha256(b"".join(map(bits, replies))).hexdigest()[:32],
    }
