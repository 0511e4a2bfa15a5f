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
    sources = [
        file for file in (ROOT / "kernels/cuda").rglob("*.cu") if file.parent.name != "hopper"
    ]
    assert list(images_in(build / "lib/libtandem_cuda.so")).count(wanted) == len(sources)


def test_the_fast_kernels_hold_wgmma_and_spill_nothing(build):
    script = "source deploy/setup.sh && environment disassembler tests/gpu/environment.yml"
    tools = subprocess.check_output(["bash", "-c", script], cwd=ROOT, text=True).strip() + "/bin"
    objects = sorted((build / "kernels/cuda/CMakeFiles/tandem_cuda_hopper.dir").rglob("*.cu.o"))
    env = {**os.environ, "PATH": f"{tools}:{os.environ['PATH']}"}
    kernels = {}
    for file in objects:
        listing = subprocess.check_output([f"{tools}/cuobjdump", "-sass", file], env=env, text=True)
        assert "code for sm_90a" in listing
        for text in listing.split("Function : ")[1:]:
            kernels[text.split()[0]] = set(re.findall(r"\b([A-Z]{3,})\b", text))
    kernels = {name: used for name, used in kernels.items() if "ListGroups" not in name}
    table = (ROOT / "kernels/cuda/kernel_table.cc").read_text()
    assert sum("cutlass" in name for name in kernels) == table.count('{"cutlass_')
    # Three tiles for 16-bit weights and four for codes, and two widths of heads.
    assert sum("GroupProductKernel" in name for name in kernels) == 7
    assert sum("AttentionKernel" in name for name in kernels) == 2
    for name, used in kernels.items():
        # The instruction for FP8 operands has a name of its own.
        assert ("QGMMA" if "float_e4m3" in name else "HGMMA") in used, name
        assert not used & {"STL", "LDL", "HMMA"}, name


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
