"""The archive and a clone serve a model elsewhere, and the libraries build into another project."""

import re
import subprocess
import tarfile
from pathlib import Path

import pytest

from cli.mock_hub import NAME, SMALLEST, MockHub
from harness.protos import ROOT
from harness.server import BIN, ids, request

ASK = ["--temperature=0", "--max-tokens=12", "What is the capital of France?"]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    subprocess.run([ROOT / "deploy/package", folder], check=True)
    (archive,) = folder.iterdir()
    with tarfile.open(archive) as tar:
        tar.extractall(folder / "a folder", filter="data")
    (top,) = (folder / "a folder").iterdir()
    return top


def test_every_program_names_the_version():
    (version,) = re.findall(r"project\(Tandem VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())
    for name in ("tandem", "tandem-router", "tandem-worker"):
        assert (
            subprocess.check_output([BIN / name, "--version"], text=True) == f"Tandem {version}\n"
        )


def test_the_archive_is_small_and_has_its_licences(unpacked):
    assert sum(file.stat().st_size for file in unpacked.rglob("*")) < 100e6
    assert (unpacked / "share/tandem/LICENSE").read_text() == (ROOT / "LICENSE").read_text()
    packages = " ".join(folder.name for folder in unpacked.glob("share/tandem/licenses/*"))
    for name in ("libgrpc", "libabseil", "libhwy", "libcurl", "openssl", "cli11", "xgrammar"):
        assert name in packages
    for name in ("libboost", "prometheus-cpp", "libedit", "ncurses", "icu"):
        assert name in packages
    assert "Version 3" in (unpacked / "share/tandem/licenses/GPL-3.0/COPYING3").read_text()


def test_the_archive_serves_with_no_other_file_of_ours(unpacked, real_model):
    command = [unpacked / "bin/tandem", "generate", "--model", real_model, *ASK]
    result = subprocess.run(command, env={"LD_DEBUG": "libs"}, capture_output=True, text=True)
    assert "Paris" in result.stdout
    loaded = re.findall(r"calling init: (.*)", result.stderr)
    assert loaded and all(path.startswith((str(unpacked), "/lib", "/usr/lib")) for path in loaded)


def test_the_archive_downloads_without_icus_data(unpacked, tmp_path):
    with MockHub(SMALLEST).running() as hub:
        env = {"HOME": str(tmp_path), "HF_ENDPOINT": hub.url, "LD_DEBUG": "libs"}
        command = [unpacked / "bin/tandem", "pull", NAME]
        result = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    snapshot = Path(result.stdout.strip())
    assert {file.name: file.read_bytes() for file in snapshot.iterdir()} == SMALLEST
    (data,) = re.findall(r"calling init: (.*libicudata.*)", result.stderr)
    assert data.startswith(str(unpacked)) and Path(data).stat().st_size < 100e3


def test_another_project_draws_what_the_server_draws(unpacked, tiny_model, tiny_server, tmp_path):
    script = """source deploy/setup.sh; use_toolchain
        CXX=x86_64-conda-linux-gnu-g++ cmake -S tests/embedding -B "$2" -G Ninja \
            -DCMAKE_PREFIX_PATH="$1;$build_env"
        cmake --build "$2" """
    subprocess.run(["bash", "-ec", script, "-", unpacked, tmp_path], cwd=ROOT, check=True)
    drawn = subprocess.check_output([tmp_path / "continue_tokens", tiny_model, "5", "6", "7"])
    message = request(
        [5, 6, 7], sampling={"mirostat": {}, "seed": 7}, stopping={"ignore_eos": True}
    )
    assert list(map(int, drawn.split())) == ids(tiny_server.generate(message))


@pytest.mark.slow
def test_a_clone_builds_and_answers(tmp_path):
    subprocess.run(["git", "clone", "--quiet", ROOT.as_uri(), tmp_path], check=True)
    assert b"Paris" in subprocess.check_output([tmp_path / "deploy/quickstart", ASK[-1]])
