"""A checkpoint's setting that would change the answer is obeyed, or refused by name."""

import json
import math
import shutil
from contextlib import contextmanager

import pytest
import torch

from e2e.scripted_worker import ScriptedWorker
from harness import oracle, quantize, tiny
from harness.refusals import failure, refusal
from harness.server import bits, ids, request, route, serve

GENERATION = "generation_config.json"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@contextmanager
def scripted_router(folder):
    with ScriptedWorker(tiny.VOCAB_SIZE) as worker, route(folder, [worker]) as router:
        worker.script = list(b"abcdefghijklmnopqrstuvwxyz")
        yield router


def fingerprint(folder):
    with scripted_router(folder) as router:
        return router.generate(request("a", 1)).fingerprint


def test_whatever_can_change_an_answer_changes_the_fingerprint(folder):
    (folder / GENERATION).write_text("{}")
    (folder / "additional_chat_templates").mkdir()
    changes = [
        ("config.json", {"eos_token_id": 9}),
        (GENERATION, {"eos_token_id": [10]}),
        (GENERATION, {"suppress_tokens": [11]}),
        (GENERATION, {"temperature": 0.5}),
        ("special_tokens_map.json", '{"bos_token": "<|end|>"}'),
        ("additional_chat_templates/tool_use.jinja", "{{ tools }}"),
    ]
    seen = [fingerprint(folder)]
    for name, change in changes:
        if isinstance(change, str):
            (folder / name).write_text(change)
        else:
            tiny.edit_json(folder / name, **change)
        seen.append(fingerprint(folder))
    assert len(set(seen)) == len(seen)
    tiny.edit_json(folder / GENERATION, transformers_version="9", eos_token_id=[10, 9])
    assert fingerprint(folder) == seen[-1]


def test_tokens_that_a_checkpoint_forbids(folder, tiny_server):
    a, b, c, d = b"abcd"
    rules = {"suppress_tokens": [d, 9999], "begin_suppress_tokens": [a], "min_new_tokens": 99}
    tiny.edit_json(folder / GENERATION, bad_words_ids=[[b, c], [tiny.END]], **rules)
    bias = {a: 20, b: 20, c: 20, d: 20}

    def generate(router, bias, **sampling):
        sampling |= {"seed": 1, "logit_bias": bias}
        return router.generate(request("a", 120, sampling=sampling))

    with route(folder, [tiny_server.worker]) as router:
        text = generate(router, bias).text
        assert set(text) == set("abc") and "bc" not in text
        assert generate(router, bias | {a: 60}).text[:3] in ("baa", "caa")
        assert ids(generate(router, bias | {tiny.END: 60})).index(tiny.END) == 99
        free = generate(router, bias, checkpoint_defaults=False)
        assert "d" in free.text and "bc" in free.text
        assert bits(free) == bits(generate(tiny_server, bias))


@pytest.mark.parametrize(
    ("name", "settings", "text"),
    [
        (GENERATION, {"max_new_tokens": 4, "max_length": 9}, "abcd"),
        (GENERATION, {"max_length": 9}, "abcdefg"),
        (GENERATION, {"max_length": 20, "stop_strings": "xy"}, "abcdefghijklmnopqrstuvw"),
        ("config.json", {"stop_strings": ["q", "c"], "num_beams": 1, "typical_p": 1.0}, "ab"),
    ],
)
def test_where_a_checkpoint_ends_an_output(folder, name, settings, text):
    tiny.edit_json(folder / name, **settings)
    if name != GENERATION:
        (folder / GENERATION).unlink()
    with scripted_router(folder) as router:
        assert router.generate(request("hi", None)).text == text
        own = request("hi", 25, stopping={"stop_strings": ["!"]})
        assert len(router.generate(own).text) == 25


def test_a_checkpoints_penalties_are_defaults(folder):
    tiny.edit_json(folder / GENERATION, presence_penalty=1.5, frequency_penalty=0.5)
    with scripted_router(folder) as router:
        router.generate(request("a", 1, sampling={"frequency_penalty": 0, "repeat_penalty": 2}))
        policy = router.worker.opens[-1].policy
    assert (policy.presence_penalty, policy.frequency_penalty) == (1.5, 0)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("num_beams", 4),
        ("no_repeat_ngram_size", 3),
        ("forced_eos_token_id", 0),
        ("sequence_bias", [[[1], 2.0]]),
        ("suppress_tokens", "all"),
        ("temperature", math.nan),
    ],
)
def test_a_generation_setting_that_is_not_obeyed_is_refused(folder, key, value):
    tiny.edit_json(folder / GENERATION, **{key: value})
    flags = ["--workers", "127.0.0.1:1", "--port", 0, "--http-port", 0]
    assert f"{GENERATION}: {key} " in failure("tandem-router", folder, *flags)


SMOOTHED = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "W4A8_AWQ"}}
ROTATED = {
    "quant_method": "compressed-tensors",
    "format": "mxfp4-pack-quantized",
    "transform_config": {"config_groups": {"u": {"type": "hadamard"}}},
}


@pytest.mark.parametrize(
    ("name", "settings", "error"),
    [
        ("hf_quant_config.json", SMOOTHED, 'quantization.quant_algo is "W4A8_AWQ"'),
        ("config.json", {"quantization": {"bits": 4}}, "quantization is"),
        ("config.json", {"quantization_config": ROTATED}, "quantization_config.transform_config"),
        ("config.json", {"is_causal": False}, "is_causal is false"),
        ("config.json", {"rms_norm_eps": math.inf}, "rms_norm_eps is Infinity; it must be"),
    ],
)
def test_a_model_setting_that_is_not_obeyed_is_refused(folder, name, settings, error):
    if not (folder / name).exists():
        (folder / name).write_text("{}")
    tiny.edit_json(folder / name, **settings)
    for flags in ([], ["--plan"]):
        assert f"{name}: {error}" in refusal(folder, "--device", "cpu", *flags)


SCORED = request("Hello", 8, sampling={"seed": 1}, logprobs={"top": 3, "prompt": True})


def test_numbers_that_only_python_writes(folder, tiny_server):
    odd = {"limit": [0.0, math.inf], "low": -math.inf, "loss": math.nan, "NaN": 'a "NaN\\'}
    (folder / "tokenizer_config.json").write_text(json.dumps({"model_max_length": math.inf}))
    tiny.edit_json(folder / "config.json", **odd, swiglu_limit={"__float__": "Infinity"})
    tiny.edit_json(folder / GENERATION, **odd, max_length=math.inf)
    assert "-Infinity" in (folder / "config.json").read_text()
    with serve(folder) as router:
        assert bits(router.generate(SCORED)) == bits(tiny_server.generate(SCORED))


@pytest.mark.parametrize("where", ["cpu", "two-ranks"])
def test_a_stored_head_that_differs_beats_tie_word_embeddings(folder, where):
    tiny.edit_json(folder / "config.json", tie_word_embeddings=True)
    model = oracle.load_model(folder)
    assert not torch.equal(model.lm_head.weight, model.model.embed_tokens.weight)
    oracle.check(folder, where, oracle.as_reference(model))


def test_a_tied_matrix_may_be_stored_twice_or_as_the_head(folder):
    embedding, head = "model.embed_tokens.weight", "lm_head.weight"

    def copy(tensors):
        tensors[head] = tensors[embedding].clone()

    def change_the_last_value(tensors):
        tensors[embedding] = tensors[head].clone()
        tensors[head] = tensors[head].clone()
        tensors[head][-1, -1] += 1

    def answer(edit):
        quantize.edit_tensors(folder, edit)
        with serve(folder, "--threads", 1) as router:
            return bits(router.generate(SCORED))

    untied = answer(copy)
    tiny.edit_json(folder / "config.json", tie_word_embeddings=True)
    assert answer(copy) == untied
    assert answer(lambda tensors: tensors.pop(embedding)) == untied
    assert answer(change_the_last_value) != untied
