"""Who may change what a cluster serves, and from which folder."""

import os
import shutil
import subprocess
import threading

from cluster.live import Code, cluster, post
from cluster.versions import (
    LOAD,
    UNLOAD,
    UPDATE,
    failure,
    load,
)
from harness.protos import pb, pb_grpc, worker_grpc, worker_pb
from harness.server import BIN, TIMEOUT, Program, eventually, route
from harness.web import COMPLETIONS, call


def test_updates_are_off_unless_routers_and_workers_have_a_folder(tiny_model, root, fresh):
    for path in (LOAD, UNLOAD, UPDATE, "/pause", "/resume"):
        code, text = post(fresh.router, path, {"lora_name": "a"})
        assert code == 404 and "--updates-dir" in text
    assert failure(load, fresh.router, "x", root / "a")[0] == Code.FAILED_PRECONDITION
    with route(tiny_model, [fresh.router.worker], "--updates-dir", root) as router:
        assert "was started without --updates-dir" in failure(load, router, "x", root / "a")[1]


def test_no_path_or_link_leads_out_of_the_folder(tiny_model, root, tmp_path):
    inside = tmp_path / "in"
    outside = shutil.copytree(root / "a", tmp_path / "in-name-only")
    shutil.copytree(root / "a", inside / "plain")
    (inside / "latest").symlink_to("plain")
    (inside / "link").symlink_to(outside)
    (inside / "dangling").symlink_to(tmp_path / "none")
    for file in outside.iterdir():
        copy = shutil.copytree(outside, inside / file.name)
        (copy / file.name).unlink()
        (copy / file.name).symlink_to(file)
    paths = [outside, tmp_path / "none", inside / ".." / outside.name, inside / "link"]
    paths += [inside / "none" / ".." / "link"]
    paths += [inside / file.name for file in outside.iterdir()]

    # The second router cannot see the workers' folder, so it leaves links to them.
    unseen = tmp_path / "unseen"
    with cluster(tiny_model, inside) as router:
        blind = router.start_router("--updates-dir", unseen)
        calls = [(router, path) for path in (*paths, inside / "link" / ".." / outside.name)]
        calls += [(blind, str(path).replace(f"{inside}/", f"{unseen}/")) for path in paths]
        for caller, path in calls:
            assert failure(load, caller, "x", path)[0] == Code.PERMISSION_DENIED, path
            message = pb.UpdateWeightsRequest(path=str(path))
            assert failure(caller.stub.UpdateWeights, message)[0] == Code.PERMISSION_DENIED, path
        assert failure(load, router, "x", inside / "dangling")[0] == Code.NOT_FOUND
        assert load(router, "x", inside / "latest") == load(blind, "y", unseen / "latest")


def test_a_worker_keeps_to_its_folder_whatever_a_router_sends(shared, root, tmp_path):
    outside = shutil.copytree(root / "a", tmp_path / "a")
    paths = [str(outside), os.path.relpath(outside, root), "a/../..", str(tmp_path / "none")]
    versions = [{"id": at + 1, "path": path.encode()} for at, path in enumerate(paths)]
    wanted = worker_pb.SessionRequest(
        orders=[{"wanted": {"adapters": versions, "checks": versions}}]
    )
    answered = threading.Event()

    def orders():
        yield wanted
        answered.wait(TIMEOUT)

    session = worker_grpc.WorkerServiceStub(shared.worker.channel).Session(orders(), TIMEOUT)
    holdings = next(one.holdings for one in session if len(one.holdings.adapters) >= len(paths))
    answered.set()
    session.cancel()
    results = [*holdings.adapters, *holdings.weights]
    codes = [one.code for one in results if 0 < one.version.id <= len(paths)]
    assert codes == [Code.PERMISSION_DENIED.value[0]] * 2 * len(paths)


def test_with_keys_only_an_administrator_may_update(tiny_model, root, shared, tmp_path):
    for name in ("user", "admin"):
        (tmp_path / name).write_text(f"{name}-key\n")
    flags = ["--model", tiny_model, "--workers", shared.worker.address, "--updates-dir", root]
    flags += ["--port", "0", "--http-port", "0"]
    users, admins = (
        ["--api-keys-file", tmp_path / "user"],
        ["--admin-keys-file", tmp_path / "admin"],
    )
    refused = subprocess.run(
        [BIN / "tandem-router", *flags, *users], capture_output=True, text=True, timeout=TIMEOUT
    )
    assert refused.returncode == 1 and "--admin-keys-file" in refused.stderr

    for keys, stranger in ((users + admins, 401), (admins, 403)):
        with Program("tandem-router", *flags, *keys) as router:
            admin, user = ({"Authorization": f"Bearer {who}-key"} for who in ("admin", "user"))
            eventually(lambda admin=admin: post(router, "/resume", None, admin)[0] == 200)
            for path in (LOAD, UNLOAD, UPDATE, "/pause", "/resume"):
                assert (post(router, path)[0], post(router, path, None, user)[0]) == (stranger, 403)
            stub = pb_grpc.InferenceServiceStub(router.channel)
            as_user = [("authorization", "Bearer user-key")]
            code, _ = failure(stub.Pause, pb.PauseRequest(), metadata=as_user)
            assert code == Code.PERMISSION_DENIED
            assert stub.Post(pb.PostRequest(path="/pause"), metadata=as_user).status_code == 403
            for headers in (admin, user):
                call(router, COMPLETIONS, {"prompt": "a", "max_tokens": 1}, headers=headers)
