"""The installed programs, started by the very commands that deploy/ gives them."""

import json
import re
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import yaml

from harness import tiny
from harness.example_cluster import COMPLETION, Cluster, fetch
from harness.helm import CHART, EXAMPLES
from harness.kubelet import image_variables, selects
from harness.network import Namespaces, need, seeing
from harness.protos import ROOT
from harness.server import eventually

SIDES = ("router", "worker")
IPC_LOCK = 1 << 14  # In a set of capabilities.


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder for each image's part of the install, moved after it was made."""
    folder = tmp_path_factory.mktemp("images")
    for side in SIDES:
        subprocess.run([ROOT / "deploy/install", folder / "first", side], check=True)
        (folder / "first").rename(folder / side)
    return folder


def test_each_side_stands_alone_and_the_router_has_no_cuda(installed):
    assert not list((installed / "router").rglob("*_cuda*"))
    programs = list(installed.glob("*/bin/tandem*"))
    assert {"tandem-router", "tandem-worker"} <= {program.name for program in programs}
    for program in programs:
        if program.name != "tandem-ranks":
            paths = re.findall(r"=> (.*)", subprocess.check_output(["ldd", program], text=True))
            assert all(path.startswith((str(installed), "/lib", "/usr/lib")) for path in paths)


@contextmanager
def container(host, image, command, names):
    """`names` maps each DNS name to its hosts."""
    file = image.parent / f"hosts-{host.address}"
    file.write_text("".join(f"{h.address} {name}\n" for name, some in names.items() for h in some))
    file.with_suffix(".conf").write_text("multi on\n")
    env = {"PATH": f"{image}/bin:/usr/bin:/bin"}
    env["RESOLV_HOST_CONF"] = str(file.with_suffix(".conf"))
    with subprocess.Popen([*host.prefix, *seeing({"/etc/hosts": file}), *command], env=env) as it:
        try:
            yield it
        finally:
            it.terminate()
            assert it.wait(60) == 0


def test_the_compose_files_commands_serve(installed, tiny_model):
    services = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]
    with Namespaces() as network, ExitStack() as stack:
        names = {"worker": [network.add_host(), network.add_host()], "router": [network.add_host()]}
        for name, service in services.items():
            dockerfile = (ROOT / service["build"]["dockerfile"]).read_text()
            assert re.search(r"^USER [1-9]", dockerfile, re.MULTILINE)
            command = json.loads(dockerfile.split("ENTRYPOINT")[1])
            for word in service["command"]:
                word = re.sub(r"\$\{MODEL.*}", str(tiny_model), word)
                command.append(re.sub(r"\$\{\w+:-(.*)}", r"\1", word))
            for host in names[name]:
                stack.enter_context(container(host, installed / name, command, names))
        (router,) = names["router"]
        eventually(lambda: '"ready_replicas":2' in fetch(router, "http://127.0.0.1:8000/health"))
        assert "a" * 9 in fetch(router, "http://127.0.0.1:8000/v1/completions", COMPLETION)


@pytest.fixture(scope="module")
def hub_files(tmp_path_factory):
    """A tiny model that splits into 2 stages of 8 ranks, and allows the examples' contexts.

    Its heads do not split over 16 ranks, so the two-host example serves only if it has stages.
    """
    sizes = {"hidden_size": 128, "num_attention_heads": 8, "head_dim": 16, "num_hidden_layers": 2}
    folder = tmp_path_factory.mktemp("hub")
    tiny.save_model(folder, **sizes, max_position_embeddings=1 << 17)
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def check_privileges(pod, may_lock_memory):
    """Of every rank in a pod."""
    ranks = Path(f"/proc/{pod.process.pid}/task/{pod.process.pid}/children").read_text().split()
    assert len(ranks) == int(pod.container["args"][1])
    for rank in ranks:
        lines = Path(f"/proc/{rank}/status").read_text().splitlines()
        status = {name: values for name, *values in map(str.split, lines)}
        assert status["Uid:"] == ["10001"] * 4
        assert int(status["CapPrm:"][0], 16) == (IPC_LOCK if may_lock_memory else 0)
        assert status["CapEff:"] == status["CapPrm:"]


def check_the_dashboard(cluster):
    """Every series that it draws comes from a pod that the ServiceMonitor finds."""
    monitor = cluster.release.spec("ServiceMonitor")
    (endpoint,) = monitor["endpoints"]
    (relabeling,) = endpoint["relabelings"]
    exported = set()
    for name, service in cluster.release.all("Service").items():
        if not selects(monitor["selector"]["matchLabels"], service["metadata"]["labels"]):
            continue
        (port,) = [port for port in service["spec"]["ports"] if port["name"] == endpoint["port"]]
        for pod in cluster.kubelet.names[name]:
            found = {re.sub(r"\W", "_", key): value for key, value in pod.labels.items()}
            value = found[
                relabeling["sourceLabels"][0].removeprefix("__meta_kubernetes_pod_label_")
            ]
            page = cluster.get(pod, port["targetPort"], "/metrics")
            for metric in re.findall(r"^\w+", page, re.MULTILINE):
                exported.add((metric, f'{relabeling["targetLabel"]}="{value}"'))
    dashboard = json.loads((CHART / "dashboards/tandem.json").read_text())
    for panel in dashboard["panels"]:
        for target in panel["targets"]:
            drawn = re.findall(r'(\w+)\{namespace="\$namespace",job="\$job",(.*?)}', target["expr"])
            assert len(drawn) == target["expr"].count("tandem_") > 0
            assert set(drawn) <= exported, panel["title"]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda file: file.stem)
def test_the_charts_pods_serve(example, hub_files, installed, tmp_path):
    images = {side: {"/usr": "/usr", "/opt/tandem": installed / side} for side in SIDES}
    with Cluster(example, hub_files, images, tmp_path) as cluster:
        cluster.launch()
        fingerprint = cluster.fingerprint()
        assert fingerprint.startswith("cuda-" if "gpu" in example.stem else "cpu-")
        routers, workers, drafts = map(cluster.pods, ("router", "worker", "draft"))
        for pod in workers:
            check_privileges(pod, may_lock_memory="two-hosts" in example.stem)
        check_the_dashboard(cluster)
        for draft in drafts:

            def has_drafted(draft=draft):
                assert cluster.ask(routers[0])
                page = cluster.get(draft, "admin", "/metrics")
                return re.search(r"^tandem_passes_total [1-9]", page, re.MULTILINE)

            eventually(has_drafted)
        assert cluster.hub.downloads().count("model.safetensors") == len(workers + drafts)

        # The hub's main branch moves on, and then every pod is replaced.
        cluster.hub.keep_commit()
        cluster.hub.files["chat_template.jinja"] += b" "
        cluster.kubelet.delete(routers)
        cluster.kubelet.delete(workers + drafts)
        cluster.start(cluster.kubelet.pods)
        assert cluster.fingerprint() == fingerprint
        assert cluster.hub.downloads().count("model.safetensors") == len(workers + drafts)


@pytest.mark.slow
def test_the_images_serve(hub_files, installed, tmp_path):
    """Builds them with no engine and no registry.

    A bootstrapped Debian stands in for the base image, and `installed` for the `build` stage.
    """
    storage = ["--root", tmp_path / "store", "--runroot", tmp_path / "run", "--storage-driver=vfs"]
    program = need("buildah", "buildah")

    def buildah(*words):
        return subprocess.check_output([program, *storage, *words], cwd=ROOT, text=True).strip()

    base = buildah("from", "scratch")
    debootstrap = [need("debootstrap", "debootstrap"), "--variant=minbase", "bookworm"]
    subprocess.run([*debootstrap, buildah("mount", base)], check=True)
    buildah("config", "--env", "PATH=/usr/sbin:/usr/bin", base)
    buildah("commit", "--rm", base, "localhost/base")
    images = {}
    for side in SIDES:
        stage = tmp_path / f"{side}-stage"
        shutil.copytree(installed / side, stage / "opt/tandem")
        flags = ["--isolation=chroot", "--pull-never", "--from=localhost/base"]
        flags += [f"--build-context=build={stage}", f"--file=deploy/docker/{side}.Dockerfile"]
        buildah("build", *flags, f"--tag=localhost/{side}", ".")
        container = buildah("from", "--pull-never", f"localhost/{side}")
        config = json.loads(buildah("inspect", container))["OCIv1"]["config"]
        assert dict(entry.split("=") for entry in config["Env"]) == image_variables(side)
        run = ["run", "--isolation=chroot", container]
        assert buildah(*run, "id", "-u") == "10001"
        assert buildah(*run, *config["Entrypoint"], "--version").startswith("Tandem ")
        libraries = buildah(*run, "ldconfig", "--print-cache")
        assert (
            ("libibverbs.so.1" in libraries) == ("libmlx5.so.1" in libraries) == (side == "worker")
        )
        root = buildah("mount", container)
        images[side] = {path: root + path for path in ("/usr", "/opt/tandem")}
    with Cluster(CHART / "examples/glm-5.2-two-hosts.yaml", hub_files, images, tmp_path) as cluster:
        cluster.launch()
        assert cluster.fingerprint()
        for pod in cluster.pods("worker"):
            check_privileges(pod, may_lock_memory=True)
