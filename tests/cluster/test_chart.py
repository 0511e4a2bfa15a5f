"""What the Helm chart renders, and what it refuses. test_deployment.py runs its pods."""

import json
import os
import re
from pathlib import Path
from urllib.error import HTTPError

import pytest
import yaml

from harness.helm import CHART, COMMIT, EXAMPLES, Release, helm
from harness.kubelet import image_variables
from harness.kubernetes import Kubernetes
from harness.protos import ROOT
from harness.server import eventually

PINNED = {"revision": COMMIT}
DRAFT = {"model": "acme/small", "revision": "d1" * 20}
ZONE = "topology.kubernetes.io/zone"
IN_A_ZONE = {"matchExpressions": [{"key": ZONE, "operator": "Exists"}]}
POD_FIELDS = {
    "affinity": {
        "nodeAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [IN_A_ZONE]}
        }
    },
    "nodeSelector": {"pool": "1"},
    "priorityClassName": "high",
    "runtimeClassName": "nvidia",
    "serviceAccountName": "reader",
    "tolerations": [{"operator": "Exists"}],
    "topologySpreadConstraints": [
        {"maxSkew": 1, "topologyKey": ZONE, "whenUnsatisfiable": "ScheduleAnyway"}
    ],
}
NODE_NAME = {"fieldRef": {"fieldPath": "spec.nodeName"}}
POD_VALUES = {
    **POD_FIELDS,
    "env": {"BOTH": "own: 'a' # b", "NUMBER": 1 << 20, "NODE": {"valueFrom": NODE_NAME}},
    "podAnnotations": {"k8s.v1.cni.cncf.io/networks": '[{"name": "rdma"}]'},
    "podLabels": {"team": "7", "app.kubernetes.io/name": "other"},
    "volumes": [{"name": "extra", "configMap": {"name": "extra"}}],
    "volumeMounts": [{"name": "extra", "mountPath": "/extra"}],
}
EVERYTHING = {
    **PINNED,
    "imagePullSecrets": [{"name": "registry"}],
    "env": {"BOTH": "shared", "SHARED": True},
    "secrets": {"tls": "a", "cluster": "b", "apiKeys": "c", "huggingFace": "hub"},
    "router": POD_VALUES,
    "workers": POD_VALUES,
    "draft": {**POD_VALUES, **DRAFT},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "dashboard": {"enabled": True},
}


def test_every_setting_reaches_every_kind_of_pod():
    release = Release(EVERYTHING)
    assert list(release.templates()) == ["router", "workers", "draft"]
    for key, template in release.templates().items():
        spec, container = template["spec"], release.container(key)
        assert {field: spec[field] for field in POD_FIELDS} == POD_FIELDS
        assert spec["imagePullSecrets"] == [{"name": "registry"}]
        assert template["metadata"]["annotations"] == POD_VALUES["podAnnotations"]
        labels = template["metadata"]["labels"]
        assert (labels["team"], labels["app.kubernetes.io/name"]) == ("7", "tandem")
        assert POD_VALUES["volumes"][0] in spec["volumes"]
        assert POD_VALUES["volumeMounts"][0] in container["volumeMounts"]
        assert {v["name"]: v.get("value") or v["valueFrom"] for v in container["env"]} == {
            "BOTH": "own: 'a' # b",
            "HF_TOKEN": {"secretKeyRef": {"name": "hub", "key": "token"}},
            "NODE": NODE_NAME,
            "NUMBER": "1048576",
            "SHARED": "true",
            "TANDEM_ADMIN_PORT": "9090",
        }
        assert f"--revision={DRAFT['revision'] if key == 'draft' else COMMIT}" in container["args"]
    assert release.all("ServiceMonitor")["llm"]["metadata"]["labels"]["release"] == "prometheus"
    dashboard = release.all("ConfigMap")["llm-dashboard"]
    assert dashboard["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert dashboard["data"] == {"tandem.json": (CHART / "dashboards/tandem.json").read_text()}


@pytest.mark.parametrize(
    ("workers", "limits", "locks_memory"),
    [
        ({}, {"nvidia.com/gpu": 1}, False),
        ({"ranksPerHost": 8}, {"nvidia.com/gpu": 8}, False),
        ({"hosts": 2, "ranksPerHost": 8}, {"nvidia.com/gpu": 8}, True),
        ({"hosts": 2, "rdma": False, "gpuResource": "acme/gpu"}, {"acme/gpu": 1}, False),
        (
            {"rdma": True, "resources": {"limits": {"rdma/ib": 1}}},
            {"nvidia.com/gpu": 1, "rdma/ib": 1},
            True,
        ),
        ({"hosts": 2, "device": "cpu"}, None, False),
    ],
)
def test_a_pod_asks_for_what_its_ranks_need(workers, limits, locks_memory):
    container = Release({**PINNED, "workers": workers}).container("workers")
    assert container["resources"].get("limits") == limits
    assert f"--device={'cuda' if limits else 'cpu'}" in container["args"]
    capabilities = container["securityContext"]["capabilities"]
    assert ("IPC_LOCK" in capabilities.get("add", [])) == locks_memory


@pytest.mark.parametrize(
    ("workers", "stages", "ranks_per_stage"),
    [
        ({}, 1, 1),
        ({"hosts": 2, "ranksPerHost": 8}, 1, 16),
        ({"hosts": 4, "ranksPerHost": 8, "stages": 2}, 2, 16),
        ({"ranksPerHost": 6, "stages": 3}, 3, 2),
    ],
)
def test_stages_share_a_replicas_ranks(workers, stages, ranks_per_stage):
    arguments = Release({**PINNED, "workers": workers}).container("workers")["args"]
    assert f"--pipeline-parallel={stages}" in arguments
    assert f"--tensor-parallel={ranks_per_stage}" in arguments


def test_the_two_host_example_is_one_group_that_routers_wait_for():
    release = Release(PINNED, CHART / "examples/glm-5.2-two-hosts.yaml")
    container = release.container("workers")
    assert release.group()["size"] == 2
    assert {"--pipeline-parallel=2", "--tensor-parallel=8"} <= set(container["args"])
    assert "--device=cuda" in container["args"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 8}
    assert "IPC_LOCK" in container["securityContext"]["capabilities"]["add"]
    probe = container["startupProbe"]
    loading = probe["periodSeconds"] * probe["failureThreshold"]
    assert release.spec("Deployment")["progressDeadlineSeconds"] > loading == 4 * 3600


def test_the_documented_install_renders():
    page = (ROOT / "docs/deployment.md").read_text()
    (site,) = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    (example,) = re.findall(r"^helm install llm deploy/helm .*-f (\S+) -f site.yaml", page, re.M)
    release = Release(yaml.safe_load(site.replace("COMMIT", COMMIT)), ROOT / example)
    assert release.container("workers")["resources"]["limits"] == {
        "nvidia.com/gpu": 8,
        "rdma/ib": 1,
    }
    (claim,) = release.group()["volumeClaimTemplates"]
    assert claim["spec"]["storageClassName"] == "fast-disks"
    assert claim["spec"]["resources"] == {"requests": {"storage": "1Ti"}}
    for kind, name in re.findall(r"-n tandem .* (deployment|service)/(\S+)", page):
        assert name in release.all(kind.title())


def test_the_worker_image_looks_where_gke_mounts_the_driver():
    assert "/usr/local/nvidia/lib64" in image_variables("worker")["LD_LIBRARY_PATH"].split(":")


def test_one_claim_takes_the_place_of_each_pods_own():
    release = Release({"model": "/models/own", "modelClaim": "shared", "draft": DRAFT})
    assert "volumeClaimTemplates" not in {**release.group(), **release.spec("StatefulSet")}
    volume = {"name": "models", "persistentVolumeClaim": {"claimName": "shared"}}
    assert all(volume in template["spec"]["volumes"] for template in release.templates().values())


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"revision": ""}, 'revision is "", but must be a commit'),
        ({"model": "acme/x:Q4_0", "revision": "v2"}, "ls-remote https://huggingface.co/acme/x v2"),
        ({"draft": {"model": "acme/small"}}, "draft.revision is"),
        ({"model": "/data/own"}, "revision is for hub models"),
        ({"model": "/models/own", "revision": ""}, "in modelClaim"),
        ({"router": {"flags": ["--revision=main"]}}, "router.flags has --revision"),
        ({"workers": {"flags": ["--device", "cpu"]}}, "set workers.device instead"),
        (
            {"workers": {"ranksPerHost": 8, "resources": {"limits": {"nvidia.com/gpu": 1}}}},
            "has 1 of nvidia.com/gpu, but each of a pod's 8 ranks needs one",
        ),
        ({"workers": {"flags": ["--pipeline-parallel=2"]}}, "set workers.stages instead"),
        (
            {"workers": {"hosts": 2, "ranksPerHost": 8, "stages": 3}},
            "workers.stages is 3, but must divide workers.hosts * workers.ranksPerHost",
        ),
        ({"workers": {"stages": 2}}, "which is 1; for a stage on each host, set it to 1"),
        ({"workers": {"stages": 0}}, "/workers/stages"),
        ({"secrets": {"adminKeys": "a"}}, "without --updates-dir"),
        ({"secrets": {"apiKeys": "a"}, "router": {"flags": ["--updates-dir=/a"]}}, "adminKeys too"),
        ({"worker": {"hosts": 2}}, "'worker' not allowed"),
        ({"workers": {"host": 2}}, "'host' not allowed"),
        ({"workers": {"hosts": 0}}, "/workers/hosts"),
        ({"workers": {"rdma": "false"}}, "/workers/rdma"),
        ({"env": [{"name": "A", "value": "b"}]}, "env"),
    ],
)
def test_values_that_would_not_serve_are_refused(values, message):
    result = helm("template", "llm", CHART, values={**PINNED, **values})
    assert result.returncode == 1 and message in result.stderr


def strictest_level(cluster, example):
    """The strictest level of Pod Security that admits an example's pods."""
    for level in ("restricted", "baseline", "privileged"):
        namespace = f"{level}-{EXAMPLES.index(example)}"
        metadata = {"name": namespace, "labels": {"pod-security.kubernetes.io/enforce": level}}
        path = f"/api/v1/namespaces/{namespace}"
        cluster.call("/api/v1/namespaces", json.dumps({"metadata": metadata}).encode())
        cluster.call(f"{path}/serviceaccounts", b"metadata: {name: default}")
        try:
            for template in Release({**PINNED, "modelClaim": "a"}, example).templates().values():
                pod = {"metadata": {"name": "pod"}, "spec": template["spec"]}
                cluster.call(f"{path}/pods?dryRun=All", json.dumps(pod).encode())
        except HTTPError as error:
            assert b"violates PodSecurity" in error.read()
        else:
            return level
    return None


@pytest.mark.slow
def test_an_api_server_accepts_the_chart(tmp_path):
    definitions = [
        os.environ.get(f"{kind}_CRD") for kind in ("LEADER_WORKER_SET", "SERVICE_MONITOR")
    ]
    if not all(definitions):
        pytest.skip("set LEADER_WORKER_SET_CRD and SERVICE_MONITOR_CRD to those definitions' files")
    with Kubernetes(tmp_path / "kubernetes") as cluster:
        cluster.launch()
        for file in definitions:
            path = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
            cluster.call(path, Path(file).read_bytes())
        eventually(lambda: cluster.answers("/apis/leaderworkerset.x-k8s.io/v1/leaderworkersets"))
        eventually(lambda: cluster.answers("/apis/monitoring.coreos.com/v1/servicemonitors"))
        for example in EXAMPLES:
            cluster.install(re.sub(r"\W", "-", example.stem), EVERYTHING, example)
            # A LeaderWorkerSet's pods are checked in full only in the StatefulSets made from it.
            group = Release(EVERYTHING, example).group()
            spec = {
                "selector": {"matchLabels": group["workerTemplate"]["metadata"]["labels"]},
                "template": group["workerTemplate"],
                "volumeClaimTemplates": group["volumeClaimTemplates"],
            }
            body = {"apiVersion": "apps/v1", "kind": "StatefulSet", "spec": spec}
            body["metadata"] = {"name": "group"}
            path = "/apis/apps/v1/namespaces/default/statefulsets?dryRun=All&fieldValidation=Strict"
            cluster.call(path, json.dumps(body).encode())
        levels = [strictest_level(cluster, example) for example in EXAMPLES]
        assert levels == ["restricted", "privileged", "restricted"]
        stored = cluster.call("/apis/leaderworkerset.x-k8s.io/v1/leaderworkersets")["items"]
        claims = [item["spec"]["leaderWorkerTemplate"]["volumeClaimTemplates"] for item in stored]
        assert [claim["metadata"]["name"] for (claim,) in claims] == ["models"] * len(EXAMPLES)
