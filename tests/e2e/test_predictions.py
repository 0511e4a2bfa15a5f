"""A prediction changes the speed of an answer, and never a bit of it."""

import json

import grpc
import pytest

from harness import cuda, tiny
from harness.probes import ENDLESS, OUTPUT_TOKENS, POLICIES, probes
from harness.protos import pb
from harness.server import TIMEOUT, bits, eventually, ids, request, serve


def predicting(message, tokens):
    copy = pb.GenerateRequest()
    copy.CopyFrom(message)
    copy.predictions[message.choice].ids.extend(tokens)
    return copy


def wrong_at(tokens, index):
    return [token ^ (at == index) for at, token in enumerate(tokens)]


@pytest.mark.parametrize("where", ["cpu", "windows", "cuda"])
def test_right_and_wrong_predictions_give_the_same_bits(tmp_path, where):
    sizes = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 1}
    window = 16 if where == "windows" else None
    folder = tiny.save_model(tmp_path, "Mistral", sliding_window=window, **sizes)
    with serve(folder, *(cuda.FLAGS if where == "cuda" else [])) as server:
        requests = probes(10)
        expected = server.generate_all(requests)
        for change, accepted in [
            (lambda tokens: tokens, OUTPUT_TOKENS - 1),
            (lambda tokens: tokens + tokens, OUTPUT_TOKENS - 1),
            (lambda tokens: tokens[:8], 7),
            (lambda tokens: wrong_at(tokens, 0), 0),
            (lambda tokens: wrong_at(tokens, 11), 11),
        ]:
            replies = server.generate_all(
                [
                    predicting(one, change(ids(reply)))
                    for one, reply in zip(requests, expected, strict=True)
                ]
            )
            for name, reply, plain in zip(POLICIES, replies, expected, strict=True):
                assert bits(reply) == bits(plain), name
                assert reply.usage.accepted_tokens == accepted, name
        eventually(server.worker.idle)


@pytest.mark.parametrize("constraint", [None, ENDLESS])
@pytest.mark.parametrize("speculate", [None, True])
def test_a_long_prediction_takes_a_few_passes(tiny_server, constraint, speculate):
    options = {"stopping": {"ignore_eos": True}, "constraint": constraint, "speculate": speculate}
    message = request("Hello", 600, sampling={"seed": 2, "mirostat": {}}, choice=3, **options)
    expected = tiny_server.generate(message)
    before = tiny_server.worker.load().passes
    reply = tiny_server.generate(predicting(message, ids(expected)))
    assert bits(reply) == bits(expected)
    assert tiny_server.worker.load().passes - before < 60


def test_a_prediction_follows_resume_tokens(tiny_server):
    options = {"stopping": {"ignore_eos": True}, "constraint": ENDLESS}
    message = request("Hello", 40, sampling={"seed": 2, "mirostat": {}}, **options)
    tokens = ids(tiny_server.generate(message))
    message.resume_tokens.extend(tokens[:9])
    reply = tiny_server.generate(predicting(message, tokens[9:]))
    assert ids(reply) == tokens[9:] and reply.usage.accepted_tokens == 30


def post(server, body, path="/v1/completions"):
    message = pb.PostRequest(path=path, body_json=json.dumps(body).encode())
    reply = server.stub.Post(message, timeout=TIMEOUT)
    return reply.status_code, json.loads(reply.body_json)


def test_each_choice_has_its_own_prediction(tiny_server):
    body = {"prompt": ["a", "bc"], "n": 2, "seed": 1, "ignore_eos": True, "return_token_ids": True}
    _, plain = post(tiny_server, body)
    predicted = [choice["token_ids"] for choice in plain["choices"]]
    _, reply = post(tiny_server, {**body, "predicted_token_ids": predicted})
    assert reply["choices"] == plain["choices"]
    assert reply["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] == 4 * 15


@pytest.mark.parametrize("predicted", [[1], [[1], [2]], [], [[tiny.VOCAB_SIZE]], [[-1]], "a"])
def test_a_bad_prediction_is_refused_by_name(tiny_server, predicted):
    status, reply = post(tiny_server, {"prompt": "a", "predicted_token_ids": predicted})
    assert status == 400 and reply["error"]["message"].startswith("predicted_token_ids")


def test_post_refuses_streams_and_unknown_paths_and_can_be_cancelled(tiny_server):
    assert post(tiny_server, {}, "/v1/embeddings")[0] == 404
    with pytest.raises(grpc.RpcError, match="stream must be false"):
        post(tiny_server, {"prompt": "a", "stream": True})
    body = {"prompt": ["a"] * 16, "n": 128, "max_tokens": 2000, "ignore_eos": True}
    call = tiny_server.stub.Post.future(
        pb.PostRequest(path="/v1/completions", body_json=json.dumps(body).encode())
    )
    eventually(lambda: tiny_server.status().running_requests > 0)
    call.cancel()
    eventually(lambda: tiny_server.status().running_requests == 0 and tiny_server.worker.idle())
