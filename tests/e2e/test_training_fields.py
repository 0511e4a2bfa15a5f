"""Token ids, prompt_logprobs, sampled log probabilities and sampling masks over HTTP."""

import pytest

from harness import tiny
from harness.server import ids, request, serve
from harness.web import CHAT, COMPLETIONS, MESSAGES, call, stream

GENERATE = "/inference/v1/generate"
PROMPT = [10, 20, 30, 40, 50]
SAMPLING = {"temperature": 0.7, "top_k": 12, "seed": 3}
SETTINGS = {**SAMPLING, "max_tokens": 6, "ignore_eos": True}
SAMPLED = {"logprobs_mode": "processed_logprobs"}
HELLO = {"messages": [{"role": "user", "content": "Hi"}]}


def over_grpc(router, tokens=PROMPT, choice=0, **logprobs):
    options = {"sampling": SAMPLING, "stopping": {"ignore_eos": True}, "choice": choice}
    return router.generate(request(tokens, 6, logprobs={"ranks": True, **logprobs}, **options))


def generate(router, **settings):
    body = {"token_ids": PROMPT, "sampling_params": {**SETTINGS, **settings}}
    return call(router, GENERATE, body)


def scores(token, logprob):
    """The ids, log probabilities and ranks of a token, and then of its other alternatives."""
    others = [(one.id, one.logprob, rank) for rank, one in enumerate(token.top, 1)]
    return [(token.id, logprob, token.rank), *(one for one in others if one[0] != token.id)]


def check_prompt_logprobs(given, expected):
    first, *rest = given
    assert first is None
    assert [
        [(int(id), one["logprob"], one["rank"]) for id, one in position.items()]
        for position in rest
    ] == [scores(token, token.logprob) for token in expected.prompt_logprobs]


def test_tokens_in_and_out(tiny_server):
    reply = generate(tiny_server, n=2, logprobs=2, return_sampling_mask=True, **SAMPLED)
    assert reply["usage"]["total_tokens"] == 5 + 2 * 6 and reply["request_id"]
    assert [choice["index"] for choice in reply["choices"]] == [0, 1]
    for index, choice in enumerate(reply["choices"]):
        expected = over_grpc(tiny_server, choice=index, top=2, sampled=True, sampling_masks=True)
        assert choice["token_ids"] == ids(expected) and choice["finish_reason"] == "length"
        assert choice["sampling_mask"] == [token.sampling_mask for token in expected.tokens]
        assert choice["weight_versions"] == [{"version": "default", "start": 0, "end": 6}]
        for entry, token in zip(choice["logprobs"]["content"], expected.tokens, strict=True):
            listed = [entry, *entry["top_logprobs"]]
            own, *others = scores(token, token.sampled_logprob)
            got = [(one["token_id"], one["logprob"], one["rank"]) for one in listed]
            assert got == [own, own, *others]


def test_a_stream_of_tokens_joins_to_the_whole(tiny_server):
    settings = {**SETTINGS, "logprobs": 1, "return_sampling_mask": True}
    whole = generate(tiny_server, **settings)["choices"][0]
    chunks = stream(tiny_server, GENERATE, {"token_ids": PROMPT, "sampling_params": settings})
    for name in ("token_ids", "sampling_mask"):
        assert [item for chunk in chunks for item in chunk[name]] == whole[name]
    content = [entry for chunk in chunks for entry in chunk["logprobs"]["content"]]
    assert content == whole["logprobs"]["content"]


def test_prompt_logprobs_have_their_own_number_and_stay_raw(tiny_server):
    body = {**SETTINGS, **SAMPLED, "n": 2, "logprobs": 1, "prompt_logprobs": 3}
    body |= {"prompt": [PROMPT, [7]], "return_tokens_as_token_ids": True}
    choices = call(tiny_server, COMPLETIONS, body)["choices"]
    for choice in choices[:2]:
        check_prompt_logprobs(choice["prompt_logprobs"], over_grpc(tiny_server, top=3, prompt=True))
    assert choices[3]["prompt_logprobs"] == [None]

    tokens = over_grpc(tiny_server, top=1, sampled=True).tokens
    logprobs = choices[0]["logprobs"]
    assert logprobs["tokens"] == [f"token_id:{token.id}" for token in tokens]
    assert logprobs["token_logprobs"] == [token.sampled_logprob for token in tokens]
    assert logprobs["top_logprobs"] == [
        {f"token_id:{id}": logprob for id, logprob, _ in scores(token, token.sampled_logprob)}
        for token in tokens
    ]


def test_a_chat_and_tokens_have_prompt_logprobs_once(tiny_server):
    fields = {"n": 2, "prompt_logprobs": 0}
    body = {**HELLO, **SETTINGS, **fields, "logprobs": True, "top_logprobs": 2}
    body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
    chat = call(tiny_server, CHAT, body)
    prompt = chat["prompt_token_ids"]
    check_prompt_logprobs(chat["prompt_logprobs"], over_grpc(tiny_server, prompt, prompt=True))
    first = over_grpc(tiny_server, prompt, top=2).tokens[0]
    entry = chat["choices"][0]["logprobs"]["content"][0]
    assert (entry["token"], entry["logprob"]) == (f"token_id:{first.id}", first.logprob)
    assert [one["token"] for one in entry["top_logprobs"]] == [
        f"token_id:{one.id}" for one in first.top
    ]

    tokens = generate(tiny_server, **fields)
    check_prompt_logprobs(tokens["prompt_logprobs"], over_grpc(tiny_server, prompt=True))
    assert not any("prompt_logprobs" in one for one in chat["choices"] + tokens["choices"])


def test_rescoring_a_rollout_gives_its_bits(tiny_server):
    rollout = generate(tiny_server, logprobs=0)["choices"][0]
    body = {"prompt": PROMPT + rollout["token_ids"], "max_tokens": 0, "prompt_logprobs": 0}
    scored = call(tiny_server, COMPLETIONS, body)["choices"][0]["prompt_logprobs"][len(PROMPT) :]
    for entry, position in zip(rollout["logprobs"]["content"], scored, strict=True):
        again = position[str(entry["token_id"])]
        assert (again["logprob"], again["rank"]) == (entry["logprob"], entry["rank"])


def test_a_salt_has_a_cache_of_its_own_on_every_route(tiny_server):
    def cached_tokens(path, salt):
        body = {"token_ids" if path == GENERATE else "prompt": [9] * 40, "cache_salt": salt}
        body |= {"sampling_params": SETTINGS} if path == GENERATE else SETTINGS
        return call(tiny_server, path, body)["usage"]["prompt_tokens_details"]["cached_tokens"]

    calls = [(GENERATE, "v1"), (COMPLETIONS, "v1"), (COMPLETIONS, "v2"), (GENERATE, "v2")]
    assert [cached_tokens(*one) for one in calls] == [0, 32, 0, 32]


def test_the_servers_flags_are_defaults(tiny_model, tiny_server):
    flags = ["--logprobs-mode", "processed_logprobs", "--return-sampling-mask"]
    asked = generate(tiny_server, logprobs=2, return_sampling_mask=True, **SAMPLED)
    plain = generate(tiny_server, logprobs=2)
    assert asked["choices"][0]["logprobs"] != plain["choices"][0]["logprobs"]
    with serve(tiny_model, router_flags=flags) as server:
        by_default = generate(server, logprobs=2)
        assert by_default["choices"] == asked["choices"]
        assert by_default["system_fingerprint"] != asked["system_fingerprint"]
        off = {"logprobs_mode": "raw_logprobs", "return_sampling_mask": False}
        assert generate(server, logprobs=2, **off)["choices"] == plain["choices"]
        assert generate(server, top_k=0)["choices"][0]["sampling_mask"] is None
        text = call(server, COMPLETIONS, {"prompt": PROMPT, **SETTINGS})
        assert "sampling_mask" not in text["choices"][0]
        own = call(tiny_server, "/version")["version"]
        assert call(server, "/version")["version"] == f"0.32.0+tandem.{own}"


def test_a_sampling_mask_has_a_limit(tmp_path):
    with serve(tiny.save_model(tmp_path, vocab_size=5000, num_hidden_layers=1)) as server:
        mask = generate(server, top_k=4096, return_sampling_mask=True)["choices"][0]
        assert [len(kept) for kept in mask["sampling_mask"]] == [4096] * 6
        body = {"prompt": PROMPT, "top_k": 4097, "return_sampling_mask": True}
        error = call(server, COMPLETIONS, body, 400)["error"]
    assert error["param"] == "return_sampling_mask" and "top_k" in error["message"]


@pytest.mark.parametrize(
    ("path", "body", "param", "words"),
    [
        (GENERATE, {"token_ids": None}, "token_ids", "is required"),
        (GENERATE, {"token_ids": [301]}, "token_ids", "301"),
        (GENERATE, {"prompt": "a"}, "prompt", "send token_ids"),
        (GENERATE, {"temperature": 0}, "temperature", "belongs in sampling_params"),
        (GENERATE, {"features": {"mm_hashes": {}}}, "features", "text"),
        (GENERATE, {"cache_salt": "s" * 1025}, "cache_salt", "1024"),
        (GENERATE, {"sampling_params": 3}, "sampling_params", "an object"),
        (GENERATE, {"sampling_params": {"top_p": 2}}, "sampling_params.top_p", "2"),
        (GENERATE, {"sampling_params": {"logprobs": 21}}, "sampling_params.logprobs", "20"),
        (GENERATE, {"sampling_params": {"temprature": 0}}, "sampling_params.temprature", "mean"),
        (COMPLETIONS, {"logprobs_mode": "raw_logits"}, "logprobs_mode", "processed_logprobs"),
        (COMPLETIONS, {"prompt_logprobs": 1, "stream": True}, "prompt_logprobs", "stream"),
        (COMPLETIONS, {"prompt_logprobs": 1, "resume_tokens": [1]}, "prompt_logprobs", "resume"),
    ],
)
def test_bad_fields_are_refused_by_name(tiny_server, path, body, param, words):
    prompt = {"token_ids" if path == GENERATE else "prompt": PROMPT}
    error = call(tiny_server, path, {**prompt, **body}, 400)["error"]
    assert error["param"] == param and words in error["message"]


def test_a_dialect_without_choices_refuses_them(tiny_server):
    error = call(tiny_server, MESSAGES, {**HELLO, "max_tokens": 1, "prompt_logprobs": 0}, 400)
    assert error["error"]["message"].startswith("prompt_logprobs is not supported")
