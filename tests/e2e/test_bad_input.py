"""Bad requests, folders and flags get an error that names the cause."""

import json
import math
import os
import shutil

import grpc
import pytest

from harness.protos import pb
from harness.refusals import configure, failure
from harness.server import bits, ids, join, request, serve

CODES = grpc.StatusCode
INVALID = CODES.INVALID_ARGUMENT
BAD_REQUESTS = [
    (pb.GenerateRequest(), INVALID, "no prompt"),
    (request(""), INVALID, "no tokens"),
    (request("a" * 3000), INVALID, "prompt has 3000 tokens; the context is 2048"),
    (request("a" * 2048), INVALID, "no room"),
    (request([1, 301]), INVALID, "tokens.ids[1] is 301"),
    (request([2**32 - 1]), INVALID, "is 4294967295"),
    (request("a", sampling={"seed": 1}, resume_tokens=[301]), INVALID, "resume_tokens[0]"),
    (request("a", resume_tokens=[1]), INVALID, "needs the seed"),
    (request("a", 1, resume_tokens=[1, 2]), INVALID, "max_tokens is 1"),
    (request("a", stopping={"stop_tokens": [301]}), INVALID, "stop_tokens[0]"),
    (request("a", stopping={"stop_strings": [""]}), INVALID, "stop_strings"),
    (request("a", stopping={"stop_strings": ["x"] * 65}), INVALID, "stop_strings"),
    (request("a", logprobs={"top": 10**6}), INVALID, "logprobs.top"),
    (request("a", logprobs={"prompt": True, "prompt_from": 2}), INVALID, "prompt_from"),
    (request("a", sampling={"temperature": math.nan}), INVALID, "temperature"),
    (request("a", sampling={"temperature": -1}), INVALID, "temperature"),
    (request("a", sampling={"top_p": 1.5}), INVALID, "top_p"),
    (request("a", sampling={"min_p": -0.1}), INVALID, "min_p"),
    (request("a", sampling={"repeat_penalty": 0}), INVALID, "repeat_penalty"),
    (request("a", sampling={"frequency_penalty": math.inf}), INVALID, "frequency_penalty"),
    (request("a", sampling={"presence_penalty": math.nan}), INVALID, "presence_penalty"),
    (request("a", sampling={"logit_bias": {301: 1}}), INVALID, "logit_bias"),
    (request("a", sampling={"logit_bias": {1: math.inf}}), INVALID, "logit_bias"),
    (request("a", sampling={"mirostat": {"tau": 0}}), INVALID, "mirostat.tau"),
    (request("a", sampling={"mirostat": {"eta": -1}}), INVALID, "mirostat.eta"),
    (request("a", sampling={"mirostat": {}, "temperature": 0}), INVALID, "Mirostat"),
    (
        request(
            "a", sampling={"seed": 1, "mirostat": {}, "logit_bias": {7: -99}}, resume_tokens=[7]
        ),
        INVALID,
        "resume_tokens[0] cannot have been drawn",
    ),
    (
        request("a", sampling={"temperature": 0, "frequency_penalty": -3e38}),
        CODES.FAILED_PRECONDITION,
        "penalties",
    ),
    (pb.GenerateRequest(chat={}), INVALID, "messages"),
    (request([("user", "a")], chat={"template_args_json": "{"}), INVALID, "template_args_json"),
    (request("a", model="other"), CODES.NOT_FOUND, "other"),
    (request("a", fingerprint="other"), CODES.FAILED_PRECONDITION, "fingerprint"),
]


@pytest.mark.parametrize(("message", "code", "cause"), BAD_REQUESTS, ids=lambda v: repr(v)[:30])
def test_a_bad_request_is_named_and_its_neighbour_untouched(tiny_server, message, code, cause):
    neighbour = request("Hello", 300, stopping={"ignore_eos": True}, sampling={"seed": 1})
    stream = tiny_server.stream(neighbour)
    refusal = tiny_server.refusal(message)
    assert refusal[0] == code and cause in refusal[1]
    assert bits(join(stream)) == bits(tiny_server.generate(neighbour))


def test_extreme_but_valid_settings_act_as_greedy(tiny_server):
    greedy = tiny_server.generate(request("a", sampling={"temperature": 0}))
    for sampling in [{"temperature": 1e-30}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}]:
        reply = tiny_server.generate(request("a", sampling=sampling, logprobs={"top": 20}))
        assert ids(reply) == ids(greedy)
        assert all(token.sampled_logprob == 0 and token.logprob < 0 for token in reply.tokens)
        assert all(math.isfinite(one.logprob) for token in reply.tokens for one in token.top)


def test_a_request_that_fits_the_models_context_but_not_the_cache(tiny_model):
    with serve(tiny_model, "--cache-tokens", 64) as server:
        code, details = server.refusal(request("a" * 100))
        assert code == INVALID and "the context is 64" in details
        unlimited = server.generate(request("a" * 10, None, stopping={"ignore_eos": True}))
        assert (len(unlimited.tokens), unlimited.finish_reason) == (54, pb.FINISH_REASON_LENGTH)


def weights(change):
    def damage(folder):
        file = folder / "model.safetensors"
        file.write_bytes(change(file.read_bytes()))

    return damage


def index(file):
    def damage(folder):
        (folder / "model.safetensors").rename(folder / "part-1.safetensors")
        content = json.dumps({"weight_map": {"a": "part-1.safetensors", "b": file}})
        (folder / "model.safetensors.index.json").write_text(content)

    return damage


def rename_weights(name):
    return lambda folder: (folder / "model.safetensors").rename(folder / name)


def pipe_for_config(folder):
    (folder / "config.json").unlink()
    os.mkfifo(folder / "config.json")


def header(**changes):
    tensor = {"dtype": "F32", "shape": [0], "data_offsets": [0, 0], **changes}
    text = json.dumps({"tensor": tensor}).encode()
    return weights(lambda data: len(text).to_bytes(8, "little") + text)


BAD_FOLDERS = [
    (configure(architectures=["FooForCausalLM"]), "FooForCausalLM"),
    (configure(rope_parameters={"rope_type": "wobbly"}), 'rope_type is "wobbly"'),
    (configure(rope_scaling={"type": "dynamic", "factor": 2}), 'type is "dynamic"'),
    (configure(rope_parameters={"rope_type": "llama3"}), "factor is missing"),
    (configure(rope_parameters={"rope_theta": 1e-300}), "no usable frequencies"),
    (configure(hidden_act="gelu"), "hidden_act"),
    (configure(partial_rotary_factor=0.5), "partial_rotary_factor"),
    (configure(quantization_config={"quant_method": "awq"}), "quantization_config"),
    (configure(hidden_size=...), "hidden_size is missing"),
    (configure(num_attention_heads=0), "num_attention_heads is 0"),
    (configure(num_key_value_heads=3), "num_key_value_heads is 3"),
    (configure(vocab_size="many"), "vocab_size"),
    (configure(intermediate_size=201), "gate_proj.weight has shape [200, 96]"),
    (configure(num_hidden_layers=4), "model.layers.3.input_layernorm.weight is missing"),
    (lambda folder: (folder / "config.json").write_text("{"), "config.json is not valid JSON"),
    (lambda folder: (folder / "config.json").unlink(), "config.json"),
    (pipe_for_config, "regular file"),
    (weights(lambda data: data[:-1]), "model.safetensors is truncated"),
    (weights(lambda data: data[:100]), "model.safetensors is truncated"),
    (weights(lambda data: b""), "model.safetensors is truncated"),
    (weights(lambda data: b"\xff" * 100), "not a safetensors file"),
    (weights(lambda data: data.replace(b'"shape"', b'"shapo"', 1)), "malformed"),
    (header(shape=[1e308]), "whole numbers as its shape"),
    (header(data_offsets=[0, 1.5]), "whole numbers as its data_offsets"),
    (weights(lambda data: (999).to_bytes(8, "little") + b"[" * 999), "nests deeper than 128"),
    (weights(lambda data: data.replace(b'"BF16"', b' "I16"', 1)), "is I16"),
    (weights(lambda data: data.replace(b'"BF16"', b' "F32"', 1)), "its shape needs"),
    (weights(lambda data: b"version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    (rename_weights("elsewhere"), "neither model.safetensors"),
    (rename_weights("model.gguf"), "to use a GGUF file, give its own path"),
    (index("part-2.safetensors"), "part-2.safetensors"),
    (index("../part-1.safetensors"), "a file beside it"),
]


@pytest.mark.parametrize(("damage", "cause"), BAD_FOLDERS, ids=[one[1] for one in BAD_FOLDERS])
def test_a_bad_folder_stops_the_worker(tiny_model, tmp_path, damage, cause):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    damage(folder)
    assert cause in failure("tandem-worker", folder, "--port", 0)


def test_weights_that_give_nan_fail_the_request(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    weights(lambda data: data[:-2] + b"\xc0\x7f")(folder)
    with serve(folder) as server:
        assert "NaN" in server.refusal(request("a"))[1]


def test_bad_flags(tiny_model):
    assert "at most 2048" in failure("tandem-worker", tiny_model, "--port", 0, "--context", 4096)


def test_a_port_in_use(tiny_model, tiny_server):
    port = tiny_server.address.split(":")[1]
    assert f"{port}: the port is in use" in failure("tandem-worker", tiny_model, "--port", port)
    flags = ["--workers", tiny_server.worker.address, "--port", port, "--http-port", 0]
    assert f"{port}: the port is in use" in failure("tandem-router", tiny_model, *flags)
