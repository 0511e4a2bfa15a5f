"""Tiny random checkpoints of models that also see images, saved whole by transformers."""

import copy

import torch
import transformers

from harness import oracle, tiny

TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_TOWER = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1}
QWEN_TOWER |= {"out_hidden_size": 8, "num_position_embeddings": 4, "deepstack_visual_indexes": []}
TOWERS = {
    "Gemma3": {**TOWER, "image_size": 28, "patch_size": 14},
    "Gemma4": None,
    "Gemma4Unified": None,
    "Mistral3": {**TOWER, "image_size": 28, "patch_size": 14},
    "Qwen3VL": QWEN_TOWER,
    "Qwen3VLMoe": QWEN_TOWER,
}


def save_model(folder, family, released_names=True, tied=False, **text):
    """`text` changes tiny.SIZES, for the language model."""
    config = getattr(transformers, f"{family}Config")(
        text_config=copy.deepcopy({**tiny.SIZES, **text}),
        vision_config=copy.deepcopy(TOWERS[family]),
        tie_word_embeddings=tied,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    tiny.randomize(model)
    model.to(torch.bfloat16).save_pretrained(folder, save_original_format=released_names)
    tiny.save_tokenizer(folder)
    return folder


def load_reference(folder):
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    return oracle.as_reference(model.eval())
