"""Random LoRA adapters, made and saved by PEFT."""

import copy

import peft
import torch

from harness import oracle


def adapt(model, seed=0, **settings):
    """A copy of `model` with an adapter whose factors are both random, so that it has an effect."""
    settings = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear", **settings}
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**settings))
    torch.manual_seed(seed)
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(0, 0.5 * parameter.shape[-1] ** -0.5)
    return adapted.eval()


def save(model, folder, seed=0, dtype=torch.float32, **settings):
    """Saves such an adapter, and returns the reference of what PEFT reads back."""
    adapt(model, seed, **settings).to(dtype).save_pretrained(folder)
    return oracle.as_reference(peft.PeftModel.from_pretrained(copy.deepcopy(model), folder).eval())


def flags(*folders):
    """A worker's flags for these adapters, each under its folder's name."""
    return ["--lora-modules", *(f"{folder.name}={folder}" for folder in folders)]
