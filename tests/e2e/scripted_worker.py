"""A worker that emits chosen tokens, for testing a real router."""

import json
import math
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc

from harness.protos import ROOT, worker_grpc, worker_pb

# For a router of scripted workers, which send no heartbeats.
NO_WORKER_TIMEOUT = ["--worker-timeout-seconds", 86400]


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
            protocol_version=worker_pb.PROTOCOL_VERSION_CURRENT,
            architecture="Scripted",
            vocab_size=vocab_size,
            context_length=context_length,
            cache_tokens=context_length,
            numeric_class="scripted",
            weights_hash="scripted",
            settings={"vocab_size": str(vocab_size)},
        )
        self.server = grpc.server(ThreadPoolExecutor(4))
        worker_grpc.add_WorkerServiceServicer_to_server(self, self.server)
        self.address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.server.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.server.stop(0).wait()

    def stand_in_for(self, folder):
        """Names the model in `folder` as its own. Returns the flags that its router needs."""
        driver = ROOT / "build" / "testbin" / "model_identity_driver"
        identity = json.loads(subprocess.check_output([driver, folder]))
        self.info.weights_hash = identity["weights"] or "scripted"
        self.info.settings.clear()
        self.info.settings.update(identity["settings"])
        self.info.weight_files.update(identity["files"])
        return NO_WORKER_TIMEOUT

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
