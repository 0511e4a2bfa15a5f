"""Spoils checkpoints, and checks that a worker stops with the name of what is wrong."""

import re
import subprocess

import torch
from safetensors.torch import load_file, save_file

from harness import quantize, tiny
from harness.server import BIN


def failure(program, folder, *flags, env=None):
    """What a program that must not start says."""
    command = [BIN / program, "--model", folder, *map(str, flags)]
    result = subprocess.run(command, capture_output=True, text=True, env=env, timeout=60)
    assert result.returncode == 1, result.stderr
    return result.stderr


def refusal(folder, *flags, env=None):
    """A worker's, on the CPU unless there are `flags`."""
    return failure("tandem-worker", folder, "--port", 0, *(flags or ["--device", "cpu"]), env=env)


def configure(**changes):
    return lambda folder: tiny.edit_json(folder / "config.json", **changes)


def change(ending, edit=None):
    """Replaces the tensor whose name ends so by `edit` of it, or removes it."""

    def apply(tensors):
        (name,) = [name for name in tensors if name.endswith(ending)]
        tensor = tensors.pop(name)
        if edit:
            tensors[name] = edit(tensor).contiguous()

    return lambda folder: quantize.edit_tensors(folder, apply)


def check_config(folder, key, value):
    tiny.edit_json(folder / "config.json", **{key: value})
    assert f"{key} is" in refusal(folder)


def check_tensors(folder):
    """One of each kind of tensor is left out, and then lengthened."""
    file = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name in {re.sub(r"\.\d+\.", ".", name): name for name in tensors}.values():
        others = {key: tensor for key, tensor in tensors.items() if key != name}
        save_file(others, file)
        assert " is missing" in refusal(folder), name
        save_file({**others, name: torch.cat([tensors[name]] * 2)}, file)
        assert f"{name} has shape" in refusal(folder)
