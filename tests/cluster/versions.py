"""New weights and adapters for a tiny Llama, and the calls that load them."""

import json
import shutil
import zlib

import grpc
import torch
from safetensors.torch import save_file

from harness import quantize
from harness.protos import pb
from harness.server import TIMEOUT, request

UPDATE = "/update_weights_from_disk"
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


def noise_for(folder):
    generator = torch.Generator().manual_seed(zlib.crc32(folder.name.encode()))
    return lambda *shape: torch.randn(shape, generator=generator)


def save_weights(model, folder):
    """`model` after a step of training. The folder's name decides the step."""
    noise = noise_for(folder)

    def step(tensors):
        for _, tensor in sorted(tensors.items()):
            tensor += 0.02 * noise(*tensor.shape)

    quantize.edit_tensors(shutil.copytree(model, folder), step)
    return folder


def save_adapter(model, folder, rank=4):
    """An adapter of the MLPs' up and down projections. The folder's name decides its values."""
    noise = noise_for(folder)
    config = json.loads((model / "config.json").read_text())
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    shapes = {"up_proj": (inner, hidden), "down_proj": (hidden, inner)}
    tensors = {}
    for layer in range(config["num_hidden_layers"]):
        for name, (outputs, inputs) in shapes.items():
            module = f"base_model.model.model.layers.{layer}.mlp.{name}"
            tensors[f"{module}.lora_A.weight"] = 0.1 * noise(rank, inputs)
            tensors[f"{module}.lora_B.weight"] = 0.1 * noise(outputs, rank)
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": [*shapes]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


def ask(model="", tokens=8, prompt="A prompt of more than two blocks of the cache", **fields):
    fields = {"sampling": {"seed": 1}, "logprobs": {"top": 20}, **fields}
    return request(prompt, tokens, stopping={"ignore_eos": True}, model=model, **fields)


def load(router, name, folder, **fields):
    message = pb.LoadAdapterRequest(name=name, path=str(folder), **fields)
    return router.stub.LoadAdapter(message, timeout=TIMEOUT).hash


def unload(router, name):
    router.stub.UnloadAdapter(pb.UnloadAdapterRequest(name=name), timeout=TIMEOUT)


def start_update(router, folder, **fields):
    """A future of the call."""
    message = pb.UpdateWeightsRequest(path=str(folder), weight_version=folder.name, **fields)
    return router.stub.UpdateWeights.future(message, timeout=TIMEOUT)


def update(router, folder, **fields):
    return start_update(router, folder, **fields).result().hash


def failure(action, *arguments, **fields):
    """The status code and the message of a call that must fail."""
    try:
        action(*arguments, **fields)
    except grpc.RpcError as error:
        return error.code(), error.details()
    raise AssertionError("the call succeeded")
