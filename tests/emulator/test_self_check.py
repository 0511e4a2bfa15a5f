"""The check of the fast kernels at start, on an emulated H100 whose library calls can misbehave."""

import json
import os
import subprocess

import pytest

from answers.families import DEEPSEEK, DENSE, QWEN_EXPERTS, Case, answers
from harness import cuda, nccl
from harness.refusals import refusal
from harness.server import BIN, Worker, route

MODEL = Case({**DENSE, **QWEN_EXPERTS, "model_type": "qwen3_moe", "num_hidden_layers": 1})
FLAGS = ["--synthetic-weights", "--max-batch-tokens", 34, "--cache-tokens", 512]
BLOCK_SCALED = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TANDEM_EMULATOR_CARD", "h100")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    return MODEL.save(tmp_path / "model")


def serve_once(folder, *flags, planted="", **settings):
    """The answers, the worker's log, and how many kernels its metrics say were dropped."""
    env = {**os.environ, "TANDEM_EMULATOR_PLANT": planted, **settings}
    log = folder.parent / "log"
    with log.open("w") as errors:
        launch = {"env": env, "stderr": errors}
        worker = Worker(folder, *cuda.FLAGS, *FLAGS, *flags, launch=lambda _: launch)
        with worker, route(folder, [worker]) as server:
            given = answers(server, "cuda")
            dropped = worker.metrics()["dropped_kernels"]
    return given, log.read_text(), dropped


def self_check(*flags, planted=""):
    command = [BIN / "tandem-worker", "--self-check", *map(str, flags)]
    env = {**os.environ, "TANDEM_EMULATOR_PLANT": planted}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)


def test_a_wrong_a_faulting_and_a_hanging_kernel_are_dropped_and_the_answer_stays(folder):
    portable, log, dropped = serve_once(folder, TANDEM_EMULATOR_CARD="strict")
    assert "fast kernel" not in log and dropped == 0

    planted = "64x32=wrong,64x64=fault,128x256=hang"
    given, log, dropped = serve_once(folder, "--self-check-seconds", 5, planted=planted)
    assert (given, dropped) == (portable, 3)
    said = "dropped the fast kernel cutlass_{}, which changes no answer: {}"
    assert said.format("64x32", "it differs from the portable kernel at 17 rows of product") in log
    assert said.format("64x64", "GPU 0: waiting for the device failed: an illegal memory") in log
    assert said.format("128x256", "it did not end in 5 s") in log
    assert "5 of 8 fast kernels have passed" in log

    given, log, dropped = serve_once(folder, planted=planted)
    assert (given, dropped) == (portable, 3)
    assert "checking" not in log and said.format("128x256", "it did not end in 5 s") in log


def test_kernels_that_pass_do_serve_with_the_same_answer(folder):
    right = serve_once(folder)[0]
    # The verdicts are cached, so nothing is checked again. They are made to favour one tile.
    (cached,) = (folder.parent / "home/tandem/kernels").iterdir()
    report = json.loads(cached.read_text())
    for timing in report["timings"]:
        timing["microseconds"] = 1 if timing["kernel"] == "cutlass_64x64" else 2
    cached.write_text(json.dumps(report))
    assert serve_once(folder)[0] == right
    env = {**os.environ, "TANDEM_EMULATOR_PLANT": "64x64=fault"}
    assert "an illegal memory access" in refusal(folder, *cuda.FLAGS, *FLAGS, env=env)


def test_a_spoilt_verdict_or_another_model_is_checked_again(folder):
    assert "checking 8 fast kernels" in serve_once(folder)[1]
    (cached,) = (folder.parent / "home/tandem/kernels").iterdir()
    cached.write_text(cached.read_text()[:100])
    assert "checking 8 fast kernels" in serve_once(folder)[1]
    Case({**MODEL.config, "hidden_size": 64}).save(folder)
    assert "checking 8 fast kernels" in serve_once(folder)[1]


def test_experimental_kernels_are_checked_only_where_they_are_used(folder):
    usual, log, _ = serve_once(folder, "--quantize", "int4")
    assert "checking 6 fast kernels" in log  # For the router, which stays in 16 bits
    given, log, _ = serve_once(folder, "--quantize", "int4", "--experimental-kernels")
    assert given == usual and "checking 11 fast kernels" in log
    log = serve_once(folder, "--quantize", "int4")[1]
    assert "checking" not in log and "6 of 6 fast kernels have passed" in log


def test_a_verdict_that_cannot_be_kept_still_serves(folder):
    _, log, dropped = serve_once(folder, HF_HOME=str(folder / "config.json"))
    assert "so the next start checks the kernels again" in log and dropped == 0


def test_self_check_prints_the_table(folder):
    Case({**MODEL.config, "head_dim": 128}).save(folder)
    flags = ["--model", folder, *cuda.FLAGS, *FLAGS]
    result = self_check(*flags)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("Emulated GPU (h100), 132 multiprocessors, CUDA 13.0")
    assert "| cutlass_experts_128x32 | passed |" in result.stdout
    assert "| wgmma_attention | passed; off without --experimental-kernels |" in result.stdout
    assert "| attention 4/2x128 | 34 | portable |" in result.stdout
    assert "| experts 8x44x70 bf16 gated | 32 | " in result.stdout

    result = self_check(*flags, planted="128x32=wrong")
    assert result.returncode == 1 and "1 of 13 fast kernels failed" in result.stderr
    assert "| cutlass_experts_128x32 | dropped: it differs" in result.stdout


def test_self_check_without_a_gpu_says_so():
    result = self_check("--device", "cpu")
    assert result.returncode == 0 and "No fast kernel applies here" in result.stdout


def test_fp8_arithmetic_is_a_class_of_its_own_whichever_kernel_computes_it(folder):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "kv_lora_rank": 128}
    sizes |= {"num_hidden_layers": 1, "first_k_dense_replace": 0, "num_attention_heads": 2}
    Case({**DEEPSEEK, **BLOCK_SCALED, **sizes, "model_type": "deepseek_v3"}).save(folder)
    flags = ["--fp8-arithmetic"]
    usual = serve_once(folder)[0]
    fast, log, dropped = serve_once(folder, *flags)
    assert fast["class"].startswith("cuda-emulated-bf16_fp8-") and fast["bits"] != usual["bits"]
    assert "10 of 10 fast kernels have passed" in log and dropped == 0

    home = str(folder.parent / "another-home")
    twin, _, dropped = serve_once(
        folder, *flags, planted="128x32=wrong,128x128=wrong", HF_HOME=home
    )
    assert (twin, dropped) == (fast, 5)  # All four for FP8, and a namesake for the router
    with nccl.group(folder, 2, *FLAGS, *flags) as worker, route(folder, [worker]) as server:
        assert answers(server, "cuda") == fast


def test_fp8_arithmetic_is_refused_where_it_cannot_apply(folder):
    flags = ["--synthetic-weights", "--fp8-arithmetic"]
    assert "this model has none" in refusal(folder, *flags, *cuda.FLAGS)
    by_32 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}}
    Case({**MODEL.config, **by_32}).save(folder)
    assert "this model has none" in refusal(folder, *flags, *cuda.FLAGS)
    assert "this is the CPU" in refusal(folder, *flags, "--device", "cpu")
