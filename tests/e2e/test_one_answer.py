"""One request, one answer: equal bits whatever else the server is doing."""

import re
import signal
import time
from contextlib import ExitStack

import pytest

from harness import cuda, tiny
from harness.probes import OUTPUT_TOKENS, POLICIES, crowd, probes
from harness.protos import pb
from harness.server import TIMEOUT, Worker, bits, ids, join, request, route, serve


class Case:
    """Requests, and their answers when each runs alone on a cold cache."""

    def __init__(self, folder, flags, prompt_tokens):
        self.folder, self.flags, self.prompt_tokens = folder, flags, prompt_tokens
        self.requests = probes(prompt_tokens)
        self.replies = []
        for message in self.requests:
            with self.serve("--threads", 2) as server:
                self.replies.append(server.generate(message))
        assert all(reply.usage.cached_tokens == 0 for reply in self.replies)
        assert len({tuple(ids(reply)) for reply in self.replies}) == len(POLICIES)

    def serve(self, *flags):
        return serve(self.folder, *self.flags, *flags)

    def check(self, replies):
        for name, reply, expected in zip(POLICIES, replies, self.replies, strict=True):
            # A small cache shortens the context, which these answers do not reach.
            assert len({re.sub(r"-ctx\d+", "", one.fingerprint) for one in (reply, expected)}) == 1
            assert bits(reply) == bits(expected), name


@pytest.fixture(scope="module", params=["real", "tiny-window-float32", "cuda"])
def case(request, tmp_path_factory):
    # The prompts cross the boundaries of pages and of attention's blocks of 256 or 128 keys.
    if request.param == "real":
        return Case(request.getfixturevalue("real_model"), [], 250)
    if request.param == "cuda":
        sizes = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
        folder = tiny.save_model(tmp_path_factory.mktemp("tiny"), "Qwen3", **sizes)
        return Case(folder, cuda.FLAGS, 600 if cuda.REAL else 120)
    folder = tiny.save_model(tmp_path_factory.mktemp("tiny"), "Mistral", sliding_window=300)
    return Case(folder, ["--dtype", "float32"], 600)


def generate_together(server, messages):
    """Holds the worker until the router has sent it all the requests."""
    server.worker.pause()
    try:
        futures = [server.stub.Generate.future(message) for message in messages]
        time.sleep(1)
    finally:
        server.worker.process.send_signal(signal.SIGCONT)
    return [future.result(TIMEOUT) for future in futures]


def test_among_31_others(case):
    others = crowd(32 - len(case.requests))
    with case.serve() as server:
        replies = generate_together(server, [*others[:12], *case.requests, *others[12:]])
        assert server.worker.load().passes < sum(len(reply.tokens) for reply in replies) / 4
    case.check(replies[12:-12])


@pytest.mark.parametrize("chunk", [1, 7, 512])
def test_in_chunks(case, chunk):
    with case.serve("--max-batch-tokens", chunk) as server:
        case.check(server.generate_all(case.requests))
        assert server.worker.load().passes >= case.prompt_tokens // chunk


def test_on_one_thread(case):
    with case.serve("--threads", 1) as server:
        case.check(server.generate_all(case.requests))


def test_on_a_warm_prefix_cache(case):
    with case.serve() as server:
        server.generate_all(case.requests)
        replies = server.generate_all(case.requests)
    case.check(replies)
    # A prompt that is scored cannot come from the cache.
    expected = [0] + [(len(one.tokens.ids) - 1) // 16 * 16 for one in case.requests[1:]]
    assert [reply.usage.cached_tokens for reply in replies] == expected


def test_after_preemption(case):
    # These outgrow the cache by themselves, however fast a window frees the others' prompts.
    older = crowd(3, case.prompt_tokens // 2)
    with case.serve("--cache-tokens", case.prompt_tokens + 100) as server:
        replies = generate_together(server, [*older, *case.requests])
        assert server.worker.load().preemptions > 0
    case.check(replies[3:])


@pytest.mark.parametrize("cut", [1, 13, OUTPUT_TOKENS])
def test_after_resume_tokens(case, cut):
    with case.serve() as server:
        replies = []
        for message in case.requests:
            received = []
            for piece in server.stream(message):
                received.append(piece)
                if len(join(received).tokens) == cut:
                    break
            resumed = pb.GenerateRequest(resume_tokens=ids(join(received)))
            resumed.MergeFrom(message)
            rest = server.generate(resumed)
            assert rest.usage.completion_tokens == OUTPUT_TOKENS
            replies.append(join([*received, rest]))
    case.check(replies)


@pytest.mark.parametrize(
    "constraint", [None, {"json_schema": '{"type": "array", "minItems": 999}'}]
)
def test_after_the_death_of_a_worker(real_model, constraint):
    long = request("Hello", 150, stopping={"ignore_eos": True}, logprobs={}, constraint=constraint)
    long.sampling.MergeFrom(pb.Sampling(**POLICIES["mirostat"], seed=5))
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(real_model)) for _ in range(2)]
        server = stack.enter_context(route(real_model, workers))
        expected = server.generate(long)
        stream = server.stream(long)
        first = next(stream)
        running = [replica.running_requests for replica in server.status().replicas]
        workers[running.index(1)].kill()
        reply = join([first, *stream])
    assert reply.usage.migrations == 1
    assert bits(reply) == bits(expected)


def test_streamed_pieces_join_to_the_whole_reply(tiny_server):
    for message in probes(100):
        assert bits(join(tiny_server.stream(message))) == bits(tiny_server.generate(message))


def test_seeds_and_choices(tiny_server):
    def sample(choice=0, **sampling):
        ignore = {"ignore_eos": True}
        return tiny_server.generate(request("a", stopping=ignore, choice=choice, sampling=sampling))

    assert sample(seed=0).HasField("seed")
    assert ids(sample(seed=0)) == ids(sample(seed=0))
    assert ids(sample(seed=0)) != ids(sample(seed=1))
    assert ids(sample(seed=0)) != ids(sample(seed=0, choice=1))
    unseeded = sample()
    assert unseeded.seed != sample().seed
    assert ids(sample(seed=unseeded.seed)) == ids(unseeded)


def test_the_fingerprint_names_the_weights_and_the_precision(tiny_model, tiny_server, tmp_path):
    fingerprints = set(tiny_server.model().fingerprints)
    other_weights = tiny.save_model(tmp_path, attention_bias=True)
    for folder, flags in [(tiny_model, ["--dtype", "float32"]), (other_weights, [])]:
        with serve(folder, *flags) as server:
            fingerprints |= set(server.model().fingerprints)
    assert len(fingerprints) == 3
