"""Helm, and what it makes of the chart."""

import functools
import json
import subprocess
from pathlib import Path

import yaml

from harness.protos import ROOT

CHART = ROOT / "deploy/helm"
EXAMPLES = sorted(CHART.glob("examples/*.yaml"))
COMMIT = "c0" * 20


@functools.cache
def environment(name, file):
    """The prefix of a conda environment, which is installed if need be."""
    script = f"source deploy/setup.sh && environment {name} {file}"
    return Path(subprocess.check_output(["bash", "-c", script], cwd=ROOT, text=True).strip())


def helm(*words, values, example=None):
    """Runs Helm with the file `example`, if any, and `values` over it."""
    command = [environment("helm", "tests/cluster/helm.yml") / "bin/helm", *words]
    command += ["--values", example] if example else []
    # With no home and no variables, it knows of no cluster but one that `words` name.
    return subprocess.run(
        [*command, "--values", "-"],
        input=json.dumps(values),
        env={"HOME": "/nonexistent"},
        capture_output=True,
        text=True,
    )


class Release:
    """The objects of a release named llm."""

    def __init__(self, values, example=None):
        result = helm("template", "llm", CHART, values=values, example=example)
        assert result.returncode == 0, result.stderr
        self.objects = [item for item in yaml.safe_load_all(result.stdout) if item]

    def all(self, kind):
        """By name."""
        return {item["metadata"]["name"]: item for item in self.objects if item["kind"] == kind}

    def spec(self, kind):
        """That of the only object of this kind."""
        (item,) = self.all(kind).values()
        return item["spec"]

    def group(self):
        return self.spec("LeaderWorkerSet")["leaderWorkerTemplate"]

    def templates(self):
        """Each kind of pod, by its key in the values."""
        found = {"router": self.spec("Deployment")["template"]}
        found["workers"] = self.group()["workerTemplate"]
        if self.all("StatefulSet"):
            found["draft"] = self.spec("StatefulSet")["template"]
        return found

    def container(self, key):
        (container,) = self.templates()[key]["spec"]["containers"]
        return container
