"""The experts that a request chose are the same whatever else the server does."""

from contextlib import ExitStack

import grpc
import numpy as np
import pytest

from answers.families import CASES, DEEPSEEK, Case
from cluster.test_failover import held
from e2e.test_one_answer import generate_together
from harness import cuda, oracle
from harness.protos import pb
from harness.readouts import decode_experts, experts_of, save_mixture
from harness.server import Worker, bits, ids, join, request, route, serve
from harness.web import CHAT, COMPLETIONS, call, stream

PROMPT = oracle.random_prompt(70)
# Three tokens make up the output, so that n-gram drafts are often right and often wrong.
SAMPLING = {"seed": 1, "logit_bias": dict.fromkeys([5, 6, 7], 20)}


def asking(prompt=PROMPT, max_tokens=40, routed_experts_from=0, **fields):
    fields = {"sampling": SAMPLING, "stopping": {"ignore_eos": True}, "logprobs": {}, **fields}
    return request(prompt, max_tokens, routed_experts_from=routed_experts_from, **fields)


def assert_same(reply, expected):
    assert bits(reply) == bits(expected)
    assert reply.routed_experts == expected.routed_experts


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return save_mixture(tmp_path_factory.mktemp("mixture"))


@pytest.fixture(scope="module")
def server(mixture):
    with serve(mixture, "--threads", 1) as server:
        yield server


@pytest.fixture(scope="module")
def expected(server):
    reply = server.generate(asking())
    assert experts_of(reply).shape == (len(PROMPT) + 39, 3, 3)
    assert set(experts_of(reply)[:, 1:].flat) == set(range(8))
    return reply


def test_asking_changes_no_bit(server, expected):
    plain = server.generate(asking(routed_experts_from=None))
    assert bits(plain) == bits(expected) and not plain.HasField("routed_experts")


@pytest.mark.parametrize("start", [0, 20, 48, 69, 70])
def test_only_what_lies_before_the_start_is_cached(server, expected, start):
    reply = server.generate(asking(routed_experts_from=start))
    assert reply.usage.cached_tokens == start // 16 * 16
    assert reply.routed_experts.first_position == start
    np.testing.assert_array_equal(experts_of(reply), experts_of(expected)[start:])


def test_with_drafts_and_predictions(server, expected):
    drafted = server.generate(asking(speculate=True))
    assert 0 < drafted.usage.accepted_tokens < drafted.usage.drafted_tokens
    assert_same(drafted, expected)
    half_right = {0: {"ids": ids(expected)[:20] + [9] * 20}}
    assert_same(server.generate(asking(predictions=half_right)), expected)


def test_when_rows_are_asked_for_again(server):
    """The sampling mask needs more candidates than the first row has."""
    options = {"sampling": {"seed": 1, "top_p": 0.9}}
    masked = server.generate(asking(**options, logprobs={"sampling_masks": True}))
    assert len(masked.tokens[0].sampling_mask) > 16
    assert masked.routed_experts == server.generate(asking(**options)).routed_experts


def test_scoring_a_rollout_gives_its_experts(server, expected):
    scored = server.generate(asking(PROMPT + ids(expected), 0, logprobs={"prompt": True}))
    assert scored.routed_experts == expected.routed_experts


@pytest.mark.parametrize("sampling", [SAMPLING, {"seed": 1, "mirostat": {}}])
def test_after_resume_tokens(server, sampling):
    whole = list(server.stream(asking(sampling=sampling)))
    rest = server.generate(asking(sampling=sampling, resume_tokens=ids(join(whole[:13]))))
    assert rest.routed_experts.first_position == len(PROMPT) + 12
    joined = np.concatenate([experts_of(join(whole[:13])), experts_of(rest)])
    np.testing.assert_array_equal(joined, experts_of(join(whole)))


@pytest.mark.parametrize("device", [["--threads", 1], cuda.FLAGS], ids=["cpu", "cuda"])
def test_in_chunks_among_others_and_after_preemption(mixture, device):
    # Two fit the cache together only as they start. The first wants no experts.
    requests = [
        asking(oracle.random_prompt(20, seed), 20, speculate=seed == 1) for seed in range(3)
    ]
    requests[0].ClearField("routed_experts_from")
    with serve(mixture, *device, "--cache-tokens", 64, "--max-batch-tokens", 7) as server:
        together = generate_together(server, requests)
        assert server.worker.load().preemptions > 0
        for reply, message in zip(together, requests, strict=True):
            assert_same(reply, server.generate(message))


@pytest.mark.parametrize(
    ("device", "shape"), [([], {"stages": 3}), (cuda.FLAGS, {"stages": 2, "ranks": 2})]
)
def test_across_pipeline_stages(mixture, device, shape):
    """Passes that show experts alternate with those of a stream that wants none."""
    requests = [asking(PROMPT[:9], 8), asking(PROMPT[:3], 16, routed_experts_from=None)]
    with serve(mixture, *device) as server:
        expected = server.generate_all(requests)
    with serve(mixture, *device, **shape) as server:
        for reply, alone in zip(server.generate_all(requests), expected, strict=True):
            assert_same(reply, alone)


def test_after_the_death_of_a_worker(mixture, server):
    long = asking(max_tokens=1900, logprobs={"top": 20})
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(mixture, "--threads", 1)) for _ in range(2)]
        router = stack.enter_context(route(mixture, workers))
        rest = held(router, long)
        running = [replica.running_requests for replica in router.status().replicas]
        workers[running.index(1)].kill()
        reply = rest()
    assert reply.usage.migrations == 1
    assert_same(reply, server.generate(long))


@pytest.mark.parametrize(
    ("family", "routed"),
    [
        ("deepseek-v4", [True] * 3),
        ("gemma4", [True] * 3),
        ("kimi-k3", [False, True]),
        ("gpt-oss", [True] * 2),
    ],
)
def test_other_shapes_of_layers(family, routed, tmp_path):
    with serve(CASES[family].save(tmp_path), "--synthetic-weights", "--threads", 1) as server:
        reply = server.generate(asking())
        assert_same(server.generate(asking(speculate=True)), reply)
    experts = experts_of(reply)
    assert experts.shape == (len(PROMPT) + 39, len(routed), 2)
    assert (experts[..., 0] != experts[..., 1]).all(0).tolist() == routed


def test_a_drafters_own_experts_are_left_out(tmp_path):
    folder = Case({**DEEPSEEK, "model_type": "deepseek_v3", "num_nextn_predict_layers": 1}).save(
        tmp_path
    )
    with serve(folder, "--synthetic-weights", "--threads", 1, "--draft", "mtp") as server:
        drafted = server.generate(asking(speculate=True))
        assert_same(drafted, server.generate(asking(speculate=False)))
    assert drafted.usage.drafted_tokens > 0 and drafted.routed_experts.layers == 2


def test_over_http(server, expected):
    body = {"prompt": PROMPT, "max_tokens": 40, "ignore_eos": True, **SAMPLING}
    body |= {"return_routed_experts": True}
    whole = decode_experts(call(server, COMPLETIONS, body)["choices"][0])
    assert whole.dtype == np.uint8
    np.testing.assert_array_equal(whole, experts_of(expected))
    chunks = stream(server, COMPLETIONS, body)
    np.testing.assert_array_equal(np.concatenate(list(map(decode_experts, chunks))), whole)

    body |= {"routed_experts_prompt_start": len(PROMPT), "max_tokens": 1}
    assert decode_experts(call(server, COMPLETIONS, body)["choices"][0]).shape == (0, 3, 3)


def test_many_experts_and_a_long_prompt_under_the_servers_flag(tmp_path):
    folder = save_mixture(tmp_path, n_routed_experts=300, num_experts_per_tok=16)
    chat = {"messages": [{"role": "user", "content": "ab" * 750}], "max_tokens": 1}
    with serve(folder, router_flags=["--enable-return-routed-experts"]) as server:
        reply = call(server, CHAT, {**chat, "return_token_ids": True})
        pieces = list(server.stream(asking(reply["prompt_token_ids"], 1)))
        unwanted = call(server, CHAT, {**chat, "return_routed_experts": False})
    assert len(pieces) == 2 and "routed_experts" not in unwanted["choices"][0]
    experts = decode_experts(reply["choices"][0])
    assert experts.dtype == np.uint16 and experts.max() > 255
    np.testing.assert_array_equal(experts, experts_of(join(pieces)))


def test_refusals(server, tiny_server):
    for router, message, words in [
        (tiny_server, asking(), "has none"),
        (server, asking(routed_experts_from=71), "routed_experts_from is 71; the prompt has 70"),
        (server, asking(max_tokens=0), "max_tokens is 0"),
    ]:
        code, details = router.refusal(message)
        assert code == grpc.StatusCode.INVALID_ARGUMENT and words in details


def test_a_worker_that_sends_no_experts_is_not_believed(scripted):
    scripted.worker.script = [97] * 4
    code, details = scripted.refusal(pb.GenerateRequest(text="abc", routed_experts_from=0))
    assert code == grpc.StatusCode.INTERNAL and "wrong experts" in details
