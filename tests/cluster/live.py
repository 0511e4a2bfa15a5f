"""A cluster that takes updates, and what its tests share."""

from contextlib import ExitStack, contextmanager

import grpc
import pytest

from cluster.versions import save_adapter, save_weights
from harness.protos import pb
from harness.server import Worker, bits, eventually, route, serve
from harness.web import send

Code = grpc.StatusCode
READY, REFUSED = pb.REPLICA_STATE_READY, pb.REPLICA_STATE_REFUSED
LONG = 1200  # Tokens of a stream that flow control holds up.
MESSAGE = [{"role": "user", "content": "Hi"}]


def same(reply, expected):
    return (bits(reply), reply.fingerprint) == (bits(expected), expected.fingerprint)


SHAPES = [{}, {"ranks": 2}, {"stages": 2}]


@contextmanager
def cluster(model, root, replicas=1, *router_flags, **shape):
    """A router that takes updates. `start_worker` starts one more, and `start_router` too."""
    with ExitStack() as stack:

        def start_worker(*flags, model=model, **options):
            flags = flags or ("--updates-dir", root)
            worker = Worker(model, "--threads", 1, *flags, **shape, **options)
            return stack.enter_context(worker)

        def start_router(*flags):
            return stack.enter_context(route(model, workers, *flags))

        workers = [start_worker() for _ in range(replicas)]
        router = start_router("--updates-dir", root, *router_flags)
        router.workers, router.start_worker = workers, start_worker
        router.start_router = start_router
        yield router


def post(router, path, body=None, headers=None):
    with send(router, path, body, headers, "POST") as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def await_updating(router):
    def is_updating():
        with send(router, "/metrics") as connection:
            return b"\ntandem_updating 1\n" in connection.getresponse().read()

    eventually(is_updating)


def kill_the_busy_one(router):
    (busy,) = [at for at, one in enumerate(router.status().replicas) if one.running_requests]
    router.workers[busy].kill()


@pytest.fixture(scope="module")
def root(tiny_model, tmp_path_factory):
    """The folder that updates may read, with the adapters a and b and the weights v1 and v2."""
    folder = tmp_path_factory.mktemp("updates")
    for name in ("a", "b"):
        save_adapter(tiny_model, folder / name)
    for name in ("v1", "v2"):
        save_weights(tiny_model, folder / name)
    return folder


@pytest.fixture(scope="module")
def fresh(tiny_model, root):
    """The answer of a server that was started with some weights, and with a and b."""
    with ExitStack() as stack:
        modules = ["--lora-modules", f"a={root / 'a'}", f"b={root / 'b'}"]
        models = {"": tiny_model, "v1": root / "v1", "v2": root / "v2"}
        routers = {
            name: stack.enter_context(serve(model, "--threads", 1, *modules))
            for name, model in models.items()
        }

        def answer(message, weights=""):
            return routers[weights].generate(message)

        answer.router = routers[""]
        yield answer


@pytest.fixture(scope="module")
def shared(tiny_model, root):
    """For tests that leave it as it was."""
    with cluster(tiny_model, root) as router:
        yield router
