"""GGUF files, written by the `gguf` package in the layout of llama.cpp's converter."""

import copy
import json
import re

import gguf
import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from transformers.convert_slow_tokenizer import bytes_to_unicode

from harness import tiny

ARCHITECTURES = {
    "Llama": "llama",
    "Mixtral": "llama",
    "SmolLM3": "smollm3",
    "Qwen2": "qwen2",
    "Qwen3": "qwen3",
    "Qwen3Moe": "qwen3moe",
    "Gemma3Text": "gemma3",
}
# For the types that `gguf` only reads: where a block's float16 scales are, and their ratio.
BLOCK_SCALES = {
    Type.Q2_K: {80: 1, 82: 1.5},
    Type.Q4_K: {0: 1, 2: 7.5},
    Type.Q5_K: {0: 1, 2: 15.5},
    Type.Q6_K: {208: 1},
    Type.IQ4_NL: {0: 1},
    Type.IQ4_XS: {0: 1},
}
BYTES = [character for _, character in sorted(bytes_to_unicode().items())]
PADDING = [f"[PAD{index}]" for index in range(259, tiny.VOCAB_SIZE)]
TINY_TOKENIZER = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": [*BYTES, *tiny.SPECIAL_TOKENS, "ab", *PADDING],
    "tokenizer.ggml.token_type": [1] * 256 + [3, 3, 1] + [5] * len(PADDING),
    "tokenizer.ggml.merges": ["a b"],
    "tokenizer.ggml.bos_token_id": 256,
    "tokenizer.ggml.eos_token_id": tiny.END,
    "tokenizer.chat_template": tiny.TEMPLATE,
}


def random_model(family="Llama", **settings):
    settings = {**tiny.SIZES, "pad_token_id": None, **copy.deepcopy(settings)}
    config = getattr(transformers, f"{family}Config")(**settings)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    tiny.randomize(model)
    return model.float().eval()


def head_dim(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def settings_of(config):
    """The keys that follow the architecture's name."""
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_dim(config),
        "attention.value_length": head_dim(config),
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(rope["rope_theta"]),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] == "yarn":
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if config.model_type == "gemma3_text":
        keys["attention.sliding_window"] = config.sliding_window
    if config.model_type in ("mixtral", "qwen3_moe"):
        keys["expert_count"] = config.num_experts
        keys["expert_used_count"] = config.num_experts_per_tok
    if config.model_type == "qwen3_moe":
        keys["expert_feed_forward_length"] = config.moe_intermediate_size
    return keys


def parameters_of(model):
    """Views of the model's parameters, with each stack of experts' gates and values apart."""
    for name, parameter in model.named_parameters():
        values = parameter.detach().numpy()
        if name.endswith("gate_up_proj"):
            for part, half in zip(["gate", "up"], np.split(values, 2, axis=1), strict=True):
                yield name.replace("gate_up_proj", f"{part}_proj.weight"), half
        else:
            yield re.sub("down_proj$", "down_proj.weight", name), values


def random_blocks(shape, kind, deviation, generator):
    columns, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = generator.integers(0, 256, (np.prod(shape) // columns, size), np.uint8)

    def set_scales(scales):
        for offset, ratio in BLOCK_SCALES[kind].items():
            blocks[:, offset : offset + 2] = (ratio * scales).astype(np.float16).view(np.uint8)

    scales = generator.uniform(0.5, 1.5, (len(blocks), 1))
    set_scales(scales)
    set_scales(scales * deviation / gguf.dequantize(blocks, kind).std())
    return blocks.reshape(*shape[:-1], -1)


def tensors_of(model, architecture, type_of):
    """Gives (bytes or floats, type) by GGUF's names, and makes `model` their widened twin."""
    config, generator = model.config, np.random.default_rng(0)
    (number,) = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    tensors = {}
    for theirs, values in parameters_of(model):
        name = names.get_name(theirs, try_suffixes=(".weight", ".bias"))
        kind = Type.F32 if values.ndim == 1 or "gate_inp" in name else type_of(name)
        if kind in BLOCK_SCALES:
            stored = random_blocks(values.shape, kind, values.std(), generator)
        else:
            stored = gguf.quantize(np.ascontiguousarray(values), kind).copy()
        values[...] = gguf.dequantize(stored, kind)
        if architecture == "gemma3" and name.endswith("norm.weight"):
            stored += 1
        if architecture in ("llama", "smollm3") and re.search(r"attn_[qk]\.", name):
            halves = np.arange(len(stored)).reshape(-1, 2, head_dim(config) // 2)
            stored = stored[halves.transpose(0, 2, 1).flatten()]
        tensors[name] = stored, kind
    if config.rope_parameters.get("rope_type") == "llama3":
        pairs = torch.arange(0, head_dim(config), 2) / head_dim(config)
        plain = config.rope_parameters["rope_theta"] ** -pairs
        tensors["rope_freqs.weight"] = (plain / model.model.rotary_emb.inv_freq).numpy(), Type.F32
    return tensors


def write(path, keys, tensors, **options):
    """A key or a tensor of ... is left out. `options` go to GGUFWriter. Gives the first file."""
    keys = {key: value for key, value in keys.items() if value is not ...}
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture"), **options)
    for key, value in keys.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if tensor is not ...:
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


class TinyGguf:
    """`twin` is the transformers model with exactly the values that the file has."""

    def __init__(self, family="Llama", type_of=lambda _: Type.F32, **settings):
        architecture = ARCHITECTURES[family]
        self.twin = random_model(family, **settings)
        self.tensors = tensors_of(self.twin, architecture, type_of)
        own = {
            f"{architecture}.{key}": value for key, value in settings_of(self.twin.config).items()
        }
        self.keys = {"general.architecture": architecture, **own, **TINY_TOKENIZER}

    def save(self, path, keys=(), tensors=(), **options):
        return write(path, self.keys | dict(keys), self.tensors | dict(tensors), **options)


def tokenizer_keys(tokenizer, pre):
    """What the converter keeps of a byte-level tokenizer of the `tokenizers` library."""
    content = json.loads(tokenizer.to_str())
    types = {token["content"]: 3 if token["special"] else 4 for token in content["added_tokens"]}
    tokens = [tokenizer.id_to_token(index) for index in range(tokenizer.get_vocab_size())]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [types.get(token, 1) for token in tokens],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in content["model"]["merges"]],
    }
