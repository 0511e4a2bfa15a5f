"""One of the chart's examples, running in network namespaces."""

import functools
import json
import shutil
import ssl
import time
import urllib.request as web
from contextlib import ExitStack

import yaml

from cli.mock_hub import MockHub
from harness import cuda
from harness.certificates import Authority
from harness.helm import Release, environment
from harness.kubelet import Kubelet, selects
from harness.network import Namespaces
from harness.server import eventually

COMPLETION = {"prompt": "a" * 9, "max_tokens": 9, "logit_bias": {"97": 50}, "speculate": True}


def fetch(host, url, body=None, key="", authority=None):
    """What `host` gets, or nothing if it fails."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if authority:
        context.load_verify_locations(authority.certificate)
    opener = web.build_opener(web.ProxyHandler({}), web.HTTPSHandler(context=context))
    data = json.dumps(body).encode() if body else None
    call = web.Request(url, data, {"Authorization": f"Bearer {key}"})
    try:
        with host.entered(), opener.open(call, timeout=60) as reply:
            return reply.read().decode()
    except OSError:
        return ""


def make_secrets(folder):
    authority = Authority(folder)
    for secret, host in [("public", "public"), ("inner", "tandem")]:
        (folder / secret).mkdir()
        files = [*authority.issue(host), authority.certificate]
        for file, name in zip(files, ["tls.crt", "tls.key", "ca.crt"], strict=True):
            shutil.copyfile(file, folder / secret / name)
    for secret, key in [("keys", "sesame"), ("admins", "admin")]:
        (folder / secret).mkdir()
        (folder / secret / "keys").write_text(f"{key}\n")
    return authority


def without_gpus(example, hub):
    """The values that let an example's workers run on this machine."""
    env = {"TANDEM_THREADS": 1, "TANDEM_STALL_SECONDS": 600, "TANDEM_RANK_TIMEOUT_SECONDS": 60}
    if example.stem == "cpu":
        draft = {"model": hub.name, "revision": hub.commit, "env": env}
        return {"workers": {"env": env}, "draft": draft}
    if example.stem == "glm-5.2-two-hosts":
        # The stand-in for NCCL does not reach across network namespaces.
        return {"workers": {"env": env, "device": "cpu", "rdma": True}}
    toolchain = environment("build", "deploy/environment.yml")
    folders = {"testlib": cuda.BUILD / "testlib", "lib": toolchain / "lib"}
    workers = {
        "env": {**env, "TANDEM_CUDA_MODULE": "/emulator/testlib/libtandem_cuda_emulated.so"},
        "volumes": [{"name": name, "hostPath": {"path": str(at)}} for name, at in folders.items()],
        "volumeMounts": [{"name": name, "mountPath": f"/emulator/{name}"} for name in folders],
    }
    return {"workers": workers}


class Cluster(ExitStack):
    """An example's pods, with TLS and keys, and a hub that has a tiny model under its name.

    `images` is as for Kubelet.
    """

    def __init__(self, example, hub_files, images, folder):
        super().__init__()
        self.hub = MockHub(hub_files, yaml.safe_load(example.read_text())["model"])
        self.example, self.images, self.folder = example, images, folder
        self.authority = make_secrets(folder / "secrets")

    def launch(self):
        network = self.enter_context(Namespaces())
        self.outside = network.add_host()
        with self.outside.entered():
            self.enter_context(self.hub.running(host=self.outside.address))
        values = {
            "revision": self.hub.commit,
            "env": {"HF_ENDPOINT": self.hub.url},
            "secrets": {
                "tls": "public",
                "cluster": "inner",
                "apiKeys": "keys",
                "adminKeys": "admins",
            },
            "router": {"flags": ["--updates-dir=/updates"]},
            "serviceMonitor": {"enabled": True},
            **without_gpus(self.example, self.hub),
        }
        self.release = Release(values, self.example)
        self.kubelet = self.enter_context(
            Kubelet(self.release, network, self.folder, self.images, self.authority.folder)
        )
        self.start(self.kubelet.pods)

    def pods(self, component):
        selector = {"app.kubernetes.io/component": component}
        return [pod for pod in self.kubelet.pods if selects(selector, pod.labels)]

    def get(self, pod, port, path):
        return fetch(self.outside, f"http://{pod.host.address}:{pod.port(port)}{path}")

    def start(self, pods):
        """Returns once every pod of the release passes its three probes."""

        def passes(pod, kind):
            assert pod.process.poll() is None, f"{pod.name} has exited"
            time.sleep(0.02)
            return self.get(pod, **pod.container[f"{kind}Probe"]["httpGet"])

        for pod in pods:
            self.kubelet.start(pod)
        for pod in self.kubelet.pods:
            for kind in ("startup", "readiness", "liveness"):
                eventually(functools.partial(passes, pod, kind))

    def ask(self, router, path="/v1/completions", body=COMPLETION, key="sesame"):
        url = f"https://127.0.0.1:{router.port('http')}{path}"
        return json.loads(fetch(router.host, url, body, key, self.authority) or "null")

    def fingerprint(self):
        """The one under which every router answers, once all have found every replica."""
        ready = f"tandem_ready_replicas {self.release.spec('LeaderWorkerSet')['replicas']}\n"
        found = set()
        for router in self.kubelet.names["llm"]:
            eventually(lambda router=router: ready in self.get(router, "admin", "/metrics"))
            assert self.ask(router, key="wrong") is None
            assert self.ask(router, key="admin")
            reply = self.ask(router)
            assert (reply["model"], reply["choices"][0]["text"]) == (self.hub.name, "a" * 9)
            found.add(reply["system_fingerprint"])
        (one,) = found
        return one
