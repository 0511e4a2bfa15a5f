"""The installed programs, started by the very commands that deploy/ gives them."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import yaml

from harness.certificates import Authority
from harness.kubernetes import Kubernetes
from harness.network import Namespaces, seeing
from harness.protos import ROOT
from harness.server import eventually

FETCH = """
import ssl, sys, urllib.request as web
url, body, key, authority = sys.argv[1:]
tls = web.HTTPSHandler(context=ssl.create_default_context(cafile=authority or None))
tls._context.verify_flags &= ~ssl.VERIFY_X509_STRICT
call = web.Request(url, body.encode() or None, {"Authorization": "Bearer " + key})
sys.stdout.buffer.write(web.build_opener(web.ProxyHandler({}), tls).open(call, timeout=30).read())
"""
COMPLETION = {"prompt": "a" * 9, "max_tokens": 9, "logit_bias": {"97": 50}, "speculate": True}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder for each image's part of the install, moved after it was made."""
    folder = tmp_path_factory.mktemp("images")
    for side in ("router", "worker"):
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


def fetch(host, url, body=None, key="", authority=""):
    """Nothing if it fails."""
    command = [*host.prefix, sys.executable, "-c", FETCH, url, json.dumps(body) if body else ""]
    return subprocess.run([*command, key, authority], capture_output=True, text=True).stdout


@contextmanager
def container(host, image, command, names, env=None):
    """`names` maps each DNS name to its hosts."""
    file = image.parent / f"hosts-{host.address}"
    file.write_text("".join(f"{h.address} {name}\n" for name, some in names.items() for h in some))
    file.with_suffix(".conf").write_text("multi on\n")
    env = {"PATH": f"{image}/bin:/usr/bin:/bin", **(env or {})}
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


@contextmanager
def pod(spec, host, image, names, secrets, env=None):
    """As a kubelet would run it, except that secrets lie under `secrets`, not at their mounts."""
    (it,) = spec["containers"]
    env = {**(env or {}), **{entry["name"]: entry["value"] for entry in it["env"]}}
    volumes = {volume["name"]: volume.get("secret") for volume in spec["volumes"]}
    command = [
        re.sub(r"\$\((\w+)\)", lambda m: env[m[1]], word) for word in it["command"] + it["args"]
    ]
    for mount in it["volumeMounts"]:
        if secret := volumes[mount["name"]]:
            folder = f"={secrets / secret['secretName']}/"
            command = [word.replace(f"={mount['mountPath']}/", folder) for word in command]
    assert spec["securityContext"]["runAsNonRoot"]
    ports = {port["name"]: port["containerPort"] for port in it["ports"]}
    probes = [it[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")]
    assert len({probe["path"] for probe in probes}) == 3
    urls = [f"http://{host.address}:{ports[probe['port']]}{probe['path']}" for probe in probes]
    with container(host, image, command, names, env):
        yield lambda: all(fetch(host, url) for url in urls)


def make_secrets(folder):
    authority = Authority(folder)
    for secret, host in [("public", "public"), ("inner", "tandem")]:
        (folder / secret).mkdir()
        files = [*authority.issue(host), authority.certificate]
        for file, name in zip(files, ["tls.crt", "tls.key", "ca.crt"], strict=True):
            shutil.copy(file, folder / secret / name)
    (folder / "keys").mkdir()
    (folder / "keys/keys").write_text("sesame\n")
    return authority


@pytest.mark.slow
def test_the_chart_installs_and_its_pods_serve(installed, tiny_model, tmp_path):
    definition = os.environ.get("LEADER_WORKER_SET_CRD")
    if not definition:
        pytest.skip("set LEADER_WORKER_SET_CRD to that project's CustomResourceDefinition file")
    flags = ["--threads=1", "--device=cpu"]
    values = {
        "model": str(tiny_model),
        "secrets": {"tls": "public", "cluster": "inner", "apiKeys": "keys"},
        "workers": {"hosts": 2, "ranksPerHost": 2, "flags": flags},
        "draft": {"model": str(tiny_model), "flags": flags},
    }
    group = "apis/leaderworkerset.x-k8s.io/v1"
    with Kubernetes(tmp_path / "kubernetes") as cluster:
        cluster.launch()
        cluster.call(
            "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", Path(definition).read_bytes()
        )
        eventually(lambda: cluster.answers(f"/{group}"))
        cluster.install("defaults", {})
        cluster.install("full", values)
        deployments = cluster.objects("apis/apps/v1", "deployments")
        workers = cluster.objects(group, "leaderworkersets")["full-workers"]["leaderWorkerTemplate"]
        services = cluster.objects("api/v1", "services")
        assert len(cluster.objects("apis/policy/v1", "poddisruptionbudgets")) == 4
        assert len(cluster.objects("apis/networking.k8s.io/v1", "networkpolicies")) == 6

    authority = make_secrets(tmp_path / "secrets")
    with Namespaces() as network, ExitStack() as stack:
        pods = [(network.add_host(), workers["workerTemplate"], i) for i in range(workers["size"])]
        pods += [
            (network.add_host(), deployments[f"full-{n}"]["template"], None)
            for n in ("draft", "router")
        ]
        names = {"leader": [pods[0][0]]}
        for host, template, index in pods:
            labels = {
                **template["metadata"]["labels"],
                "leaderworkerset.sigs.k8s.io/worker-index": str(index),
            }
            for name, service in services.items():
                if service.get("selector") and service["selector"].items() <= labels.items():
                    names.setdefault(name, []).append(host)
        probes = []
        for host, template, index in pods:
            image = template["spec"]["containers"][0]["image"].split(":")[0].removeprefix("tandem-")
            env = {"LWS_WORKER_INDEX": str(index), "LWS_LEADER_ADDRESS": "leader"}
            running = pod(template["spec"], host, installed / image, names, authority.folder, env)
            probes.append(stack.enter_context(running))
        eventually(lambda: all(probe() for probe in probes))
        (router,) = names["full"]
        ask = [router, "https://127.0.0.1:8000/v1/completions", COMPLETION]
        assert not fetch(*ask, "wrong", authority.certificate)
        reply = json.loads(fetch(*ask, "sesame", authority.certificate))
        assert reply["choices"][0]["text"] == "a" * 9
        draft = f"http://{names['full-draft'][0].address}:9090/metrics"
        eventually(
            lambda: (
                fetch(*ask, "sesame", authority.certificate)
                and re.search(r"^tandem_passes_total [1-9]", fetch(router, draft), re.MULTILINE)
            )
        )
