"""What goes to a machine with a GPU."""

import os
import re
import struct
import subprocess
import sys
import tarfile

import pytest

from harness.protos import ROOT

FATBIN_MAGIC = struct.pack("<IH", 0xBA55ED50, 1)
MACHINE_CODE, PTX = 2, 1


def test_no_program_looks_for_libraries_among_the_stand_ins_or_in_the_current_folder(build):
    files = (build / "gpu_pack_contents.txt").read_text().split()
    real = [file for file in files if "testlib" not in file and "emulated" not in file]
    assert "build/bin/tandem-worker" in real and "build/lib/libtandem_cuda.so" in real
    for file in [*real, "build/bin/tandem"]:
        env = {**os.environ, "LD_DEBUG": "libs", "LD_LIBRARY_PATH": ""}
        command = ["ldd", ROOT / file]
        log = subprocess.check_output(command, env=env, stderr=subprocess.STDOUT, text=True)
        paths = re.findall(r"search path=(\S*)\s+\(R(?:UN)?PATH from file", log)
        assert paths, file
        for folder in ":".join(paths).split(":"):
            assert folder.startswith("/") and "/testlib" not in folder, (file, folder)


def images_in(library):
    """For each fat binary in the file, the kinds and architectures of its images."""
    data = library.read_bytes()
    for found in re.finditer(re.escape(FATBIN_MAGIC), data):
        header_bytes, size = struct.unpack_from("<HQ", data, found.end())
        at = found.start() + header_bytes
        end, images = at + size, set()
        while at < end <= len(data):
            kind, _, own_header_bytes, own_size = struct.unpack_from("<HHIQ", data, at)
            images.add((kind, struct.unpack_from("<I", data, at + 28)[0]))
            at += own_header_bytes + own_size
        yield images


def test_no_card_up_to_blackwell_has_to_compile_the_kernels(build):
    wanted = {(MACHINE_CODE, architecture) for architecture in (80, 90, 100, 120)} | {(PTX, 120)}
    sources = list((ROOT / "kernels/cuda").glob("*.cu"))
    assert list(images_in(build / "lib/libtandem_cuda.so")).count(wanted) == len(sources)


@pytest.mark.slow
def test_an_unpacked_copy_rehearses_without_the_toolchain(tmp_path):
    subprocess.run([ROOT / "tests/gpu/pack"], check=True)
    with tarfile.open(ROOT / "build/tandem-gpu.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    pack = tmp_path / "tandem-gpu"
    env = {"PATH": "/usr/bin:/bin", "PYTHON": sys.executable, "HOME": str(tmp_path)}
    command = [pack / "tests/gpu/run", "--emulated"]
    result = subprocess.run(command, env=env, cwd=tmp_path, stdout=subprocess.PIPE, text=True)
    assert result.returncode == 0, result.stdout
    assert f"| NCCL | 0.0.0 from {pack}/build/testlib/libnccl.so.2 |" in result.stdout
