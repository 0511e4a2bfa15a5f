"""Tiny random checkpoints, saved by transformers, with a tokenizer whose ids are bytes."""

import copy
import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

SPECIAL_TOKENS = ["<|start|>", "<|end|>"]
END = 257
VOCAB_SIZE = 301
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 256,
    "eos_token_id": END,
}


def save_tokenizer(folder):
    vocabulary = {character: byte for byte, character in bytes_to_unicode().items()}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)


@torch.no_grad()
def randomize(model):
    """Every parameter, norms and biases too, so that none can be left out unnoticed."""
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.uniform_(0.5, 1.5)
        else:
            parameter.normal_(0, 0.15)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.15)
        elif name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)


def save_model(
    folder, family="Llama", dtype=torch.bfloat16, shard_size="1GB", released_names=True, **settings
):
    """A setting of ... removes that key of SIZES."""
    settings = {key: value for key, value in {**SIZES, **settings}.items() if value is not ...}
    config = getattr(transformers, f"{family}Config")(**copy.deepcopy(settings))
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomize(model)
    model.to(dtype).save_pretrained(
        folder, max_shard_size=shard_size, save_original_format=released_names
    )
    save_tokenizer(folder)
    return folder


def edit_json(path, **changes):
    """Sets keys of a JSON file; the value ... removes one."""
    content = {**json.loads(path.read_text()), **changes}
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))
