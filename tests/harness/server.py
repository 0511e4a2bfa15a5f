"""Real router and worker processes on free loopback ports."""

import http.client
import os
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import grpc

from harness.protos import ROOT, pb, pb_grpc

BIN = ROOT / "build" / "bin"
TIMEOUT = 300


def eventually(condition):
    """Waits for `condition` to return something true, and returns that."""
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def request(prompt, max_tokens=16, *, stopping=None, **fields):
    """A request for text, token ids, or a list of (role, content) messages."""
    if isinstance(prompt, str):
        fields["text"] = prompt
    elif prompt and isinstance(prompt[0], tuple):
        messages = [{"role": role, "content": content} for role, content in prompt]
        fields["chat"] = {"messages": messages, **fields.get("chat", {})}
    else:
        fields["tokens"] = {"ids": prompt}
    return pb.GenerateRequest(stopping={"max_tokens": max_tokens, **(stopping or {})}, **fields)


def ids(response):
    return [token.id for token in response.tokens]


def bits(response):
    """Everything that "one request, one answer" covers, as bytes."""
    answer = pb.GenerateResponse(
        text=response.text,
        tokens=response.tokens,
        prompt_logprobs=response.prompt_logprobs,
        finish_reason=response.finish_reason,
    )
    return answer.SerializeToString()


def join(pieces):
    """The reply that streamed pieces add up to, tool calls and reasoning aside."""
    whole = pb.GenerateResponse()
    text = ""
    for piece in pieces:
        whole.MergeFrom(piece)
        text += piece.text
    whole.text = text
    return whole


class Program:
    """A running server program. Leaving its context checks that it stops cleanly."""

    def __init__(self, name, *flags, wait=True, prefix=(), **popen):
        """`prefix` is a command that runs the program, and `popen` goes to subprocess.Popen."""
        command = [*prefix, BIN / name, *map(str, flags)]
        self.name = name
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **popen)
        self.killed = False
        # Streams that a test leaves open would hold up a drain. Until a program listens, only
        # SIGTERM is sure to end it.
        self.stop_signal = signal.SIGTERM
        self.channel = None
        if wait:
            self.await_listening()

    def await_line(self, start):
        """The rest of the next line of output that starts so."""
        for line in self.process.stdout:
            if line.startswith("http on "):
                self.url = f"http://{line.split()[2]}"
            if line.startswith("admin on "):
                self.admin = f"http://{line.split()[2]}"
            if line.startswith(start):
                return line.removeprefix(start).strip()
        raise AssertionError(f"{self.name} exited with {self.process.wait()}")

    def await_listening(self):
        self.address = self.await_line("listening on ")
        self.stop_signal = signal.SIGINT
        options = [("grpc.max_receive_message_length", -1)]
        self.channel = grpc.insecure_channel(self.address, options)

    def children(self):
        """The ids of the processes that it started."""
        files = Path(f"/proc/{self.process.pid}/task").glob("*/children")
        return [int(pid) for file in files for pid in file.read_text().split()]

    def pause(self):
        """Stops it, and waits for that: its threads may run on for a while after the signal."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOWAIT)

    def kill(self):
        self.killed = True
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.send_signal(self.stop_signal)
        try:
            assert self.process.wait(60) == 0 or self.killed
        finally:
            self.process.kill()
            self.process.stdout.close()
            if self.channel:
                self.channel.close()


def rank_flags(rank, ranks, leader, stages=1):
    """The flags that place one process in a group of `stages` stages of `ranks` ranks each."""
    pipeline = ["--pipeline-parallel", stages] if stages > 1 else []
    return ["--tensor-parallel", ranks, *pipeline, "--rank", rank, "--leader", leader]


@dataclass
class Load:
    """What a worker's metrics say of its sequences, its cache and its work so far."""

    running_sequences: int
    waiting_sequences: int
    free_tokens: int
    prefix_tokens: int
    cache_tokens: int
    passes: int
    preemptions: int


class Worker(Program):
    """A replica of `stages` pipeline stages, each of `ranks` tensor-parallel ranks.

    The attribute `ranks` lists all its processes in order, from this one on. Each gets the `flags`,
    and the arguments of Program that `launch` returns for its rank.
    """

    def __init__(
        self, model, *flags, port=0, ranks=1, stages=1, leader="127.0.0.1:0", launch=lambda _: {}
    ):
        flags = ["tandem-worker", "--model", model, "--port", port, *flags]
        if "--device" not in flags:
            flags += ["--device", "cpu"]
        if "--admin-port" not in flags:
            flags += ["--admin-port", 0]
        self.ranks = [self]
        self.admin_socket = None  # A Unix socket that leads to an admin port out of our reach.
        if ranks * stages == 1:
            super().__init__(*flags, **launch(0))
            return
        if "--threads" not in flags:
            flags += ["--threads", 1]
        super().__init__(*flags, *rank_flags(0, ranks, leader, stages), wait=False, **launch(0))
        try:
            leader = self.await_line("leading on ")
            for rank in range(1, ranks * stages):
                own = rank_flags(rank, ranks, leader, stages)
                self.ranks.append(Program(*flags, *own, wait=False, **launch(rank)))
            for follower in self.ranks[1:]:
                follower.await_line("following ")
            self.await_listening()
        except BaseException:
            self.kill()
            raise

    def kill(self):
        for rank in self.ranks:
            Program.kill(rank)

    def __exit__(self, *_):
        with ExitStack() as stack:
            for follower in self.ranks[1:]:
                stack.push(follower)
            super().__exit__()
            for follower in self.ranks[1:]:
                follower.process.wait(60)

    def metrics(self):
        """The values of Tandem's own, by their names less the prefix."""
        admin = http.client.HTTPConnection(self.admin.removeprefix("http://"), timeout=TIMEOUT)
        with closing(admin):
            if self.admin_socket:
                admin.sock = socket.socket(socket.AF_UNIX)
                admin.sock.settimeout(TIMEOUT)
                admin.sock.connect(self.admin_socket)
            admin.request("GET", "/metrics")
            lines = admin.getresponse().read().decode().splitlines()
        samples = dict(line.split() for line in lines if line.startswith("tandem_"))
        return {name.removeprefix("tandem_"): int(float(samples[name])) for name in samples}

    def load(self):
        metric = self.metrics().__getitem__
        return Load(
            running_sequences=metric("running_requests"),
            waiting_sequences=metric("queued_requests"),
            free_tokens=metric("free_tokens"),
            prefix_tokens=metric("prefix_tokens"),
            cache_tokens=metric("cache_tokens"),
            passes=metric("passes_total"),
            preemptions=metric("preemptions_total"),
        )

    def idle(self):
        """Whether it has no sequence, and holds no page outside its prefix cache."""
        load = self.load()
        sequences = load.running_sequences + load.waiting_sequences
        return sequences == 0 and load.free_tokens + load.prefix_tokens == load.cache_tokens


class Router(Program):
    """`url` is its HTTP address, `stub` its gRPC client, and `worker` its first worker."""

    def __init__(self, model, workers, *flags, **launch):
        addresses = ",".join(worker.address for worker in workers)
        ports = ["--port", 0, "--http-port", 0]
        flags = ["--model", model, "--workers", addresses, *ports, *flags]
        for worker in workers:
            if hasattr(worker, "stand_in_for"):  # It is scripted.
                name, value = worker.stand_in_for(model)
                if name not in flags:
                    flags += [name, value]
        super().__init__("tandem-router", *flags, **launch)
        self.worker = workers[0]
        self.stub = pb_grpc.InferenceServiceStub(self.channel)

    def model(self):
        return self.stub.GetModel(pb.GetModelRequest(), timeout=TIMEOUT)

    def status(self):
        return self.stub.GetStatus(pb.GetStatusRequest(), timeout=TIMEOUT)

    def generate(self, message):
        return self.stub.Generate(message, timeout=TIMEOUT)

    def generate_all(self, messages):
        """Runs the requests at the same time."""
        futures = [self.stub.Generate.future(message, timeout=TIMEOUT) for message in messages]
        return [future.result() for future in futures]

    def stream(self, message):
        return self.stub.StreamGenerate(message, timeout=TIMEOUT)

    def tokenize(self, text):
        return list(self.stub.Tokenize(pb.TokenizeRequest(text=text), timeout=TIMEOUT).ids)

    def refusal(self, message):
        """The status code and the message of a request that must fail."""
        try:
            self.generate(message)
        except grpc.RpcError as error:
            return error.code(), error.details()
        raise AssertionError("the request was served")


@contextmanager
def route(model, workers, *flags):
    """A router whose `workers` are all ready."""
    with Router(model, workers, *flags) as router:
        eventually(lambda: router.model().ready_replicas == len(workers))
        yield router


@contextmanager
def serve(model, *worker_flags, router_flags=(), **group):
    """A ready router with one replica. `group` goes to Worker, as in `ranks=2, stages=3`."""
    with ExitStack() as stack:
        worker = stack.enter_context(Worker(model, *worker_flags, **group))
        yield stack.enter_context(route(model, [worker], *router_flags))
