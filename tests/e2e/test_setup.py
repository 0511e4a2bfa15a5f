"""deploy/setup.sh on a machine that has no conda installer."""

import hashlib
import shutil
import subprocess
from functools import partial
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from cli.mock_hub import serving
from harness.protos import ROOT

BASE_TOOLS = "basename bash cat chmod cut dirname flock mkdir mv rm sha256sum touch uname"
INSTALLER = b"""#!/bin/sh
echo called >>"$HOME/calls"
while [ "$1" != --prefix ]; do shift; done
mkdir -p "$2"
"""


@pytest.fixture
def home(tmp_path):
    """A home folder with a bin/ of the base system's tools only."""
    home = tmp_path / "my home"
    (home / "bin").mkdir(parents=True)
    for tool in BASE_TOOLS.split():
        (home / "bin" / tool).symlink_to(shutil.which(tool))
    (home / "environment.yml").write_text("dependencies: [zlib]")
    return home


@pytest.fixture(params=["curl", "wget"])
def downloader(request, home):
    if not shutil.which(request.param):
        pytest.skip(f"{request.param} is not installed")
    (home / "bin" / request.param).symlink_to(shutil.which(request.param))


@pytest.fixture
def install(home, tmp_path):
    (tmp_path / "micromamba").write_bytes(INSTALLER)
    with serving(partial(SimpleHTTPRequestHandler, directory=tmp_path)) as url:

        def run(file="micromamba", expected=INSTALLER):
            env = {
                "HOME": home,
                "PATH": home / "bin",
                "TANDEM_MICROMAMBA_URL": f"{url}/{file}",
                "TANDEM_MICROMAMBA_SHA256": hashlib.sha256(expected).hexdigest(),
            }
            script = 'set -euo pipefail; source "$0"; environment demo ~/environment.yml'
            command = [home / "bin/bash", "--norc", "-c", script, ROOT / "deploy/setup.sh"]
            return subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)

        yield run


def test_an_environment_is_installed_once_for_each_set_of_pins(home, downloader, install):
    first = install()
    assert first.returncode == 0, first.stderr
    assert Path(first.stdout.strip()).parent == home / ".cache/tandem/envs"
    assert install().stdout == first.stdout
    (home / "environment.yml").write_text("dependencies: [zlib=1.3]")
    assert install(file="not needed again").stdout not in ("", first.stdout)
    assert (home / "calls").read_text() == "called\n" * 2


def test_an_installer_with_the_wrong_hash_is_neither_run_nor_kept(home, downloader, install):
    result = install(expected=b"something else")
    assert (result.returncode, result.stdout) == (1, "")
    assert f"has SHA-256 {hashlib.sha256(INSTALLER).hexdigest()}" in result.stderr
    assert not (home / "calls").exists()
    assert list((home / ".cache/tandem/bin").iterdir()) == []
    assert install().returncode == 0


def test_a_failed_download_is_named(downloader, install):
    result = install(file="missing")
    assert result.returncode == 1
    assert "error: cannot download" in result.stderr


def test_the_lack_of_a_downloader_is_named(install):
    result = install()
    assert result.returncode == 1
    assert "curl or wget is needed" in result.stderr
