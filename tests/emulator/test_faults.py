"""Bad cards, drivers and networks, and unlike cards, as only the emulator can make them."""

import os
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from harness import cuda, dspark, nccl, oracle, tiny
from harness.refusals import refusal
from harness.server import Program, Worker, bits, ids, rank_flags, request, route, serve

ENDLESS = {"stopping": {"ignore_eos": True}}
ILLEGAL_ACCESS = "GPU 0: waiting for the device failed: an illegal memory access"


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        (
            {"TANDEM_EMULATOR_DRIVER": "12080"},
            "the NVIDIA driver is for CUDA 12.8; one for CUDA 13",
        ),
        ({"TANDEM_EMULATOR_CARD": "t4"}, "is sm_75; sm_80 or later is needed"),
    ],
    ids=["old-driver", "old-card"],
)
def test_auto_refuses_a_gpu_that_it_cannot_use_unless_it_is_hidden(tiny_model, setting, reason):
    flags = ["--device", "auto", "--cuda-module", cuda.MODULE]
    error = refusal(tiny_model, *flags, env={**os.environ, **setting})
    assert reason in error and "--device cpu" in error
    hidden = {**os.environ, **setting, "CUDA_VISIBLE_DEVICES": ""}
    with serve(tiny_model, *flags, launch=lambda _: {"env": hidden}) as server:
        assert server.model().fingerprints[0].startswith("cpu-")


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_whole_memory_leaves_room_for_graphs_kernels_and_nccl(tiny_model, ranks):
    requests = [request("a" * n, 6, **ENDLESS) for n in (1, 70, 130)]
    with (
        nccl.group(tiny_model, ranks, "--gpu-memory-fraction", 1) as worker,
        route(tiny_model, [worker]) as server,
    ):
        assert [len(ids(reply)) for reply in server.generate_all(requests)] == [6, 6, 6]


def test_a_worker_whose_gpu_faults_exits_and_its_streams_go_on_elsewhere(tiny_model, tmp_path):
    requests = [request(f"{n}", 6, sampling={"seed": n}, **ENDLESS) for n in range(6)]
    launch = {
        "env": {**os.environ, "TANDEM_EMULATOR_FAULT_FILE": str(tmp_path / "fault")},
        "stderr": subprocess.PIPE,
    }
    with ExitStack() as stack:
        faulty = stack.enter_context(Worker(tiny_model, *cuda.FLAGS, launch=lambda _: launch))
        stack.callback(faulty.kill)
        sound = stack.enter_context(Worker(tiny_model, *cuda.FLAGS))
        server = stack.enter_context(route(tiny_model, [faulty, sound]))
        expected = list(map(bits, server.generate_all(requests)))
        (tmp_path / "fault").touch()
        assert list(map(bits, server.generate_all(requests))) == expected
        assert ILLEGAL_ACCESS in faulty.process.communicate(timeout=60)[1]
        assert faulty.process.returncode == 1


@pytest.mark.parametrize("faulty", [0, 1])
def test_a_group_ends_at_once_and_names_the_rank_whose_gpu_faulted(tiny_model, tmp_path, faulty):
    def settings(rank):
        return {"TANDEM_EMULATOR_FAULT_FILE": str(tmp_path / f"fault-{rank}")}

    # No time limit of the group's own ends it within this test.
    flags = ["--rank-timeout-seconds", 100]
    with ExitStack() as stack:
        worker = nccl.group(tiny_model, 2, *flags, settings=settings, stderr=subprocess.PIPE)
        stack.enter_context(worker)
        stack.callback(worker.kill)
        server = stack.enter_context(route(tiny_model, [worker]))
        (tmp_path / f"fault-{faulty}").touch()
        stack.callback(server.stream(request("a")).cancel)
        for rank in worker.ranks:
            assert f"rank {faulty}: {ILLEGAL_ACCESS}" in rank.process.communicate(timeout=60)[1]
            assert rank.process.returncode == 1


def test_ranks_on_unlike_cards_capture_the_same_graphs(tmp_path):
    # With 16 key heads a rank, only the wider card would split the keys from the 129th on.
    heads = {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 8}
    folder = tiny.save_model(tmp_path, num_hidden_layers=1, **heads)

    def settings(rank):
        return {"TANDEM_EMULATOR_CARD": ["strict", "narrow"][rank]}

    with (
        nccl.group(folder, 2, settings=settings) as worker,
        route(folder, [worker], "--replica-wait-seconds", 1) as server,
    ):
        assert len(ids(server.generate(request("a" * 124, 10, **ENDLESS)))) == 10


@contextmanager
def two_ranks(flags, **settings):
    """The processes of a group that does not come to serve."""

    def start(rank, leader):
        launch = {"env": nccl.environment(rank, **settings), "stderr": subprocess.PIPE}
        own = rank_flags(rank, 2, leader)
        program = Program("tandem-worker", *cuda.FLAGS, *flags, *own, wait=False, **launch)
        stack.enter_context(program)
        stack.callback(program.kill)
        return program

    with ExitStack() as stack:
        first = start(0, "127.0.0.1:0")
        yield first.process, start(1, first.await_line("leading on ")).process


def test_a_capture_keeps_every_rank_out_of_graphs(tmp_path):
    target = tiny.save_model(tmp_path / "target")
    draft = tmp_path / "draft"
    dspark.Dense(draft, oracle.load_model(target), target_layer_ids=[0, 1])
    flags = ["--model", target, "--draft", draft, "--capture", tmp_path / "arrays"]
    flags += ["--capture-tokens", "1,2,3,4,5,6", "--capture-anchors", "2,3,4,5"]
    with two_ranks(flags) as processes:
        for process in processes:
            error = process.communicate(timeout=60)[1]
            assert process.returncode == 0, error
    assert len(list((tmp_path / "arrays").iterdir())) == 4


def test_joining_nccl_has_a_time_limit(tiny_model):
    flags = ["--model", tiny_model, "--port", 0, "--rank-timeout-seconds", 0.5]
    with two_ranks(flags, NCCL_SOCKET_IFNAME="unplugged") as processes:
        for process in processes:
            error = process.communicate(timeout=60)[1]
            assert process.returncode == 1
            assert "has not joined the ranks in 6 s. Set NCCL_SOCKET_IFNAME" in error
