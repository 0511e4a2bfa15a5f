"""TLS, API keys, mutual TLS, and what logs and metrics may say."""

import http.client
import json
import os
import ssl
import subprocess
from contextlib import ExitStack

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from harness import tiny
from harness.certificates import Authority
from harness.protos import pb, pb_grpc, worker_grpc
from harness.refusals import failure
from harness.server import (
    BIN,
    Program,
    Router,
    Worker,
    bits,
    eventually,
    rank_flags,
    request,
    route,
)

KEYS = ["key#of-alice", "key-of-bob"]


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tls") / "ours")


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tls") / "theirs")


@pytest.fixture(scope="module")
def keys_file(tmp_path_factory):
    file = tmp_path_factory.mktemp("keys") / "keys"
    file.write_bytes(f"\ufeff{KEYS[0]}\r\n# A comment\r\n\r\n {KEYS[1]}  # bob\r\n".encode())
    return file


def secure_channel(address, authority, *identity, options=()):
    files = [path.read_bytes() for path in (authority.certificate, *identity[::-1])]
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(*files), options)


def bearer(key):
    return [("authorization", f"Bearer {key}")]


def code_of(call, *arguments, **options):
    try:
        reply = call(*arguments, timeout=60, **options)
        list(reply) if isinstance(reply, grpc.Call) else None
    except grpc.RpcError as error:
        return error.code()
    return grpc.StatusCode.OK


@pytest.fixture(scope="module")
def guarded(tiny_model, ours, keys_file, tmp_path_factory):
    """`tandem serve` with TLS and keys. `log` is the file of its standard error."""
    certificate, key = ours.issue("public")
    flags = ["--tls-cert", certificate, "--tls-key", key, "--api-keys-file", keys_file]
    flags += ["--port", 0, "--http-port", 0, "--log-format", "json"]
    log = tmp_path_factory.mktemp("log") / "log"
    with log.open("w") as file, Program("tandem", "serve", tiny_model, *flags, stderr=file) as it:
        it.stub = pb_grpc.InferenceServiceStub(secure_channel(it.address, ours))
        it.log = log
        yield it


def https(server, authority):
    context = ssl.create_default_context(cafile=authority.certificate)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return http.client.HTTPSConnection(server.url.removeprefix("http://"), context=context)


def test_every_grpc_method_needs_a_good_key(guarded):
    messages = {
        "Generate": request("a", 2),
        "StreamGenerate": request("a", 2),
        "Tokenize": pb.TokenizeRequest(text="a"),
        "Detokenize": pb.DetokenizeRequest(),
        "GetModel": pb.GetModelRequest(),
        "GetStatus": pb.GetStatusRequest(),
        "Post": pb.PostRequest(path="/v1/completions", body_json=b'{"prompt": "a"}'),
    }
    updates = {
        name: getattr(pb, f"{name}Request")()
        for name in ("LoadAdapter", "UnloadAdapter", "UpdateWeights", "Pause", "Resume")
    }
    messages |= updates
    assert set(messages) == set(pb.DESCRIPTOR.services_by_name["InferenceService"].methods_by_name)
    wrong = [
        [],
        bearer(""),
        bearer("# A comment"),
        bearer(KEYS[0][:-1]),
        [("authorization", KEYS[0])],
    ]
    for name, message in messages.items():
        call = getattr(guarded.stub, name)
        for metadata in wrong:
            assert code_of(call, message, metadata=metadata) == grpc.StatusCode.UNAUTHENTICATED
        # This server has no --updates-dir.
        code = grpc.StatusCode.FAILED_PRECONDITION if name in updates else grpc.StatusCode.OK
        for key in KEYS:
            assert code_of(call, message, metadata=bearer(key)) == code


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("xyzzy\r\n".encode("utf-16"), "UTF-16"),
        ("xyzzy".encode("utf-16-be"), "UTF-16"),
        (b"# keys\r\nalice: xyzzy\r\n", "line 2: there is more than one word"),
        (b"Bearer xyzzy", "line 1: there is more than one word"),
        (b'good\n\n"xyzzy"\n', "line 3: the key is in quotes"),
        ("xyzzy\u200b".encode(), "line 1: the key has a character that is not printable ASCII"),
        (b"  # xyzzy\n", "has no key"),
    ],
)
def test_a_keys_file_that_would_lock_its_users_out(tiny_model, tmp_path, content, cause):
    (tmp_path / "keys").write_bytes(content)
    flags = ["--workers", "127.0.0.1:1", "--api-keys-file", tmp_path / "keys"]
    message = failure("tandem-router", tiny_model, *flags)
    assert cause in message and "xyzzy" not in message


def test_grpc_health_and_reflection_need_no_key(guarded, ours):
    with secure_channel(guarded.address, ours) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert reply.status == reply.SERVING
        database = ProtoReflectionDescriptorDatabase(channel)
        calls = {"tandem.v1.InferenceService": "Generate", "grpc.health.v1.Health": "Check"}
        for service, method in calls.items():
            assert service in database.get_services()
            assert method in DescriptorPool(database).FindServiceByName(service).methods_by_name


def test_https_needs_a_good_key_except_for_health(guarded, ours):
    connection = https(guarded, ours)

    def ask(path, key=None, **body):
        headers = dict(bearer(key)) if key else {}
        connection.request(
            "POST" if body else "GET", path, json.dumps(body) if body else None, headers
        )
        reply = connection.getresponse()
        return reply.status, reply.read()

    assert ask("/health")[0] == 200
    for key in (None, "wrong"):
        assert [ask(path, key)[0] for path in ("/v1/models", "/metrics", "/nothing")] == [401] * 3
        status, text = ask("/v1/completions", key, prompt="a")
        assert (status, json.loads(text)["error"]["code"]) == (401, "invalid_api_key")
    large = {"prompt": "a", "user": "x" * 300_000, "max_tokens": 400, "logprobs": 20}
    status, text = ask("/v1/completions", KEYS[0], **large, ignore_eos=True, stream=True)
    assert status == 200 and text.endswith(b"data: [DONE]\n\n") and len(text) > 100_000
    assert ask("/v1/models", KEYS[1])[0] == 200


def test_neither_port_speaks_plainly_or_passes_for_another_authoritys(guarded, theirs):
    for channel in (guarded.channel, secure_channel(guarded.address, theirs)):
        call = pb_grpc.InferenceServiceStub(channel).GetModel
        assert code_of(call, pb.GetModelRequest()) == grpc.StatusCode.UNAVAILABLE
    plain = http.client.HTTPConnection(guarded.url.removeprefix("http://"))
    with pytest.raises((OSError, http.client.HTTPException)):
        plain.request("GET", "/health")
        plain.getresponse()
    with pytest.raises(ssl.SSLCertVerificationError):
        https(guarded, theirs).request("GET", "/health")


def test_the_command_line_takes_an_authority_and_a_key(guarded, ours):
    def run(*words):
        command = [
            BIN / "tandem",
            *words,
            "--server",
            guarded.address,
            "--tls-ca",
            ours.certificate,
        ]
        return subprocess.run(command, capture_output=True, errors="replace", timeout=60)

    assert run("generate", "hi", "--max-tokens=2", "--api-key", KEYS[0]).returncode == 0
    assert "an API key is needed" in run("status").stderr


def test_keys_share_no_prefix_but_get_one_answer(guarded):
    message = request("a secret system prompt. " * 4, 4, sampling={"seed": 1})
    replies = [guarded.stub.Generate(message, metadata=bearer(key)) for key in KEYS * 2]
    assert [reply.usage.cached_tokens for reply in replies] == [0, 0, 80, 80]
    assert len(set(map(bits, replies))) == 1


def test_logs_name_requests_and_quote_none(guarded):
    secret = "xyzzy"
    requests = {
        "good-1": request(secret, 3, stopping={"stop_strings": [secret], "ignore_eos": True}),
        "bad-1": request(secret, model=secret),
        "bad-2": request(secret, constraint={"regex": f"({secret}"}),
        f'"{secret}': request(secret, 1),
    }
    for name, message in requests.items():
        code_of(guarded.stub.Generate, message, metadata=[*bearer(KEYS[0]), ("x-request-id", name)])
    code_of(
        guarded.stub.Generate, request("a"), metadata=[*bearer(secret), ("x-request-id", "last")]
    )
    text = eventually(lambda: '"last"' in (text := guarded.log.read_text()) and text)
    assert not any(word in text for word in [secret, *KEYS])
    lines = [json.loads(line) for line in text.splitlines()]
    by_id = {line.get("request_id"): line for line in lines}
    assert by_id["good-1"].items() >= {"code": "OK", "completion_tokens": 3}.items()
    assert [by_id[name]["code"] for name in ("bad-1", "last")] == ["NOT_FOUND", "UNAUTHENTICATED"]


def test_mutual_tls_joins_a_router_and_four_ranks(tiny_model, ours, theirs):
    message = request(list(range(250)) * 2, 20, sampling={"seed": 1}, logprobs={"prompt": True})
    with Worker(tiny_model, ranks=4) as plain, route(tiny_model, [plain]) as router:
        expected = router.generate(message)
    flags = ours.cluster_flags()
    with (
        Worker(tiny_model, *flags, ranks=4) as worker,
        route(tiny_model, [worker], *flags) as router,
    ):
        assert bits(router.generate(message)) == bits(expected)

        def greeting(channel):
            session = worker_grpc.WorkerServiceStub(channel).Session(iter([]))
            try:
                assert next(session).replica.vocab_size == tiny.VOCAB_SIZE
            except grpc.RpcError as error:
                return error.code()
            return grpc.StatusCode.OK

        def connect(*identity):
            name = [("grpc.ssl_target_name_override", "tandem")]
            return greeting(secure_channel(worker.address, ours, *identity, options=name))

        assert connect(*ours.issue("router")) == grpc.StatusCode.OK
        assert connect() == connect(*theirs.issue("tandem")) == grpc.StatusCode.UNAVAILABLE
        assert greeting(worker.channel) == grpc.StatusCode.UNAVAILABLE


def test_a_router_trusts_only_its_own_authoritys_workers(tiny_model, tiny_server, ours, theirs):
    with ExitStack() as stack:
        identities = [
            ours.cluster_flags(),
            ours.cluster_flags("other"),
            theirs.cluster_flags(trusting=ours),
        ]
        workers = [stack.enter_context(Worker(tiny_model, *flags)) for flags in identities]
        router = stack.enter_context(
            Router(tiny_model, [*workers, tiny_server.worker], *identities[0])
        )
        router.generate_all([request("a", 500, stopping={"ignore_eos": True})] * 4)
        states = [replica.state for replica in router.status().replicas]
    assert states == [pb.REPLICA_STATE_READY] + [pb.REPLICA_STATE_UNREACHABLE] * 3


def test_a_rank_with_a_wrong_certificate_or_none_is_turned_away(tiny_model, ours, theirs):
    base = ["--model", tiny_model, "--port", 0, "--device", "cpu", "--threads", 1]
    own = ours.cluster_flags()
    start = lambda *flags, **popen: Program("tandem-worker", *base, *flags, wait=False, **popen)  # noqa: E731
    with start(*own, *rank_flags(0, 2, "127.0.0.1:0"), stderr=subprocess.PIPE) as leader:
        place = rank_flags(1, 2, leader.await_line("leading on "))
        for flags in (theirs.cluster_flags(trusting=ours), theirs.cluster_flags()):
            assert "TLS failed" in failure("tandem-worker", *base[1:], *flags, *place)
        with start(*place) as plain:
            assert any("refused a rank" in line for line in leader.process.stderr)
            plain.kill()
        with start(*own, *place) as follower:
            follower.await_line("following ")
            leader.await_listening()
            leader.process.terminate()
            assert follower.process.wait(60) == 0


def test_certificates_are_found_under_the_home_folder(tiny_model, ours):
    home = ours.certificate.parent
    flags = [str(flag).replace(str(home), "~") for flag in ours.cluster_flags()]
    assert sum("~/" in flag for flag in flags) == 3
    env = {**os.environ, "HOME": str(home)}
    with Program("tandem-worker", "--model", tiny_model, "--port", 0, *flags, env=env) as worker:
        assert worker.address


def test_unusable_files_are_named_at_start(tiny_model, ours, tmp_path):
    certificate, key = ours.issue("first")
    (tmp_path / "empty").write_text("# No key\n")
    cases = {
        "--tls-key: cannot use": ["--tls-cert", certificate, "--tls-key", ours.issue("second")[1]],
        "--tls-cert: cannot use": ["--tls-cert", key, "--tls-key", key],
        "--tls-cert: ": ["--tls-cert", tmp_path / "missing", "--tls-key", key],
        "has no key": ["--api-keys-file", tmp_path / "empty"],
    }
    for message, flags in cases.items():
        assert message in failure("tandem-router", tiny_model, "--workers", "127.0.0.1:1", *flags)
