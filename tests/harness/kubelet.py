"""Runs a release's pods as the controllers and a kubelet would, with no container engine.

Each pod has a network namespace and a read-only root of its own, with its volumes at their mount
paths, and it runs with its security context's user and capabilities. In place of an image it has
a folder each for /usr and /opt/tandem, and its Dockerfile's variables.
"""

import os
import re
import shlex
import signal
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

from harness.protos import ROOT

LEADER_INDEX = "leaderworkerset.sigs.k8s.io/worker-index"


def image_variables(side):
    text = (ROOT / f"deploy/docker/{side}.Dockerfile").read_text().replace("\\\n", " ")
    (line,) = re.findall(r"^ENV (.*)", text, re.MULTILINE)
    return dict(word.replace("$PATH", "/usr/sbin:/usr/bin").split("=") for word in line.split())


def selects(selector, labels):
    return selector.items() <= labels.items()


class Pod:
    def __init__(self, name, template, host, claims=(), labels=None, env=None):
        """`claims` are the templates of its own claims. `labels` and `env` are its controller's."""
        self.name, self.host, self.spec = name, host, template["spec"]
        (self.container,) = self.spec["containers"]
        self.labels = {**template["metadata"]["labels"], **(labels or {})}
        self.side = self.container["image"].split(":")[0].removeprefix("tandem-")
        self.env = {**image_variables(self.side), **(env or {})}
        self.env |= {entry["name"]: entry["value"] for entry in self.container["env"]}
        self.volumes = {volume["name"]: volume for volume in self.spec["volumes"]}
        for claim in claims:
            volume = claim["metadata"]["name"]
            self.volumes[volume] = {"persistentVolumeClaim": {"claimName": f"{volume}-{name}"}}
        self.process = None

    def port(self, name):
        return next(p["containerPort"] for p in self.container["ports"] if p["name"] == name)

    def command(self):
        """With $(NAME) expanded, under the user and the capabilities of the security context."""
        context = {**self.spec["securityContext"], **self.container["securityContext"]}
        assert context["capabilities"]["drop"] == ["ALL"]
        assert context["readOnlyRootFilesystem"] and not context["allowPrivilegeEscalation"]
        assert context["runAsNonRoot"] == (context["runAsUser"] != 0)
        added = "".join(f",+{name.lower()}" for name in context["capabilities"].get("add", []))
        become = [f"--reuid={context['runAsUser']}", f"--regid={context['runAsGroup']}"]
        become += [f"--groups={context['fsGroup']}", f"--bounding-set=-all{added}"]
        words = self.container["command"] + self.container["args"]
        words = [re.sub(r"\$\((\w+)\)", lambda name: self.env[name[1]], word) for word in words]
        variables = [f"{name}={value}" for name, value in self.env.items()]
        return ["env", "-i", *variables, "setpriv", *become, "--no-new-privs", *words]


class Kubelet(ExitStack):
    """`images` gives each side's folders by their paths in a pod. `secrets` holds each Secret."""

    def __init__(self, release, network, folder, images, secrets):
        super().__init__()
        self.folder, self.images, self.secrets = folder, images, secrets
        self.pods = list(self._schedule(release, network))
        self.names = {pod.name: [pod] for pod in self.pods}
        for name, service in release.all("Service").items():
            selector = service["spec"]["selector"]
            self.names[name] = [pod for pod in self.pods if selects(selector, pod.labels)]

    @staticmethod
    def _schedule(release, network):
        for kind in ("Deployment", "StatefulSet"):
            for name, item in release.all(kind).items():
                spec = item["spec"]
                for i in range(spec["replicas"]):
                    claims = spec.get("volumeClaimTemplates", [])
                    yield Pod(f"{name}-{i}", spec["template"], network.add_host(), claims)
        group = release.group()
        for replica in range(release.spec("LeaderWorkerSet")["replicas"]):
            leader = f"llm-workers-{replica}"
            for index in range(group["size"]):
                yield Pod(
                    f"{leader}-{index}" if index else leader,
                    group["workerTemplate"],
                    network.add_host(),
                    group.get("volumeClaimTemplates", []),
                    labels={LEADER_INDEX: str(index)},
                    env={"LWS_WORKER_INDEX": str(index), "LWS_LEADER_ADDRESS": leader},
                )

    def _source(self, volume, pod):
        if "secret" in volume:
            return self.secrets / volume["secret"]["secretName"]
        if "hostPath" in volume:
            return volume["hostPath"]["path"]
        if "emptyDir" in volume:
            folder = Path(tempfile.mkdtemp(dir=self.folder))
        else:
            folder = self.folder / volume["persistentVolumeClaim"]["claimName"]
            folder.mkdir(exist_ok=True)
        os.chown(folder, 0, pod.spec["securityContext"]["fsGroup"])
        folder.chmod(0o2775)
        return folder

    def _make_root(self):
        root = Path(tempfile.mkdtemp(dir=self.folder))
        root.chmod(0o755)  # It is root's, so the pod's user cannot write there.
        for name in ("bin", "lib", "lib64"):
            (root / name).symlink_to(f"usr/{name}")
        (root / "etc").mkdir()
        hosts = [f"{p.host.address} {name}\n" for name, pods in self.names.items() for p in pods]
        (root / "etc/hosts").write_text("".join(hosts))
        (root / "etc/host.conf").write_text("multi on\n")
        (root / "etc/nsswitch.conf").write_text("hosts: files\n")
        return root

    def start(self, pod):
        """As a new pod: of an earlier one by this name, only the claims are left."""
        root = self._make_root()
        mounts = {path: path for path in ("/dev", "/proc")} | self.images[pod.side]
        for mount in pod.container["volumeMounts"]:
            mounts[mount["mountPath"]] = self._source(pod.volumes[mount["name"]], pod)
        script = ["set -e"]
        for path, source in mounts.items():
            Path(f"{root}{path}").mkdir(parents=True, exist_ok=True)
            script.append(shlex.join(["mount", "--rbind", str(source), f"{root}{path}"]))
        script.append(shlex.join(["exec", "unshare", "--root", str(root), *pod.command()]))
        command = [*pod.host.prefix, "unshare", "--mount", "sh", "-c", "\n".join(script)]
        pod.process = subprocess.Popen(command, start_new_session=True)
        self.callback(self._kill, pod.process)

    @staticmethod
    def _kill(process):
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def delete(self, pods):
        """Each must end cleanly on SIGTERM."""
        for pod in pods:
            pod.process.terminate()
        assert [pod.process.wait(60) for pod in pods] == [0] * len(pods)
