"""Usage: stand_in.py router|worker FLAGS... Stands in for tandem-router or tandem-worker.

Appends what happens to the file $STAND_IN_LOG, as lines of JSON. $STAND_IN_FAULT is ROLE-fails,
ROLE-hangs (before listening) or ROLE-stubborn (ignores SIGTERM). The router echoes the last message
of a prompt, word by word; some words make it misbehave.
"""

import json
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

VOCABULARY = 50
CONTEXT = 100


def log(event, **fields):
    with open(os.environ["STAND_IN_LOG"], "a") as file:
        file.write(json.dumps({"event": event, "pid": os.getpid(), **fields}) + "\n")


def start_router():
    import grpc
    from google.protobuf.json_format import MessageToDict
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    sys.path.append(str(Path(__file__).resolve().parents[2] / "proto"))
    api, services = grpc.protos_and_services("tandem/v1/inference.proto")
    # Token prompts are answered only once this many are in flight.
    together = threading.Barrier(int(os.environ.get("STAND_IN_TOGETHER", "1")), timeout=30)

    class Health(health_pb2_grpc.HealthServicer):
        checks = 0

        def Check(self, request, context):
            self.checks += 1
            status = "SERVING" if self.checks > 2 else "NOT_SERVING"
            log("health", status=status)
            return health_pb2.HealthCheckResponse(status=status)

    class Inference(services.InferenceServiceServicer):
        def GetModel(self, request, context):
            return api.GetModelResponse(name="echo", vocab_size=VOCABULARY, context_length=CONTEXT)

        def StreamGenerate(self, request, context):
            log("request", body=MessageToDict(request, preserving_proto_field_name=True))
            if request.HasField("tokens"):
                yield from self.count(request.stopping.max_tokens, context)
            else:
                yield from self.echo(request.text or request.chat.messages[-1].content, context)
            usage = api.Usage(cached_tokens=1)
            yield api.GenerateResponse(finish_reason=api.FINISH_REASON_STOP, usage=usage)

        def count(self, tokens, context):
            together.wait()
            if tokens == 13:
                context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "unlucky length")
            for start in range(0, tokens, 3):
                yield api.GenerateResponse(tokens=[api.Token()] * min(3, tokens - start))

        def echo(self, text, context):
            for word in text.split():
                if word == "REFUSE":
                    context.abort(grpc.StatusCode.INVALID_ARGUMENT, "prompt is too long")
                if word == "HANG":
                    ended = threading.Event()
                    if context.add_callback(ended.set):
                        ended.wait()
                yield api.GenerateResponse(text=f"<{word}>")

    server = grpc.server(ThreadPoolExecutor(32))
    health_pb2_grpc.add_HealthServicer_to_server(Health(), server)
    services.add_InferenceServiceServicer_to_server(Inference(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    return server, port


def main():
    role, *flags = sys.argv[1:]
    fault = os.environ.get("STAND_IN_FAULT")
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT])
    log(role, flags=flags, variables=[name for name in os.environ if name.startswith("TANDEM_")])
    if fault == f"{role}-fails":
        sys.exit(f"error: the {role} cannot start")
    if role == "router":
        _server, port = start_router()
        lines = f"http on 127.0.0.1:1\nlistening on 127.0.0.1:{port}"
    else:
        print("running on a stand-in\nloaded 40%", flush=True)
        lines = f"listening on worker-{os.getpid()}:1"
    if fault != f"{role}-hangs":
        print(lines, flush=True)
    while signal.sigwait([signal.SIGTERM, signal.SIGINT]):
        log("stop", role=role)
        if fault != f"{role}-stubborn":
            os._exit(0)


if __name__ == "__main__":
    main()
