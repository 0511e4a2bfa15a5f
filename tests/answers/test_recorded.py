"""Every family gives its recorded bits on any number of ranks and on any processor.

With TANDEM_RECORD=1 the first test records what is missing. It never replaces an answer: after a
change of the arithmetic, raise the device's version in engine/numeric_class.h, which starts a new
file, and delete the old one.
"""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from answers.families import CASES, answers, served
from answers.processors import HASWELL, other_targets
from harness import cuda
from harness.protos import ROOT

HEADER = (ROOT / "engine/numeric_class.h").read_text()
ON_A_CARD = pytest.mark.skipif(cuda.REAL, reason="the answers were recorded in the emulator")
DEVICES = ["cpu", pytest.param("cuda", marks=ON_A_CARD)]


def file_of(device):
    version = re.search(rf"k{device.title()}ArithmeticVersion = (\d+)", HEADER)[1]
    return Path(__file__).with_name(f"{device}_math_{version}.json")


def recorded(device):
    return json.loads(file_of(device).read_text()) if file_of(device).exists() else {}


@pytest.fixture(params=CASES)
def run(request, tmp_path):
    """Serves one of the cases, and gives its key in the file and its answers."""
    case = CASES[request.param]

    def run(device, *flags, **options):
        with served(case.save(tmp_path), device, *case.flags, *flags, **options) as server:
            return request.param, answers(server, device)

    return run


@pytest.mark.parametrize("device", DEVICES)
def test_on_one_rank(run, device):
    key, given = run(device)
    if os.environ.get("TANDEM_RECORD") == "1" and key not in recorded(device):
        extended = dict(sorted({**recorded(device), key: given}.items()))
        file_of(device).write_text(json.dumps(extended, indent=1) + "\n")
    assert given == recorded(device)[key], "the arithmetic has changed; see numeric_class.h"


def test_with_fast_and_experimental_kernels(run, monkeypatch, tmp_path):
    monkeypatch.setenv("TANDEM_EMULATOR_CARD", "h100")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    flags = ["--experimental-kernels", "--max-batch-tokens", 34, "--cache-tokens", 512]
    key, given = run("cuda", *flags)
    # On a card, passes of 16 rows take no fast kernel.
    expected = run("cuda", "--max-batch-tokens", 16)[1] if cuda.REAL else recorded("cuda")[key]
    assert given == expected


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_on_several_ranks(run, device, ranks):
    key, given = run(device, ranks=ranks)
    assert given == (run(device)[1] if cuda.REAL else recorded(device)[key])


@pytest.mark.parametrize("target", other_targets())
def test_on_another_vector_target(run, target):
    key, given = run("cpu", "--vector-target", target)
    assert given == recorded("cpu")[key]


@HASWELL.needed
def test_on_an_emulated_haswell(run):
    key, given = run("cpu", "--threads", 1, prefix=HASWELL.command)
    assert given == recorded("cpu")[key]


@HASWELL.needed
def test_the_kernels_on_an_emulated_haswell(build):
    command = [*HASWELL.command, build / "testbin/kernels_test", "--gtest_filter=VectorTargets.*"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0 and "[       OK ]" in result.stdout, result.stdout


def test_a_processor_without_fma_is_a_class_of_its_own(tmp_path):
    with served(CASES["llama"].save(tmp_path), "cpu", "--vector-target", "sse2") as server:
        assert answers(server, "cpu")["class"].startswith("cpu_without_fma-bf16-")


def test_every_architecture_has_a_case():
    sources = "".join(file.read_text() for file in (ROOT / "engine/models").glob("*.cc"))
    loaders = dict(re.findall(r'Architecture\{"\w+", "(\w+)", ([\w<>]+)\}', sources))
    covered = {loaders[case.config["model_type"]] for case in CASES.values()}
    assert covered == set(loaders.values())
