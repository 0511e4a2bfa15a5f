"""A field that would change the answer is obeyed, or refused by name."""

import json
import re
import shutil

import pytest

from e2e.scripted_worker import ScriptedWorker
from harness import tiny
from harness.server import Worker, ids, request, route
from harness.web import CHAT, COMPLETIONS, call

MESSAGES = [{"role": "user", "content": "hi"}]
PLAIN = {"prompt": "Once", "seed": 1, "max_tokens": 24, "return_token_ids": True}


def choice(router, path=COMPLETIONS, **fields):
    body = PLAIN if path == COMPLETIONS else {"messages": MESSAGES, "seed": 1, "max_tokens": 24}
    return call(router, path, {**body, **fields})["choices"][0]


def prompt_of(scripted, path, **fields):
    """The prompt that reaches the worker, with special tokens as < and >."""
    scripted.worker.script = [tiny.END]
    choice(scripted, path, **fields)
    tokens = scripted.worker.opens[-1].prompt
    return "".join({256: "<", tiny.END: ">"}.get(token, chr(token)) for token in tokens)


SCHEMA = {"enum": [[1], {"a": None}]}
WORDS = ["a.c", "(é|", "x+\n\\"]
CONSTRAINTS = {
    "json": (SCHEMA, lambda text: json.loads(text) in SCHEMA["enum"]),
    "choice": (WORDS, lambda text: text in WORDS),
    "regex": ("[0-9]{7}", lambda text: re.fullmatch("[0-9]{7}", text)),
    "grammar": ('root ::= "yes" | "no"', lambda text: text in ("yes", "no")),
}


@pytest.mark.parametrize("kind", CONSTRAINTS)
def test_vllms_constraints(tiny_server, kind):
    value, holds = CONSTRAINTS[kind]
    body = {**PLAIN, "n": 12, "max_tokens": 200, "temperature": 5}
    old, new = (
        call(tiny_server, COMPLETIONS, body | fields)["choices"]
        for fields in ({f"guided_{kind}": value}, {"structured_outputs": {kind: value}})
    )
    assert old == new and all(holds(one["text"]) for one in old)
    assert len({one["text"] for one in old}) > 1


def test_settings_that_ban_tokens_give_grpcs_answer(tiny_server):
    eager = {"logit_bias": {str(tiny.END): 100}}
    assert len(choice(tiny_server, **eager)["token_ids"]) == 1
    fields = {"allowed_token_ids": [97, 98, tiny.END], "bad_words": ["ab"]}
    tokens = choice(tiny_server, min_tokens=9, **eager, **fields)["token_ids"]
    assert re.fullmatch(b"b*a*", bytes(tokens[:9])) and tokens[9:] == [tiny.END]
    sampling = {"seed": 1, "logit_bias": {tiny.END: 100}, **fields}
    same = request("Once", 24, stopping={"min_tokens": 9}, sampling=sampling)
    assert tokens == ids(tiny_server.generate(same))


def test_settings_that_shape_the_prompt(scripted):
    assert prompt_of(scripted, CHAT) == "<user\nhi><assistant\n"
    assert prompt_of(scripted, CHAT, add_generation_prompt=False) == "<user\nhi>"
    assert prompt_of(scripted, CHAT, truncate_prompt_tokens=4) == "ant\n"
    assert prompt_of(scripted, COMPLETIONS, truncate_prompt_tokens=2) == "ce"
    fitted = prompt_of(scripted, COMPLETIONS, prompt="a" * 9000 + "z", truncate_prompt_tokens=-1)
    assert fitted == "a" * (8192 - 24 - 1) + "z"


def test_settings_that_shape_the_text(scripted):
    scripted.worker.script = [*b"a", 256, *b"b.c", tiny.END]
    assert choice(scripted)["text"] == "ab.c"
    assert choice(scripted, skip_special_tokens=False)["text"] == "a<|start|>b.c"
    assert choice(scripted, stop=".")["text"] == "ab"
    assert choice(scripted, stop=".", include_stop_str_in_output=True)["text"] == "ab."
    assert choice(scripted, stop=".", no_stop_trim=True)["text"] == "ab."
    assert choice(scripted, n_predict=3)["text"] == "ab"


@pytest.fixture(scope="module")
def dated(tiny_model, tmp_path_factory):
    """A scripted router whose template shows the year and reasoning, and which adds a BOS."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("dated") / "model")
    (folder / "chat_template.jinja").write_text(
        "{{ strftime_now('%Y') }}{{ enable_thinking }}"
        "{% for m in messages %}|{{ m.reasoning_content }}:{{ m.content }}{% endfor %}"
    )
    bos = {"SpecialToken": {"id": "<|start|>", "type_id": 0}}
    single = [bos, {"Sequence": {"id": "A", "type_id": 0}}]
    special = {"<|start|>": {"id": "<|start|>", "ids": [256], "tokens": ["<|start|>"]}}
    processor = {"type": "TemplateProcessing", "single": single, "special_tokens": special}
    tiny.edit_json(folder / "tokenizer.json", post_processor=processor)
    with ScriptedWorker(tiny.VOCAB_SIZE) as worker, route(folder, [worker]) as router:
        yield router


def test_add_special_tokens(dated):
    assert prompt_of(dated, COMPLETIONS) == "<Once"
    assert prompt_of(dated, COMPLETIONS, add_special_tokens=False) == "Once"
    assert prompt_of(dated, CHAT, unix_time=0, add_special_tokens=True) == "<1970|:hi"
    for body, has_bos in [
        ({"prompt": "a"}, True),
        ({"prompt": "a", "add_special_tokens": False}, False),
        ({"messages": MESSAGES}, False),
        ({"messages": MESSAGES, "add_special_tokens": True}, True),
    ]:
        assert (call(dated, "/tokenize", body)["tokens"][0] == 256) == has_bos


@pytest.mark.parametrize("names", ["reasoning", "reasoning_content", "reasoning reasoning_content"])
def test_an_earlier_turns_reasoning_has_two_names(dated, names):
    turn = {"role": "assistant", "content": "4", **dict.fromkeys(names.split(), "hm")}
    fields = {"messages": [turn, *MESSAGES], "unix_time": 0, "enable_thinking": False}
    assert prompt_of(dated, CHAT, **fields) == "1970False|hm:4|:hi"


def test_resuming_needs_the_time_and_the_seed_of_the_first_attempt(dated):
    dated.worker.script = [*b"abc", tiny.END]
    body = {"messages": MESSAGES, "resume_tokens": [97], "seed": 1, "unix_time": 0}
    assert call(dated, CHAT, body)["choices"][0]["message"]["content"] == "bc"
    for missing, cause in [({"unix_time": None}, "unix_time"), ({"seed": None}, "seed")]:
        assert cause in call(dated, CHAT, {**body, **missing}, 400)["error"]["message"]
    assert "seed" in call(dated, CHAT, {**body, "seed": -1}, 400)["error"]["message"]


def test_resuming_among_several_classes_needs_the_fingerprint(tiny_model, tiny_server):
    body = {**PLAIN, "ignore_eos": True}
    whole = call(tiny_server, COMPLETIONS, body)
    tokens = whole["choices"][0]["token_ids"]
    body["resume_tokens"] = tokens[:5]
    with (
        Worker(tiny_model, "--quantize", "int8") as other,
        route(tiny_model, [other, tiny_server.worker]) as router,
    ):
        assert "needs the fingerprint" in call(router, COMPLETIONS, body, 400)["error"]["message"]
        rest = choice(router, **body, fingerprint=whole["system_fingerprint"])
        assert rest["token_ids"] == tokens[5:]
        assert len(choice(router, **body, allow_other_class=True)["token_ids"]) == len(tokens) - 5


def test_a_seed_of_minus_one_is_no_seed(tiny_server):
    first, second = (call(tiny_server, COMPLETIONS, {**PLAIN, "seed": -1}) for _ in range(2))
    assert first["seed"] != second["seed"] and first["choices"] != second["choices"]
    assert choice(tiny_server, seed=first["seed"]) == first["choices"][0]


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("prompt_logprobs", 21, "0 to 20"),
        ("thinking", {"type": "enabled"}, "chat_template_kwargs"),
        ("lora", [{"id": 0, "scale": 1}], "as model"),
        ("lora_path", "adapter", "as model"),
        ("use_beam_search", True, "n choices"),
        ("chat_template", "{{ messages }}", "--chat-template"),
        ("stop_regex", "a+", "use stop"),
        ("typical_p", 0.9, "top_p"),
        ("dry_multiplier", 0.8, "repeat_penalty"),
        ("max_new_tokens", 5, "use max_tokens"),
        ("do_sample", False, "temperature"),
        ("temprature", 0, "did you mean temperature?"),
        ("maxTokens", 5, "did you mean max_tokens?"),
        ("topP", 0.5, "did you mean top_p?"),
        ("stops", ["a"], "did you mean stop?"),
        ("frequnecy_penalti", 1, "did you mean frequency_penalty?"),
        ("min_token", 5, "did you mean min_tokens?"),
        ("min_tokens", 25, "at most max_tokens"),
        ("bad_words", [""], "1 to"),
        ("allowed_token_ids", [301], "301"),
        ("truncate_prompt_tokens", 0, "-1"),
        ("guided_regex", "(", ""),
        ("guided_json", "{", "JSON"),
    ],
)
def test_a_field_that_cannot_be_obeyed_is_refused_by_name(tiny_server, name, value, advice):
    error = call(tiny_server, COMPLETIONS, {**PLAIN, name: value}, 400)["error"]
    assert error["param"] == name and error["message"].startswith(name)
    assert advice in error["message"]


def test_neutral_values_and_harmless_fields_pass(tiny_server):
    neutral = {
        **{"prompt_logprobs": None, "lora": [], "use_beam_search": False, "length_penalty": 1.0},
        **{"typical_p": 1, "dry_multiplier": 0.0, "dry_base": 1.75, "xtc_probability": 0},
        **{"top_n_sigma": -1, "n_probs": 0, "min_keep": 0, "reasoning_format": "auto"},
        **{"min_tokens": 0, "bad_words": [], "skip_special_tokens": True, "structured_outputs": {}},
        **{"separate_reasoning": True, "include_reasoning": True, "temprature": None},
    }
    harmless = """user metadata store service_tier safety_identifier prompt_cache_key prediction
        prompt_cache_retention priority request_id session_id rid cache_prompt id_slot n_keep
        timings_per_token return_progress spaces_between_special_tokens stream_reasoning
        stream_interval guided_decoding_backend kv_transfer_params mm_processor_kwargs
        speculative keep_alive models provider tool_ids chat_id trace_id"""
    fields = neutral | dict.fromkeys(harmless.split(), "x")
    assert choice(tiny_server, **fields) == choice(tiny_server)
