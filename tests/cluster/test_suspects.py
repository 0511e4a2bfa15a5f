"""Finding a request that kills workers, and blaming no other."""

import signal
from collections import Counter
from contextlib import ExitStack

import grpc
import pytest

from e2e.scripted_worker import ScriptedWorker
from harness import tiny
from harness.protos import worker_pb
from harness.server import Worker, eventually, request, route

POISON = 299
# Its prefill takes thousands of passes, and no other request gets a row of them.
SLOW_FLAGS = ["--threads", 1, "--max-batch-tokens", 1]
LONG_PROMPT = request([97] * 8000, 1)


@pytest.fixture(scope="module")
def roomy_model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("roomy"), max_position_embeddings=8192)


def await_passes(worker):
    start = worker.load().passes
    eventually(lambda: worker.load().passes > start + 2)


def test_pauses_do_not_count(roomy_model):
    with (
        Worker(roomy_model, *SLOW_FLAGS) as worker,
        route(roomy_model, [worker], "--worker-timeout-seconds", 1) as router,
    ):
        future = router.stub.Generate.future(LONG_PROMPT, timeout=120)
        for _ in range(3):
            eventually(lambda: router.status().running_requests)
            worker.process.send_signal(signal.SIGSTOP)
            eventually(lambda: router.model().ready_replicas == 0)
            worker.process.send_signal(signal.SIGCONT)
        assert future.result().usage.migrations >= 3


def test_deaths_count_only_for_the_request_in_the_pass(roomy_model):
    with ExitStack() as stack:
        worker = stack.enter_context(Worker(roomy_model, *SLOW_FLAGS))
        router = stack.enter_context(route(roomy_model, [worker]))
        running = router.stub.Generate.future(LONG_PROMPT, timeout=120)
        await_passes(worker)
        waiting = router.stub.Generate.future(request("b", 1), timeout=120)
        eventually(lambda: worker.load().waiting_sequences)
        for _ in range(3):
            await_passes(worker)
            worker.kill()
            port = worker.address.rsplit(":", 1)[1]
            worker = stack.enter_context(Worker(roomy_model, *SLOW_FLAGS, port=port))
        assert running.code() == grpc.StatusCode.INTERNAL
        assert "3 replicas died" in running.details()
        assert len(waiting.result().tokens) == 1


class Mortal(ScriptedWorker):
    """Its first `kills` streams break once they have `count` sequences. Those whose prompt starts
    below `in_pass` are then in the pass. Later, it dies in every pass that has `poison`.

    With `restarts`, it comes back as another process.
    """

    def __init__(self, count, kills, in_pass, poison=None, restarts=True):
        super().__init__(tiny.VOCAB_SIZE)
        self.script = [97] * 20
        self.count, self.kills, self.in_pass = count, kills, in_pass
        self.poison, self.restarts = poison, restarts
        self.deaths = 0

    def Session(self, requests, context):
        self.info.process_id = 1 + self.deaths * self.restarts

        def spared():
            for message in requests:
                if any(order.open.prompt == [self.poison] for order in message.orders):
                    return
                yield message

        if self.deaths >= self.kills:
            yield from super().Session(spared(), context)
        else:
            yield worker_pb.SessionResponse(replica=self.info)
            orders = (order for message in requests for order in message.orders)
            opens = [next(orders) for _ in range(self.count)]
            joined = [order.sequence for order in opens if order.open.prompt[0] < self.in_pass]
            yield worker_pb.SessionResponse(joined_passes=joined)
        self.deaths += 1


def run_all(model, worker):
    with worker, route(model, [worker]) as router:
        messages = [request([index], 20) for index in range(worker.count)]
        futures = [router.stub.Generate.future(message, timeout=120) for message in messages]
        return [future.code() for future in futures]


def groups(worker):
    """How many requests ran in each group of suspects, with 0 for the others."""
    return Counter(order.suspect_group for order in worker.opens)


@pytest.mark.parametrize("in_pass", [300, 40])
def test_two_deaths_split_those_in_the_pass_in_halves(in_pass, tiny_model):
    worker = Mortal(300, kills=2, in_pass=in_pass)
    assert set(run_all(tiny_model, worker)) == {grpc.StatusCode.OK}
    sizes = groups(worker)
    assert sizes.pop(0, 0) == 300 - in_pass
    assert list(sizes.values()) == [in_pass // 2] * 2


def test_a_broken_connection_to_a_living_worker_is_no_death(tiny_model):
    worker = Mortal(1, kills=5, in_pass=1, restarts=False)
    assert run_all(tiny_model, worker) == [grpc.StatusCode.OK]
    assert groups(worker) == {0: 1}


def test_halving_finds_one_killer_among_many(tiny_model):
    worker = Mortal(300, kills=2, in_pass=300, poison=POISON)
    codes = run_all(tiny_model, worker)
    assert codes.pop(POISON) == grpc.StatusCode.INTERNAL
    assert set(codes) == {grpc.StatusCode.OK}
    assert worker.deaths <= 2 + 9 + 1  # The last is the end of the router's stream.
