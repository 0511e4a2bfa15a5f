"""Runs clang-tidy on every translation unit of our own sources, skipping those known clean.

Most units are CMake's unity files, each of which includes all the sources of one target.

A clean result is remembered under a hash of all that decides it: the tool's version, its
configuration, the compiler's flags, and the contents of the unit and of every header it includes.
Paths count from the checkout's root, so that all clones share the results. Run it from that root,
after a full build.
"""

import argparse
import functools
import hashlib
import json
import os
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

OPTIONS = [
    "--quiet",
    "--warnings-as-errors=*",
    "--extra-arg=-Wthread-safety",
    "--extra-arg=-Wno-unknown-warning-option",  # The flags are GCC's.
]
KEEP_UNUSED_SECONDS = 30 * 24 * 3600


@dataclass
class Unit:
    """A source file. If several targets compile it, the first stands for them all."""

    source: Path
    entry: dict[str, str]  # Of compile_commands.json.
    inputs: set[str]  # Empty if not known.


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def read_includes(build: Path) -> dict[str, list[str]]:
    """Maps each object file to the files that the compiler last read for it."""
    includes = {}
    for record in output_of("ninja", "-C", build, "-t", "deps").split("\n\n"):
        header, *lines = record.strip().split("\n")
        if header.endswith("(VALID)"):
            target = os.path.normpath(build / header.rpartition(": #deps")[0])
            includes[target] = [os.path.normpath(build / line.strip()) for line in lines]
    return includes


def is_own_source(path: Path, root: Path, build: Path) -> bool:
    return (
        path.suffix in (".cc", ".cu")
        and path.is_relative_to(root)
        and not path.is_relative_to(build)
    )


def read_units(root: Path, build: Path) -> list[Unit]:
    includes = read_includes(build)
    units: dict[Path, Unit] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"])
        inputs = includes.get(os.path.normpath(build / entry["output"]), [])
        # Kernels are checked as the emulator compiles them, since clang cannot read nvcc's flags.
        if Path(shlex.split(entry["command"])[0]).name == "nvcc":
            continue
        # A unit whose inputs are not known may hold any source.
        if not inputs or any(is_own_source(Path(path), root, build) for path in inputs):
            units.setdefault(source, Unit(source, entry, set(inputs)))
    return list(units.values())


@functools.cache
def hash_of(path: str) -> str:
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except FileNotFoundError:
        return "absent"


def key_of(unit: Unit, root: Path, version: str) -> str:
    def portable(text: str) -> str:
        return (text + "/").replace(f"{root}/", "<root>/")

    # Naming checks read the configuration beside each header, not only that beside the unit.
    own_files = [Path(path) for path in unit.inputs if path.startswith(f"{root}/")]
    folders = {folder for file in own_files for folder in file.parents}
    configs = {str(folder / ".clang-tidy") for folder in folders if folder.is_relative_to(root)}
    files = sorted((portable(path), hash_of(path)) for path in unit.inputs | configs)
    command = [portable(word) for word in shlex.split(unit.entry["command"])]
    return hashlib.sha256(json.dumps([version, OPTIONS, command, files]).encode()).hexdigest()


def forget_unused(cache: Path) -> None:
    for mark in cache.iterdir():
        if mark.stat().st_mtime < time.time() - KEEP_UNUSED_SECONDS:
            mark.unlink(missing_ok=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clang-tidy", required=True, help="the program to run")
    parser.add_argument("--cache", type=Path, required=True, help="where clean results are kept")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("files", nargs="*", type=Path, help="check only the units of these files")
    args = parser.parse_args()
    root = Path.cwd()
    build = root / "build"
    units = read_units(root, build)
    if args.files:
        wanted = {str(file.resolve()) for file in args.files}
        units = [unit for unit in units if wanted & {str(unit.source), *unit.inputs}]
    if not units:
        sys.exit(f"error: {build}/compile_commands.json names no file under {root}")
    database = build / "tidy"
    database.mkdir(exist_ok=True)
    (database / "compile_commands.json").write_text(json.dumps([unit.entry for unit in units]))

    # The rest of the version text names the host's processor.
    lines = output_of(args.clang_tidy, "--version").splitlines()
    version = "\n".join(line for line in lines if "version" in line)
    args.cache.mkdir(parents=True, exist_ok=True)
    marks: dict[Path, Path] = {
        unit.source: args.cache / key_of(unit, root, version) for unit in units if unit.inputs
    }
    known = {source for source, mark in marks.items() if mark.exists()}

    def is_clean(unit: Unit) -> bool:
        if unit.source not in known:
            command = [args.clang_tidy, "-p", database, *OPTIONS, unit.source]
            run = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if run.returncode != 0:
                print(f"{unit.source} failed:\n{run.stdout}{run.stderr}", flush=True)
                return False
        if unit.source in marks:
            marks[unit.source].touch()
        return True

    # The units with the most includes take longest, so they start first.
    units.sort(key=lambda unit: len(unit.inputs), reverse=True)
    with ThreadPoolExecutor(args.jobs) as pool:
        failures = list(pool.map(is_clean, units)).count(False)
    forget_unused(args.cache)
    print(f"{len(units)} units: {len(known)} known clean, {failures} failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
