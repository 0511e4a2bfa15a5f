"""A worker that emits chosen tokens, for testing a real router."""

import math
from concurrent.futures import ThreadPoolExecutor

import grpc

from harness.protos import worker_grpc, worker_pb


class ScriptedWorker(worker_grpc.WorkerServiceServicer):
    """Answers every sequence with the token ids in `script`, as far as its credit goes.

    `opens` lists the orders that opened sequences, `closed` the sequences that were closed, and
    `emitted` counts rows. `edit` may change each report before it is sent. Masks are awaited but
    not applied.
    """

    def __init__(self, vocab_size, context_length=8192):
        self.script = []
        self.opens = []
        self.closed = []
        self.emitted = 0
        self.edit = lambda report: None
        self.info = worker_pb.ReplicaInfo(
            architecture="Scripted",
            vocab_size=vocab_size,
            context_length=context_length,
            cache_tokens=context_length,
            numeric_class="scripted",
        )
        pings = [("grpc.http2.min_ping_interval_without_data_ms", 100)]
        self.server = grpc.server(ThreadPoolExecutor(4), options=pings)
        worker_grpc.add_WorkerServiceServicer_to_server(self, self.server)
        self.address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.server.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.server.stop(0).wait()

    def Session(self, requests, context):
        yield worker_pb.SessionResponse(replica=self.info)
        sequences = {}
        for message in requests:
            for order in message.orders:
                if order.HasField("close"):
                    self.closed.append(order.sequence)
                    continue
                step = order.step
                if order.HasField("open"):
                    self.opens.append(order.open)
                    sequences[order.sequence] = (order.open, len(order.open.committed))
                    step = order.open.step
                opened, start = sequences[order.sequence]
                end = min(step.credit, len(self.script))
                if opened.masked:
                    end = min(end, start + len(step.masks))
                rows = [self._row(opened, index) for index in range(start, end)]
                self.emitted += len(rows)
                sequences[order.sequence] = (opened, max(start, end))
                report = worker_pb.Report(sequence=order.sequence, rows=rows)
                self.edit(report)
                yield worker_pb.SessionResponse(reports=[report])

    def _row(self, opened, index):
        token = worker_pb.RowToken(id=self.script[index], logprob=-0.5)
        return worker_pb.Row(
            position=len(opened.prompt) + index,
            candidates=[token],
            bound=-math.inf,
            mu=opened.mu,
            top=[token] * opened.top_logprobs,
        )
