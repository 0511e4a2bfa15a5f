"""Groups of CUDA workers, on a card or in the emulator."""

import re
import signal
import subprocess
from contextlib import ExitStack

import pytest

from gpu.table import show
from harness import cuda, nccl, oracle, tiny
from harness.server import bits, request, route

OPTIONS = {"logprobs": {"top": 3}, "stopping": {"ignore_eos": True}}


@pytest.mark.parametrize("ranks", [2, 3] if cuda.REAL else [2, 3, 4])
def test_nccl_ranks_connect_at_start_match_transformers_and_keep_equal_bits(tmp_path, ranks):
    sizes = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2 * ranks, "num_key_value_heads": ranks}
    folder = tiny.save_model(tmp_path / "model", "Qwen3", **sizes, **heads)
    requests = [request("ab" * n, 8, sampling={"seed": n}, **OPTIONS) for n in (1, 9, 20)]

    def settings(rank):
        return {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": str(tmp_path / f"nccl-{rank}")}

    def connections():
        return sum(file.read_text().count(" via ") for file in tmp_path.glob("nccl-*"))

    with (
        nccl.group(folder, ranks, "--dtype", "float32", settings=settings) as worker,
        route(folder, [worker]) as server,
    ):
        at_start = connections()
        # A prompt that is scored goes in shorter chunks, and so in smaller messages.
        long = request(oracle.random_prompt(290), 4, sampling={"seed": 1}, **OPTIONS)
        whole = server.generate(long)
        long.logprobs.prompt = True
        assert server.generate(long).tokens == whole.tokens
        error = oracle.largest_error(
            server, oracle.load_reference(folder), oracle.random_prompt(290), 11
        )
        alone = [server.generate(message) for message in requests]
        assert list(map(bits, server.generate_all(requests))) == list(map(bits, alone))
        assert connections() == at_start > 0
    show(f"{ranks} ranks against transformers", f"{error:.1e}")
    assert error < oracle.TOLERANCE
    with oracle.serve_at("cuda", folder, "--dtype", "float32") as one_rank:
        replies = one_rank.generate_all(requests)
    assert replies[0].fingerprint == alone[0].fingerprint
    assert list(map(bits, replies)) == list(map(bits, alone))


def test_nccl_stages_connect_at_start_and_give_one_ranks_bits(tmp_path):
    folder = tiny.save_model(tmp_path / "model", num_hidden_layers=3)
    requests = [request("ab" * n, 8, sampling={"seed": n}, **OPTIONS) for n in (1, 9, 100)]

    def settings(rank):
        return {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": str(tmp_path / f"nccl-{rank}")}

    def connections():
        return sum(file.read_text().count(" via ") for file in tmp_path.glob("nccl-*"))

    with nccl.group(folder, 1) as worker, route(folder, [worker]) as server:
        expected = list(map(bits, server.generate_all(requests)))
    with (
        nccl.group(folder, 1, stages=3, settings=settings) as worker,
        route(folder, [worker]) as server,
    ):
        at_start = connections()
        assert list(map(bits, server.generate_all(requests))) == expected
        assert connections() == at_start > 0


def test_the_log_names_the_nccl_that_was_loaded_and_it_need_not_block(model, tmp_path):
    def settings(_):
        return {"NCCL_COMM_BLOCKING": "0"}

    with (
        (tmp_path / "log").open("a") as log,
        nccl.group(model, 2, settings=settings, stderr=log) as worker,
        route(model, [worker]) as server,
    ):
        assert len(server.generate(request("a", 8, **OPTIONS)).tokens) == 8
    ((version, path),) = set(
        re.findall(r"loaded NCCL (\S+) from (.*)", (tmp_path / "log").read_text())
    )
    show("NCCL", f"{version} from {path}")
    if cuda.REAL:
        assert version.startswith("2.") and "/testlib/" not in path
    else:
        assert (version, path) == ("0.0.0", str(cuda.BUILD / "testlib/libnccl.so.2"))


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_an_nccl_group_ends_when_it_loses_a_rank_in_mid_stream(model, number, stages):
    flags = ["--rank-timeout-seconds", 3]
    worker = nccl.group(model, 2 // stages, *flags, stages=stages, stderr=subprocess.PIPE)
    with worker, ExitStack() as stack:
        stack.callback(worker.kill)
        server = stack.enter_context(route(model, [worker]))
        stream = server.stream(request("a", 2000, stopping={"ignore_eos": True}))
        stack.callback(stream.cancel)
        next(stream)
        worker.ranks[1].process.send_signal(number)
        error = worker.process.communicate(timeout=60)[1]
        assert worker.process.returncode == 1
        assert "rank 1 is lost" in error or "NCCL failed" in error
