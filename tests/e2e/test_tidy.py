"""The cache of .ci/tidy.py."""

import json
import shlex
import subprocess
import sys

import pytest

from harness.protos import ROOT


def tidy(clone, header="", config="", flag="-O2", version=1, deps="VALID"):
    """Lints a clone of one unit with stand-in tools. Gives the exit code and the units checked."""
    command = shlex.join(["c++", flag, f"-I{clone}", "-c", f"{clone}/unit.cc"])
    units = [
        {"file": f"{clone}/build/{name}.cxx", "output": f"{name}.o", "command": command}
        for name in ["unity", "generated"]
    ]
    includes = f"unity.o: #deps 2, deps mtime 1 ({deps})\n    ../unit.cc\n    {clone}/unit.h\n\n"
    includes += "generated.o: #deps 1, deps mtime 1 (VALID)\n    message.pb.cc\n"
    files = {
        "unit.cc": '#include "unit.h"',
        "unit.h": header,
        ".clang-tidy": config,
        "build/compile_commands.json": json.dumps(units),
        "checked": "",
        "ninja": f"#!/bin/sh\necho '{includes}'",
        "clang-tidy": f"""#!/bin/sh
            if [ "$1" = --version ]; then echo version {version}; exit; fi
            echo >>checked; ! grep fault unit.h""",
    }
    (clone / "build").mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (clone / name).write_text(text)
        (clone / name).chmod(0o755)
    run = [sys.executable, ROOT / ".ci/tidy.py", "--clang-tidy=clang-tidy", "--cache=../cache"]
    result = subprocess.run(run, cwd=clone, env={"PATH": f"{clone}:/usr/bin:/bin"}, timeout=60)
    return result.returncode, len((clone / "checked").read_text())


def test_clones_share_clean_results(tmp_path):
    assert [tidy(tmp_path / name) for name in ["one", "another one"]] == [(0, 1), (0, 0)]


@pytest.mark.parametrize(
    "change", [{"header": "x"}, {"config": "x"}, {"flag": "-DX"}, {"version": 2}, {"deps": "STALE"}]
)
def test_a_change_is_checked_again(tmp_path, change):
    assert [tidy(tmp_path / "clone"), tidy(tmp_path / "clone", **change)] == [(0, 1), (0, 1)]


def test_a_failure_is_never_remembered(tmp_path):
    assert [tidy(tmp_path / "clone", header="fault") for _ in range(2)] == [(1, 1), (1, 1)]
