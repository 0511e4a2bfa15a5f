"""The gRPC API as stock clients see it."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from harness import tiny
from harness.protos import pb, pb_grpc
from harness.server import Worker, bits, eventually, ids, request, route, serve

FOREVER = {"ignore_eos": True}


def test_the_real_model_answers_a_question(server):
    question = [("user", "What is the capital of France?")]
    reply = server.generate(request(question, 40, sampling={"temperature": 0}))
    assert "Paris" in reply.text
    assert (reply.finish_reason, reply.stop_token) == (pb.FINISH_REASON_STOP, ids(reply)[-1])
    assert reply.HasField("unix_time")


def test_get_model(server):
    model = server.model()
    assert (model.name, model.architecture) == ("smollm", "LlamaForCausalLM")
    assert (model.vocab_size, model.context_length, model.ready_replicas) == (49152, 8192, 1)
    (fingerprint,) = model.fingerprints
    reply = server.generate(request("a", 1, model="smollm", fingerprint=fingerprint))
    assert reply.fingerprint == fingerprint


def test_tokenize_and_detokenize(server):
    text = "<|im_start|>héllo  wörld 🙂\n"
    tokens = server.tokenize(text)
    assert tokens[0] == 1
    assert server.stub.Detokenize(pb.DetokenizeRequest(ids=tokens)).text == text
    with pytest.raises(grpc.RpcError, match=r"ids\[0\] is 49152"):
        server.stub.Detokenize(pb.DetokenizeRequest(ids=[49152]))


def chat_ids(server, content):
    chat = request([("user", content)]).chat
    return list(server.stub.Tokenize(pb.TokenizeRequest(chat=chat)).ids)


def test_a_typed_special_token_stays_text_unless_allowed(tiny_model, tiny_server, server):
    assert chat_ids(server, "<|im_end|>").count(2) == chat_ids(server, "hello").count(2)
    assert chat_ids(tiny_server, "<|end|>").count(tiny.END) == 1
    with route(tiny_model, [tiny_server.worker], "--allow-special-tokens") as trusting:
        assert chat_ids(trusting, "<|end|>").count(tiny.END) == 2


def test_a_model_without_a_template_needs_the_flag_to_chat(tiny_model, tiny_server, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "a base model")
    (folder / "chat_template.jinja").unlink()
    with route(folder, [tiny_server.worker]) as base:
        assert "--chat-template" in base.refusal(request([("user", "a")]))[1]
        assert len(base.generate(request("a", 1)).tokens) == 1
    (tmp_path / "mine.jinja").write_text("Q: {{ messages[0].content }}")
    with route(folder, [tiny_server.worker], "--chat-template", tmp_path / "mine.jinja") as mine:
        assert chat_ids(mine, "hi") == list(b"Q: hi")


def test_scoring_part_of_a_prompt_uses_the_cache_before_it(tiny_server):
    prompt = [250, *range(99)]
    whole = tiny_server.generate(request(prompt, 0, logprobs={"prompt": True, "top": 2}))
    assert [token.id for token in whole.prompt_logprobs] == prompt[1:]
    assert (ids(whole), whole.finish_reason) == ([], pb.FINISH_REASON_LENGTH)
    logprobs = {"prompt": True, "top": 2, "prompt_from": 64}
    tail = tiny_server.generate(request(prompt, 0, logprobs=logprobs))
    assert list(tail.prompt_logprobs) == whole.prompt_logprobs[63:]
    assert tail.usage.cached_tokens == 48
    assert tiny_server.generate(request(prompt, 0)).usage.prompt_tokens == 100


@pytest.mark.parametrize("max_tokens", [None, 2**32 - 1])
def test_the_output_ends_with_the_context(tiny_server, max_tokens):
    reply = tiny_server.generate(request("a" * 2040, max_tokens, stopping=FOREVER))
    assert (len(reply.tokens), reply.finish_reason) == (8, pb.FINISH_REASON_LENGTH)


def test_hanging_up_stops_the_work_in_every_phase(real_model):
    with serve(real_model, "--cache-tokens", 4096, "--max-batch-tokens", 8) as server:
        decoding = server.stream(request("a", 4000, stopping=FOREVER))
        next(decoding)
        prefilling = server.stream(request(list(range(3000))))
        eventually(lambda: server.worker.load().running_sequences == 2)
        queued = server.stub.Generate.future(request(list(range(1, 3000))))
        eventually(lambda: server.worker.load().waiting_sequences == 1)
        for call in (queued, prefilling, decoding):
            call.cancel()
        eventually(server.worker.idle)
        assert server.worker.load().passes < 3000 // 8


def test_a_deadline_stops_the_work(server):
    before = server.worker.load().passes
    with pytest.raises(grpc.RpcError) as error:
        server.stub.Generate(request("a", 8000, stopping=FOREVER), timeout=0.3)
    assert error.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    eventually(server.worker.idle)
    assert server.worker.load().passes - before < 8000


def test_sequences_die_with_their_router(real_model, server):
    before = server.worker.load().passes
    with route(real_model, [server.worker]) as second:
        stream = second.stream(request("a", 8000, stopping=FOREVER))
        next(stream)
        second.kill()
    eventually(server.worker.idle)
    assert server.worker.load().passes - before < 8000


def test_health_follows_the_worker_and_requests_wait_for_it(tiny_model):
    message = request("a", sampling={"seed": 1})
    with ExitStack() as stack:
        worker = stack.enter_context(Worker(tiny_model))
        server = stack.enter_context(route(tiny_model, [worker]))
        hasty = stack.enter_context(route(tiny_model, [worker], "--replica-wait-seconds", 1))
        health = health_pb2_grpc.HealthStub(server.channel)

        def serving(service=""):
            reply = health.Check(health_pb2.HealthCheckRequest(service=service))
            return reply.status == reply.SERVING

        assert serving() and serving("tandem.v1.InferenceService")
        expected = server.generate(message)
        worker.kill()
        eventually(lambda: not serving())
        code, details = hasty.refusal(message)
        assert code == grpc.StatusCode.UNAVAILABLE and worker.address in details

        waiting = server.stub.Generate.future(message)
        stack.enter_context(Worker(tiny_model, port=worker.address.split(":")[1]))
        assert bits(waiting.result()) == bits(expected)
        assert serving()


def test_requests_get_no_threads_of_their_own(tiny_server):
    streams = [tiny_server.stream(request([i % 256], 200, stopping=FOREVER)) for i in range(300)]
    for stream in streams:
        next(stream)
    threads = len(os.listdir(f"/proc/{tiny_server.process.pid}/task"))
    for stream in streams:
        stream.cancel()
    assert threads < 150


def test_a_stream_whose_first_pieces_come_together_is_sent(tiny_server):
    """Each has a connection to itself, where no other stream's packet can carry its pieces."""
    message = request("a", 6, stopping=FOREVER)

    def read(_):
        own = [("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(tiny_server.address, own) as channel:
            pieces = pb_grpc.InferenceServiceStub(channel).StreamGenerate(message, timeout=10)
            return sum(len(piece.tokens) for piece in pieces)

    with ThreadPoolExecutor(16) as pool:
        assert set(pool.map(read, range(400))) == {6}
