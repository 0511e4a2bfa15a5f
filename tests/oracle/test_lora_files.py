"""Adapters' folders as people save them, and those that must be refused."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from harness import lora, oracle, refusals, tiny
from harness.server import bits, request, serve

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model.model."
QUERIES = PREFIX + "layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("base"), num_hidden_layers=1)


@pytest.fixture(scope="module")
def original(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters") / "original"
    lora.adapt(oracle.load_model(base)).to(torch.bfloat16).save_pretrained(folder)
    return folder


def configure(**changes):
    return lambda folder: tiny.edit_json(folder / CONFIG, **changes)


def edit_tensors(edit):
    return lambda folder: save_file(edit(load_file(folder / WEIGHTS)), folder / WEIGHTS)


def put(name, tensor):
    return edit_tensors(lambda tensors: tensors | {name: tensor})


def rename(old, new):
    return edit_tensors(lambda tensors: {k.replace(old, new): v for k, v in tensors.items()})


def edit_bytes(name, edit):
    return lambda folder: (folder / name).write_bytes(edit((folder / name).read_bytes()))


def as_old_peft(folder):
    (folder / CONFIG).write_text(json.dumps({"r": 8.0, "lora_alpha": 16, "peft_type": "LORA"}))


ALIKE = {
    "windows": edit_bytes(CONFIG, lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n")),
    "old": as_old_peft,
    "newer": configure(use_novelty=False, novelty_config=None, novelty_size=16, novelties=[]),
    "moved": configure(base_model_name_or_path="elsewhere", target_modules="all-linear"),
    "float32": edit_tensors(lambda tensors: {k: v.float() for k, v in tensors.items()}),
    "checkpoint": lambda folder: (folder / "training_args.bin").write_bytes(b"pickle"),
}


def test_the_same_adapter_saved_otherwise_has_the_same_hash(base, original, tmp_path):
    edits = ALIKE | {"stronger": configure(lora_alpha=17)}
    for name, edit in edits.items():
        edit(shutil.copytree(original, tmp_path / name))
    with serve(base, *lora.flags(original, *(tmp_path / name for name in edits))) as server:

        def answer(name):
            reply = server.generate(
                request([1, 2], 3, model=name, sampling={"seed": 1}, **oracle.SCORED)
            )
            return reply.fingerprint, bits(reply)

        for name in ALIKE:
            assert answer(name) == answer("original"), name
        assert not set(answer("stronger")) & set(answer("original"))


REFUSED = [
    (configure(peft_type="IA3"), 'peft_type is "IA3"'),
    (configure(use_dora=True), "use_dora is true"),
    (configure(bias="lora_only"), 'bias is "lora_only"'),
    (configure(lora_bias=True), "lora_bias is true"),
    (configure(modules_to_save=["lm_head"]), 'modules_to_save is ["lm_head"]'),
    (configure(target_parameters=["experts"]), "target_parameters is"),
    (configure(alora_invocation_tokens=[0]), "alora_invocation_tokens is [0]"),
    (configure(layer_replication=[[0, 1]]), "layer_replication is"),
    (configure(novelty_config={"size": 2}), "novelty_config is"),
    (configure(init_lora_weights="pissa_niter_4"), "needs altered base weights"),
    (configure(r=513), "r is 513; it can be at most 512"),
    (configure(r=4), "has shape [8, 200]; adapter_config.json implies [4, inputs]"),
    (configure(lora_alpha="16"), 'lora_alpha is "16"'),
    (configure(lora_alpha=1e300), "scale that is not finite"),
    (configure(rank_pattern={"(": 2}), "rank_pattern.( is 2; the regular expression is malformed"),
    (configure(target_modules=["q_proj"]), "target_modules in adapter_config.json leaves out"),
    (configure(exclude_modules=".*up_proj"), "exclude_modules in adapter_config.json leaves out"),
    (edit_bytes(CONFIG, lambda text: text[:100]), CONFIG),
    (edit_bytes(WEIGHTS, lambda data: data[:-1]), "is truncated"),
    (edit_bytes(WEIGHTS, lambda data: b""), "is truncated"),
    (edit_bytes(WEIGHTS, lambda data: bytes(len(data))), "malformed safetensors header"),
    (lambda folder: (folder / WEIGHTS).rename(folder / "adapter_model.bin"), "only a pickle"),
    (lambda folder: (folder / CONFIG).unlink(), "is not a folder with an adapter_config.json"),
    (edit_tensors(lambda tensors: {}), "has no tensors"),
    (rename("q_proj.lora_B", "q_proj.lora_C"), "q_proj.lora_C.weight is not supported"),
    (put(PREFIX + "embed_tokens.lora_embedding_A", torch.ones(8, 301)), "is not supported"),
    (put(PREFIX + "layers.1.mlp.up_proj.lora_A.weight", torch.ones(8, 96)), "weight is missing"),
    (put(QUERIES + ".lora_A.weight", torch.ones(8, 96, dtype=torch.int32)), "I32"),
    (put(QUERIES + ".lora_A.weight", torch.full((8, 96), torch.nan).half()), "holds a NaN"),
    (put(QUERIES + ".lora_B.weight", torch.ones(97, 8)), "96 inputs and 97 outputs"),
    (rename("layers.0", "layers.1"), "layers.1.mlp.down_proj is not a projection"),
    (rename("model.layers.0.mlp.up_proj", "lm_head"), "lm_head is not a"),
]


@pytest.mark.parametrize(("spoil", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_refusals(base, original, tmp_path, spoil, message):
    folder = shutil.copytree(original, tmp_path / "spoilt")
    configure(target_modules="all-linear")(folder)
    spoil(folder)
    assert message in refusals.refusal(base, "--device", "cpu", *lora.flags(folder))
