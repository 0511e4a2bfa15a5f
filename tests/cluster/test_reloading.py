"""Keys and certificates that change under running programs."""

import http.client
import shutil
import ssl
import subprocess
import tempfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import grpc
import pytest

from harness.certificates import Authority
from harness.protos import pb, pb_grpc
from harness.server import Router, Worker, eventually, request


class Secret:
    """A folder that changes as a Kubernetes Secret's does: all at once, by swapping a link."""

    def __init__(self, folder):
        self.folder, self.path = folder, folder / "current"

    def update(self, **files):
        version = Path(tempfile.mkdtemp(dir=self.folder))
        for name, file in files.items():
            shutil.copy(file, version / name)
        (self.folder / "next").symlink_to(version)
        (self.folder / "next").replace(self.path)

    def flags(self, prefix):
        return [f"{prefix}{file.name}={file}" for file in self.path.iterdir()]


class Log:
    """A program's standard error."""

    def __init__(self, path):
        self.path, self.file = path, path.open("a")

    @contextmanager
    def gaining(self, *words):
        """After the block, waits for a new line that has all the words."""
        known = len(self.path.read_text())
        yield
        eventually(
            lambda: any(
                all(word in line for word in words)
                for line in self.path.read_text()[known:].splitlines()
            )
        )

    def reloading(self):
        return self.gaining("] reloaded ")

    def refusing(self, cause):
        return self.gaining("the old contents stay in force", cause)


@pytest.fixture
def log(tmp_path):
    log = Log(tmp_path / "log")
    with log.file:
        yield log


@pytest.fixture
def old(tmp_path):
    return Authority(tmp_path / "old")


@pytest.fixture
def new(tmp_path):
    return Authority(tmp_path / "new")


def identity(authority, host="tandem"):
    return dict(zip(("cert", "key"), authority.issue(host), strict=True))


def test_keys_follow_their_file(tiny_model, tiny_server, tmp_path, log):
    file = tmp_path / "keys"
    file.write_text("alice\nbob\n")
    with Router(
        tiny_model, [tiny_server.worker], "--api-keys-file", file, stderr=log.file
    ) as router:

        def admitted():
            def admits(key):
                header = [("authorization", f"Bearer {key}")] if key else []
                call = router.stub.GetModel.future(pb.GetModelRequest(), metadata=header)
                assert call.code() in (grpc.StatusCode.OK, grpc.StatusCode.UNAUTHENTICATED)
                return call.code() == grpc.StatusCode.OK

            return [key for key in ("", "alice", "bob", "carol") if admits(key)]

        assert admitted() == ["alice", "bob"]
        with log.reloading():
            file.write_text("bob\ncarol\n")
        assert admitted() == ["bob", "carol"]
        for cause, spoil in {
            "line 2: there is more than one word": lambda: file.write_text("alice\nname xyzzy\n"),
            "has no key": lambda: file.write_text(""),
            "cannot read": file.unlink,
        }.items():
            with log.refusing(cause):
                spoil()
            assert admitted() == ["bob", "carol"]
        with log.reloading():
            file.write_text("alice\n")
        assert admitted() == ["alice"]
    text = log.path.read_text()
    assert text.count("stay in force") == 3
    assert not any(key in text for key in ("alice", "carol", "xyzzy"))


def https(router, authority):
    context = ssl.create_default_context(cafile=authority.certificate)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return closing(http.client.HTTPSConnection(router.url.split("//")[1], context=context))


def answers_https(connection):
    try:
        connection.request("GET", "/v1/models")
    except ssl.SSLCertVerificationError:
        return False
    return bool(connection.getresponse().read())


def channel(router, authority):
    credentials = grpc.ssl_channel_credentials(authority.certificate.read_bytes())
    return grpc.secure_channel(router.address, credentials, [("grpc.use_local_subchannel_pool", 1)])


def answers_grpc(channel):
    call = pb_grpc.InferenceServiceStub(channel).GetModel.future(pb.GetModelRequest())
    return call.code() == grpc.StatusCode.OK


def signer(router, *authorities):
    """The one whose clients can open new connections, which must be the same on both ports."""
    trusted = []
    for authority in authorities:
        with https(router, authority) as web, channel(router, authority) as rpc:
            assert (answers := answers_https(web)) == answers_grpc(rpc)
        trusted += [authority] if answers else []
    (one,) = trusted
    return one


def dated(files, start, end):
    """The same certificate, signed by itself for other dates."""
    certificate = files["cert"].with_name(f"{start}.crt")
    command = ["openssl", "x509", "-in", files["cert"], "-key", files["key"], "-out", certificate]
    dates = ["-not_before", f"{start}0101000000Z", "-not_after", f"{end}0101000000Z"]
    subprocess.run([*command, *dates], check=True)
    return {**files, "cert": certificate}


def test_both_ports_take_a_new_certificate(tiny_model, tiny_server, tmp_path, log, old, new):
    secret, first, second = Secret(tmp_path), identity(old), identity(new)
    secret.update(**first)
    (tmp_path / "half").write_text(second["cert"].read_text()[:300])
    with (
        Router(tiny_model, [tiny_server.worker], *secret.flags("--tls-"), stderr=log.file) as it,
        https(it, old) as web,
        channel(it, old) as rpc,
    ):
        assert answers_https(web) and answers_grpc(rpc)
        for cause, files in {
            "--tls-key: cannot use": {**first, "cert": second["cert"]},
            "--tls-cert: cannot use": {**second, "cert": tmp_path / "half"},
            "has expired": dated(second, 2001, 2002),
            "is not yet valid": dated(second, 2201, 2202),
        }.items():
            with log.refusing(cause):
                secret.update(**files)
            assert signer(it, old, new) is old
        with log.reloading():
            secret.update(**second)
        assert signer(it, old, new) is new
        # These clients trust only the old authority, so their connections have stayed open.
        assert answers_https(web) and answers_grpc(rpc)


def test_a_cluster_moves_to_another_authority(tiny_model, tmp_path, log, old, new):
    first, second = {**identity(old), "ca": old.certificate}, identity(new)
    second["ca"] = new.certificate
    (tmp_path / "of-router").mkdir()
    of_worker, of_router = Secret(tmp_path), Secret(tmp_path / "of-router")
    of_worker.update(**first)
    with ExitStack() as stack:
        flags = ["--threads", 1, *of_worker.flags("--cluster-")]
        worker = stack.enter_context(
            Worker(tiny_model, *flags, launch=lambda _: {"stderr": log.file})
        )

        def router(*flags):
            return stack.enter_context(Router(tiny_model, [worker], *flags))

        def serves(router):
            return router.generate(request("a", 2)).usage.prompt_tokens == 1

        for cause, files in {
            "is not signed by a valid authority of --cluster-ca": {**first, "ca": new.certificate},
            "does not name DNS:tandem": {**second, **identity(new, "other")},
            "--cluster-ca: cannot use": {**second, "ca": second["key"]},
        }.items():
            with log.refusing(cause):
                of_worker.update(**files)
        early = router(*old.cluster_flags())
        assert serves(early)

        with log.reloading():
            of_worker.update(**second)
        # It accepts the worker's new certificate, so only its own can keep it out.
        (tmp_path / "both").write_text(old.certificate.read_text() + new.certificate.read_text())
        of_router.update(**{**first, "ca": tmp_path / "both"})
        late = router(*of_router.flags("--cluster-"), "--replica-wait-seconds", 1)
        assert late.refusal(request("a", 2))[0] == grpc.StatusCode.UNAVAILABLE
        of_router.update(**second)
        eventually(lambda: late.model().ready_replicas == 1)
        assert serves(late) and serves(early)
