"""Python stubs of the project's protos, generated as a user would generate them."""

import importlib
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def _load(folder):
    sys.path.insert(0, str(folder))
    names = ["inference_pb2", "inference_pb2_grpc", "worker_pb2", "worker_pb2_grpc"]
    modules = [importlib.import_module(f"tandem.v1.{name}") for name in names]
    sys.path.remove(str(folder))
    return modules


def _generate():
    if (packed := ROOT / "build" / "stubs").exists():  # By tests/gpu/pack.
        return _load(packed)
    with tempfile.TemporaryDirectory() as out:
        files = ["tandem/v1/inference.proto", "tandem/v1/worker.proto"]
        options = [f"-I{ROOT / 'proto'}", f"--python_out={out}", f"--grpc_python_out={out}"]
        # In a process of its own: its Protobuf clashes with the one that PyTorch loads.
        subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options, *files], check=True)
        return _load(out)


pb, pb_grpc, worker_pb, worker_grpc = _generate()
