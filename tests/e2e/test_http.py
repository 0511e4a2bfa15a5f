"""HTTP beside gRPC: the same answers, errors and clean-up."""

import pytest

from harness import tiny
from harness.server import eventually, ids, request, serve
from harness.web import CHAT, COMPLETIONS, call, send, stream

PROMPT = "Once upon a time"
MESSAGES = [{"role": "user", "content": PROMPT}]


FILTERS = {"temperature": 1.5, "top_k": 50, "top_p": 0.9, "min_p": 0.02}
PENALTIES = {"repeat_penalty": 3, "repeat_last_n": 8, "frequency_penalty": 1, "presence_penalty": 2}
GRAMMAR = 'root ::= (" " [a-m]+)+ "."'
# Each policy as HTTP spells it, then as gRPC's sampling and constraint do.
POLICIES = {
    "default": ({}, {}, None),
    "greedy": ({"temperature": 0}, {"temperature": 0}, None),
    "filters": (FILTERS, FILTERS, None),
    "penalties": (PENALTIES, PENALTIES, None),
    "repetition": ({"repetition_penalty": 3}, {"repeat_penalty": 3, "penalize_prompt": True}, None),
    "bias": ({"logit_bias": {"28": -100, "100": 9}}, {"logit_bias": {28: -100, 100: 9}}, None),
    "mirostat": (
        {"mirostat": 2, "mirostat_tau": 2, "mirostat_eta": 0.5},
        {"mirostat": {"tau": 2, "eta": 0.5}},
        None,
    ),
    "grammar": ({"grammar": GRAMMAR}, {}, {"grammar": GRAMMAR}),
    "regex": ({"regex": "[0-9]{40}", "mirostat": 2}, {"mirostat": {}}, {"regex": "[0-9]{40}"}),
}


@pytest.mark.parametrize("policy", POLICIES)
def test_grpc_and_http_give_one_answer(server, policy):
    fields, sampling, constraint = POLICIES[policy]
    fields = {**fields, "seed": 0, "max_tokens": 12, "return_token_ids": True}
    same = {"sampling": {**sampling, "seed": 0}, "constraint": constraint, "logprobs": {"top": 2}}
    text, chat = server.generate_all([request(p, 12, **same) for p in (PROMPT, [("user", PROMPT)])])

    reply = call(server, COMPLETIONS, {"prompt": PROMPT, "logprobs": 2, **fields})
    (choice,) = reply["choices"]
    assert (reply["seed"], reply["system_fingerprint"]) == (0, text.fingerprint)
    assert (choice["token_ids"], choice["text"]) == (ids(text), text.text)
    assert choice["logprobs"]["token_logprobs"] == [token.logprob for token in text.tokens]

    pieces = stream(
        server, CHAT, {"messages": MESSAGES, "logprobs": True, "top_logprobs": 2, **fields}
    )
    assert [token for piece in pieces for token in piece["token_ids"]] == ids(chat)
    assert "".join(piece["delta"].get("content", "") for piece in pieces) == chat.text
    entries = [entry for piece in pieces for entry in piece["logprobs"]["content"]]
    assert [
        (bytes(e["bytes"]), e["logprob"]) for t in entries for e in [t, *t["top_logprobs"]]
    ] == [(e.piece, e.logprob) for t in chat.tokens for e in [t, *t.top]]

    resumed = {"prompt": PROMPT, "resume_tokens": ids(text)[:5], **fields}
    assert call(server, COMPLETIONS, resumed)["choices"][0]["token_ids"] == ids(text)[5:]


def test_choices_are_those_of_the_reported_seed(tiny_server):
    prompts = ["one", [5, 6, 7]]
    body = {"prompt": prompts, "n": 3, "ignore_eos": True, "return_token_ids": True}
    reply = call(tiny_server, COMPLETIONS, body)
    same = {"sampling": {"seed": reply["seed"]}, "stopping": {"ignore_eos": True}}
    expected = tiny_server.generate_all(
        [request(prompt, choice=choice, **same) for prompt in prompts for choice in range(3)]
    )
    assert [choice["token_ids"] for choice in reply["choices"]] == list(map(ids, expected))
    assert len({tuple(ids(response)) for response in expected}) == 6
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (6, 96)


def test_scoring_a_prompt(server):
    prompt = "Le café est 🙂 très bon. " * 4
    tokens = server.tokenize(prompt)
    expected = server.generate(request(prompt, 0, logprobs={"top": 1, "prompt": True}))
    body = {"prompt": [prompt, tokens], "echo": True, "logprobs": 1, "max_tokens": 0}
    as_text, as_tokens = call(server, COMPLETIONS, body)["choices"]
    assert as_text == {**as_tokens, "index": 0}
    assert as_text["text"] == prompt
    logprobs = as_text["logprobs"]
    assert logprobs["token_logprobs"] == [None] + [t.logprob for t in expected.prompt_logprobs]
    for token, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
        assert token.startswith("bytes:") or prompt.startswith(token, offset)


def test_single_bytes_make_valid_chunks(scripted):
    scripted.worker.script = [*"한글🙂".encode(), tiny.END]
    body = {"messages": MESSAGES, "max_tokens": 7, "logprobs": True, "top_logprobs": 1, "top_k": 1}
    (whole,) = call(scripted, CHAT, body)["choices"]
    assert (whole["message"]["content"], whole["finish_reason"]) == ("한글\ufffd", "length")
    assert whole["logprobs"]["content"][-1]["bytes"] == [0xF0]
    pieces = stream(scripted, CHAT, body)
    assert "".join(piece["delta"].get("content", "") for piece in pieces) == "한글\ufffd"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": -1}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"min_p": -0.1}, "min_p"),
        ({"top_k": -2}, "top_k"),
        ({"repeat_penalty": 0}, "repeat_penalty"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"presence_penalty": 1e39}, "presence_penalty"),
        ({"mirostat": 2, "mirostat_tau": 0}, "mirostat_tau"),
        ({"mirostat": 2, "mirostat_eta": -1}, "mirostat_eta"),
        ({"mirostat": 2, "temperature": 0}, "temperature"),
        ({"logit_bias": {"301": 1}}, "logit_bias"),
        ({"logprobs": True, "top_logprobs": 1_000_000}, "top_logprobs"),
        ({"stop": ["a" * 4097]}, "stop"),
        ({"stop_token_ids": [301]}, "stop_token_ids"),
        ({"resume_tokens": [301]}, "resume_tokens"),
        ({"max_completion_tokens": -2}, "max_completion_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": "a" * 3000}]}, "messages"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"regex": "("}, "regex"),
        ({"grammar": "root ::= missing"}, "grammar"),
        ({"json_schema": {"type": "colour"}}, "json_schema"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}},
            "response_format",
        ),
        ({"prompt": [1, 301]}, "prompt"),
        ({"prompt": ["fine", ""]}, "prompt"),
        ({"prompt": "a", "logprobs": 21}, "logprobs"),
    ],
)
def test_a_bad_value_gets_400_naming_the_field(tiny_server, fields, param):
    path = COMPLETIONS if "prompt" in fields else CHAT
    body = {"messages": MESSAGES, "max_tokens": 4, "stream": True, **fields}
    error = call(tiny_server, path, body, status=400)["error"]
    assert error["param"] == param, error
    assert error["message"].removeprefix("prompt is too long: ").startswith(param)


def test_what_cannot_fit_has_openais_code(tiny_model):
    with serve(tiny_model, "--cache-tokens", 256) as router:
        for prompt, max_tokens in [("a" * 3000, 1), ("a" * 256, 1000)]:
            body = {"prompt": prompt, "max_tokens": max_tokens}
            error = call(router, COMPLETIONS, body, status=400)["error"]
            assert error["code"] == "context_length_exceeded"


@pytest.mark.parametrize("streamed", [False, True])
def test_a_hang_up_closes_every_choice(scripted, streamed):
    # The script runs out first, so only the hang-up can end these.
    scripted.worker.script = [97] * 3
    with send(scripted, COMPLETIONS, {"prompt": "a", "n": 3, "stream": streamed}):
        eventually(lambda: scripted.worker.emitted == 9)
        assert not scripted.worker.closed
    eventually(lambda: len(set(scripted.worker.closed)) == 3)


def test_a_hang_up_frees_the_workers_pages(server):
    body = {"prompt": PROMPT, "n": 3, "max_tokens": 8000, "ignore_eos": True}
    with send(server, COMPLETIONS, body):
        eventually(lambda: server.worker.load().running_sequences == 3)
    eventually(server.worker.idle)


def test_health_follows_the_replicas(scripted):
    assert call(scripted, "/health")["ready_replicas"] == 1
    scripted.worker.server.stop(0).wait()
    eventually(lambda: scripted.model().ready_replicas == 0)
    assert call(scripted, "/health", status=503)["error"]["type"] == "server_error"
