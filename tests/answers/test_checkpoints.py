"""Equal bits across ranks and processors, for trained weights and for extreme ones."""

import re

import pytest
import torch

from answers.processors import HASWELL, other_targets
from harness import oracle, quantize, tiny
from harness.probes import probes
from harness.server import Worker, bits, join, request, route, serve

PRECISIONS = {"bf16": [], "float32": ["--dtype", "float32"], "int8": ["--quantize", "int8"]}
# The first matrix of a pair is scaled down until many of its weights and outputs are subnormal. The
# second, which reads those outputs, is scaled up as far, so that roundings show in the logits.
POWERS = {
    "v_proj": -123,
    "o_proj": 123,
    "up_proj": -123,
    "down_proj": 123,
    "k_proj": -123,
    "q_proj": 123,
}


def answers(folder, requests, *flags, **group):
    with serve(folder, *flags, **group) as server:
        return [(reply.fingerprint, bits(reply)) for reply in server.generate_all(requests)]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_trained_weights_on_three_ranks_and_other_targets(real_model, precision):
    flags, requests = PRECISIONS[precision], probes(20)[:3]
    expected = answers(real_model, requests, *flags)
    assert answers(real_model, requests, *flags, ranks=3) == expected
    for target in other_targets():
        assert answers(real_model, requests, *flags, "--vector-target", target) == expected, target


@pytest.mark.slow
@HASWELL.needed
def test_trained_weights_on_an_emulated_haswell(real_model):
    requests = [request("The capital of France is", 4, sampling={"seed": 1}, logprobs={"top": 5})]
    emulated = {"launch": lambda _: {"prefix": HASWELL.command}}
    assert answers(real_model, requests, "--stall-seconds", 600, **emulated) == answers(
        real_model, requests
    )


def make_extreme(tensors):
    for name, tensor in tensors.items():
        tensors[name] = (tensor.double() * 2.0 ** POWERS.get(name.split(".")[-2], 0)).to(
            tensor.dtype
        )


@pytest.mark.parametrize("precision", PRECISIONS)
def test_subnormal_and_huge_weights_on_every_target(tmp_path, precision):
    folder = tiny.save_model(tmp_path)
    quantize.edit_tensors(folder, make_extreme)
    requests = [request(oracle.random_prompt(40), 8, sampling={"seed": 1}, **oracle.SCORED)]
    expected = answers(folder, requests, *PRECISIONS[precision])
    assert answers(folder, requests, *PRECISIONS[precision], ranks=2) == expected
    for target in other_targets():
        assert (
            answers(folder, requests, *PRECISIONS[precision], "--vector-target", target) == expected
        )


def test_a_stream_moves_to_a_group_of_another_size_and_target(real_model):
    message = request(
        "Once upon a time",
        150,
        sampling={"seed": 3},
        stopping={"ignore_eos": True},
        logprobs={"top": 2},
    )
    with Worker(real_model, "--threads", 1) as first:
        with route(real_model, [first]) as calm:
            expected = calm.generate(message)
        with (
            Worker(real_model, "--vector-target", "avx2", ranks=3) as second,
            route(real_model, [first, second]) as router,
        ):
            assert list(router.model().fingerprints) == [expected.fingerprint]
            stream = router.stream(message)
            pieces = [next(stream) for _ in range(5)]
            (busy,) = [worker for worker in (first, second) if worker.load().running_sequences]
            busy.kill()
            reply = join([*pieces, *stream])
    assert reply.usage.migrations == 1 and bits(reply) == bits(expected)


def test_the_fingerprint_names_its_parts(tmp_path):
    folder = tiny.save_model(tmp_path / "bf16")
    unrounded = tiny.save_model(tmp_path / "f32", dtype=torch.float32)

    def parts(folder, *flags):
        with serve(folder, *flags) as server:
            return server.model().fingerprints[0].split("-")

    plain, int8 = parts(folder), parts(folder, "--quantize", "int8")
    pattern = r"cpu-bf16-weights_bf16-math_\d+-probe_\w{8}-model_\w{16}-ctx2048-text_\w{8}"
    assert re.fullmatch(pattern, "-".join(plain))
    assert int8[2] == "weights_int8" and int8[5] == plain[5]
    assert parts(folder, "--dtype", "bfloat16") == plain
    assert parts(folder, "--dtype", "float32")[:3] == ["cpu", "f32", "weights_bf16"]
    other = parts(unrounded)
    assert other[2] == "weights_f32" and other[5] != plain[5]
    assert parts(unrounded, "--dtype", "bfloat16")[2] == "weights_bf16"
