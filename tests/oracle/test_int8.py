"""--quantize int8 against transformers on weights that were rounded here in the same way."""

import functools
import shutil

import pytest
import torch

from harness import oracle, quantize, tiny
from harness.server import serve
from oracle import test_deepseek_v4, test_delta, test_latent

INT8 = ["--quantize", "int8"]


def round_matrices(tensors):
    for name, matrix in tensors.items():
        if matrix.dim() == 2:
            groups = []
            for group in matrix.float().split(64, 1):
                scale = group.abs().amax(1, keepdim=True) / 127
                groups.append((group * (1 / scale)).round() * scale)
            tensors[name] = torch.cat(groups, 1)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    savers = {
        # Wide enough that each of two ranks gets whole groups of columns.
        "dense": lambda folder: tiny.save_model(folder, hidden_size=128, intermediate_size=256),
        "latent": lambda folder: tiny.save_model(
            folder, **next(iter(test_latent.CHECKPOINTS.values()))
        ),
        "delta": lambda folder: test_delta.save(folder, next(iter(test_delta.CHECKPOINTS))),
        "deepseek-v4": lambda folder: test_deepseek_v4.save(folder, test_deepseek_v4.NARROW),
    }

    @functools.cache
    def save(name):
        savers[name](folder := tmp_path_factory.mktemp(name) / "model")
        return folder

    return save


@pytest.mark.parametrize("where", oracle.PLACES)
def test_it_computes_with_the_rounded_weights(where, saved, tmp_path, record_property):
    twin = shutil.copytree(saved("dense"), tmp_path / "twin")
    quantize.edit_tensors(twin, round_matrices)
    with oracle.serve_at(where, saved("dense"), *INT8, "--dtype", "float32") as server:
        error = oracle.largest_error(
            server, oracle.load_reference(twin), oracle.random_prompt(60), 4
        )
    record_property("largest_error", error)
    assert error < oracle.TOLERANCE


@pytest.mark.parametrize(
    ("name", "where"),
    [("dense", "cuda"), *((name, "cpu") for name in ("dense", "latent", "delta", "deepseek-v4"))],
)
def test_one_request_one_answer(name, where, saved):
    oracle.check_equal_bits(saved(name), where, *INT8)


def test_it_is_a_numeric_class_of_its_own(saved):
    with serve(saved("dense")) as plain, serve(saved("dense"), *INT8) as rounded:
        assert plain.model().fingerprints != rounded.model().fingerprints
