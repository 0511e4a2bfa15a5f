"""deploy/train-adapter on the real model."""

import runpy

from harness import oracle
from harness.protos import ROOT
from harness.server import serve


def test_the_reward_rises_and_two_runs_are_identical(real_model, tmp_path):
    train = runpy.run_path(str(ROOT / "deploy/adapter_training/train.py"))["train"]
    updates = ["--updates-dir", tmp_path]
    runs = []
    for flags in ([], ["--max-batch-tokens", 5]):
        with serve(
            real_model, "--dtype", "float32", *updates, *flags, router_flags=updates
        ) as server:
            runs.append(list(train(str(real_model), server.url, tmp_path, steps=6, seed=0)))
    first, second = runs
    assert first == second
    assert first[-1].reward() > first[0].reward() + 0.25
    assert max(step.logprob_error for step in first) < oracle.TOLERANCE
    assert (tmp_path / "digits/adapter_model.safetensors").exists()
