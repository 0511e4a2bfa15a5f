"""Someone who downloads from a mock hub."""

import shutil
import subprocess
import sys
from pathlib import Path

from cli.mock_hub import NAME


class User:
    """Runs programs with an empty home folder and no settings but the mock hub's address."""

    def __init__(self, build, home, hub):
        self.tandem = build / "bin/tandem"
        # LocateModel looks for `tandem` beside the running program.
        self.locator = home / "bin/locate_model"
        self.locator.parent.mkdir(parents=True)
        shutil.copy(build / "testbin/locate_model", self.locator)
        (home / "bin/tandem").symlink_to(self.tandem)
        self.home = home
        self.env = {"HOME": str(home), "HF_ENDPOINT": hub.url}
        self.cache = home / ".cache/huggingface/hub"
        self.blobs = self.cache / "models--acme--tiny/blobs"

    def run(self, *command, **env):
        return subprocess.run(
            command, env=self.env | env, cwd=self.home, capture_output=True, text=True, timeout=60
        )

    def pull(self, *flags, name=NAME, **env):
        return self.run(self.tandem, "pull", name, *flags, **env)

    def serve(self, *flags, name=NAME):
        """For a server that is to fail."""
        return self.run(self.tandem, "serve", name, "--port=0", "--http-port=0", *flags)

    def locate(self, name=NAME, files="all", revision="main", **env):
        return self.run(self.locator, name, files, revision, **env)

    def python_download(self, arguments, **env):
        code = f"from huggingface_hub import *; print(snapshot_download({NAME!r}, {arguments}))"
        return self.run(sys.executable, "-c", code, HF_HUB_DISABLE_TELEMETRY="1", **env)


def folder(result):
    assert result.returncode == 0, result.stderr
    return Path(result.stdout.removesuffix("\n"))


def contents(result):
    return {path.name: path.read_bytes() for path in folder(result).iterdir()}


def error(result):
    assert (result.returncode, result.stdout) == (1, ""), result.stderr
    return result.stderr[result.stderr.index("error: ") :]
