"""Choosing a device, and serving from the CUDA backend."""

import os

import pytest

from harness import cuda, tiny
from harness.refusals import refusal
from harness.server import Worker, ids, request, route, serve
from harness.web import COMPLETIONS, call

NO_GPU = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}


def logged(path, model, *flags, **popen):
    with path.open("w") as log:
        return Worker(model, *flags, launch=lambda _: {"stderr": log, **popen})


def test_cuda_serves_both_apis_and_replays_graphs(tiny_model, tmp_path):
    log = tmp_path / "log"
    flags = [*cuda.FLAGS[2:], "--device", "auto"]
    with logged(log, tiny_model, *flags) as worker, route(tiny_model, [worker]) as server:
        reply = server.generate(request("a", stopping={"ignore_eos": True}, sampling={"seed": 3}))
        body = {"prompt": "a", "max_tokens": 16, "seed": 3, "ignore_eos": True}
        assert call(server, COMPLETIONS, body)["choices"][0]["text"] == reply.text
    assert len(ids(reply)) == 16
    assert reply.fingerprint.startswith("cuda-sm" if cuda.REAL else "cuda-emulated-bf16")
    assert "--device auto chose GPU 0" in log.read_text()
    assert "replayed as CUDA graphs" in log.read_text()


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (cuda.MODULE, "no GPU is visible"),
        (cuda.BUILD / "lib/libtandem_cuda.so", "no GPU is visible|no NVIDIA driver"),
        (cuda.BUILD / "absent.so", "does not exist"),
        (__file__, "cannot be loaded"),
        (cuda.BUILD / "testlib/libtandem_emulator.so", "is not Tandem's CUDA backend"),
    ],
    ids=["hidden", "real-module", "absent", "no-library", "other-library"],
)
def test_without_a_gpu_cuda_is_an_error_and_auto_says_why(tiny_model, tmp_path, module, reason):
    log = tmp_path / "log"
    with logged(log, tiny_model, "--device", "auto", "--cuda-module", module, env=NO_GPU):
        pass
    error = refusal(tiny_model, "--device", "cuda", "--cuda-module", module, env=NO_GPU)
    for text, start in [(log.read_text(), "auto chose the CPU: "), (error, "has no usable GPU: ")]:
        assert any(one in text.split(start)[1] for one in reason.split("|"))


@pytest.mark.skipif(cuda.REAL, reason="other tests share the card, so its free memory varies")
def test_the_cuda_cache_takes_what_the_fraction_leaves(tiny_model):
    def cache_tokens(fraction):
        with Worker(tiny_model, *cuda.FLAGS, "--gpu-memory-fraction", fraction) as worker:
            return worker.load().cache_tokens

    # Of the emulator's 1 GiB. A token has 3 layers of 2 keys and 2 values, each 32 in bfloat16.
    assert cache_tokens(0.5) - cache_tokens(0.25) == pytest.approx(2**28 / 768, abs=16)
    error = refusal(tiny_model, *cuda.FLAGS, "--gpu-memory-fraction", 0.01)
    assert "does not fit" in error


def test_cuda_refuses_a_head_that_is_too_wide(tmp_path):
    folder = tiny.save_model(tmp_path, head_dim=528, num_hidden_layers=1)
    assert "head_dim is 528; at most 512" in refusal(folder, *cuda.FLAGS)


def test_a_fault_in_one_cuda_row_spares_the_others(tiny_model):
    options = {"stopping": {"ignore_eos": True}}
    good = request("a", 4, sampling={"seed": 1}, **options)
    overflowing = {"repeat_penalty": 1e-38, "logit_bias": {97: 100}, "penalize_prompt": True}
    with serve(tiny_model, *cuda.FLAGS) as server:
        expected = server.generate(good)
        running = server.stub.Generate.future(good)
        assert "NaN or infinite" in server.refusal(request("a", sampling=overflowing, **options))[1]
        assert ids(running.result()) == ids(expected)
