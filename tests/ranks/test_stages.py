"""Pipeline stages: what each holds, how they share the work, and how they fail."""

import signal
import subprocess
from contextlib import ExitStack

import pytest

from answers.families import CASES
from harness import tiny
from harness.probes import crowd, probes
from harness.server import (
    TIMEOUT,
    Worker,
    bits,
    eventually,
    join,
    rank_flags,
    request,
    route,
    serve,
)
from oracle.test_plan import plan, stages_of
from ranks.test_groups import IMPATIENT, failure, long_request, start
from ranks.test_sharding import save_large_model, usage


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Its last stage needs a copy of the embedding."""
    folder = tmp_path_factory.mktemp("deep")
    return tiny.save_model(folder, num_hidden_layers=5, tie_word_embeddings=True)


@pytest.mark.parametrize("shape", [{"stages": 3}, {"stages": 2, "ranks": 2}], ids=str)
def test_one_request_one_answer(deep, shape):
    requests = probes(400)
    with serve(deep) as server:
        expected = [server.generate(message) for message in requests]
    with serve(deep, **shape) as server:
        assert bits(server.generate(requests[0])) == bits(expected[0])
        warm = server.generate_all(requests)
    assert warm[-1].usage.cached_tokens > 380
    assert warm[0].fingerprint == expected[0].fingerprint
    assert list(map(bits, warm)) == list(map(bits, expected))

    with serve(deep, "--max-batch-tokens", 23, "--cache-tokens", 500, **shape) as server:
        replies = server.generate_all([*crowd(12), *requests])
        assert server.worker.load().preemptions > 0
        eventually(server.worker.idle)
    assert list(map(bits, replies[12:])) == list(map(bits, expected))


def test_a_stage_reads_and_holds_only_its_share(deep, tmp_path, monkeypatch):
    """Memory is measured with a full cache, and less what the program itself takes."""
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    size = save_large_model(
        tmp_path,
        vocab_size=8000,
        num_hidden_layers=24,
        intermediate_size=1024,
        num_attention_heads=8,
        num_key_value_heads=8,
    )
    tokens = 1024
    cache = tokens * plan(tmp_path)["cache per token"]

    def fill(worker):
        with route(tmp_path, [worker]) as router:
            router.generate_all([request([first] * 250, 1) for first in range(tokens // 256)])

    def used(**shape):
        options = {"flags": ["--cache-tokens", tokens, "--max-batch-tokens", 32], "use": fill}
        pairs = zip(usage(tmp_path, **options, **shape), usage(deep, **shape), strict=True)
        # What a rank of the tiny model uses is the program's own.
        return [(read - own_read, held - own) for (read, held), (own_read, own) in pairs]

    try:
        ((_, whole),) = used(ranks=1)  # This start also hashes the file.
        assert whole == pytest.approx(size + cache, rel=0.05) and cache > size / 5
        for ranks, stages in [(1, 2), (1, 3), (2, 2)]:
            split = ["--tensor-parallel", ranks, "--pipeline-parallel", stages]
            planned = stages_of(plan(tmp_path, "--cache-tokens", tokens, *split))[::-1]
            for rank, (read, held) in enumerate(used(ranks=ranks, stages=stages)):
                share = held * ranks * stages / (size + cache)
                print(f"rank {rank} of {ranks} x {stages} holds {share:.3f} of its share")
                assert read == pytest.approx(planned[rank // ranks].weights, rel=0.02)
                assert share == pytest.approx(1, abs=0.15)
    finally:
        (tmp_path / "model.safetensors").unlink()


@pytest.mark.parametrize("shape", [{"stages": 2}, {"ranks": 2}], ids=str)
def test_ranks_on_one_host_take_no_more_cache_than_one_worker(tmp_path, shape):
    """The context is so long that the free memory bounds the cache."""
    heads = {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128}
    folder = tiny.save_model(tmp_path, max_position_embeddings=1 << 20, **heads)
    with Worker(folder) as alone, Worker(folder, **shape) as group:
        assert alone.load().cache_tokens < 16 << 20
        assert group.load().cache_tokens == pytest.approx(alone.load().cache_tokens, rel=0.4)


def test_the_plan_is_what_the_stages_do(tmp_path):
    folder = CASES["deepseek-v4"].save(tmp_path)
    planned = plan(folder, "--pipeline-parallel", 3)
    assert [stage.layers for stage in stages_of(planned)] == [(0, 0), (1, 1), (2, 2)]
    with Worker(folder, "--synthetic-weights", stages=3) as worker:
        assert worker.load().cache_tokens == planned["tokens of cache"]


def test_a_split_that_cannot_be_is_refused(deep, tmp_path):
    def refusal(folder, rank, stages, code=1):
        flags = rank_flags(rank, 2, "127.0.0.1:1", stages)
        return failure(start(folder, "--synthetic-weights", *flags), code)

    assert "--pipeline-parallel is 6; the model's 5 layers make at most 5" in refusal(deep, 0, 6)
    assert "share their keys and values" in refusal(CASES["gemma4"].save(tmp_path), 0, 2)
    assert "times --pipeline-parallel, which is 6" in refusal(deep, 6, 3, code=2)
    assert "a group has at most 256 ranks" in refusal(deep, 0, 129, code=2)


def test_a_rank_of_another_shape_is_refused(deep):
    with start(deep, *rank_flags(0, 1, "127.0.0.1:0", 2)) as leader:
        leader.killed = True
        other = start(deep, *rank_flags(1, 1, leader.await_line("leading on "), 3))
        assert "--pipeline-parallel is 3 on rank 1 but 2 on rank 0" in failure(other)


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_pipeline_that_loses_a_stage_ends_and_its_stream_moves(deep, rank, number):
    with ExitStack() as stack:
        piped = {"launch": lambda _: {"stderr": subprocess.PIPE}}
        doomed = stack.enter_context(Worker(deep, *IMPATIENT, stages=3, **piped))
        stack.callback(doomed.kill)
        router = stack.enter_context(route(deep, [doomed, stack.enter_context(Worker(deep))]))
        stream = router.stream(long_request())
        first = next(stream)
        doomed.ranks[rank].process.send_signal(number)
        reply = join([first, *stream])
        assert reply.usage.migrations == 1
        assert bits(reply) == bits(router.generate(long_request()))
        for other in {0, 1, 2} - {rank}:
            error = doomed.ranks[other].process.communicate(timeout=TIMEOUT)[1]
            assert doomed.ranks[other].process.returncode == 1
            assert f"rank {rank} is lost" in error


def test_sigterm_to_a_stage_lets_the_streams_in_flight_end(deep):
    with Worker(deep, stages=2) as worker, route(deep, [worker]) as router:
        expected = bits(router.generate(long_request()))
        streams = [router.stream(long_request()) for _ in range(3)]
        firsts = [next(stream) for stream in streams]
        worker.ranks[1].process.send_signal(signal.SIGTERM)
        for first, stream in zip(firsts, streams, strict=True):
            assert bits(join([first, *stream])) == expected
        assert [rank.process.wait(TIMEOUT) for rank in worker.ranks] == [0, 0]
