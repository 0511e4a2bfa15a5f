"""--plan against the published sizes of the released models, and --synthetic-weights."""

import json
import math
import re
import shutil
import subprocess
from dataclasses import dataclass

import pytest

from harness import tiny
from harness.protos import ROOT
from harness.server import BIN, Worker, bits, ids, request, serve

RELEASED = ROOT / "tests/oracle/released"
MIB = 1 << 20


def folder_of(config, tmp_path):
    shutil.copy(config, tmp_path / "config.json")
    return tmp_path


def run_plan(folder, *flags):
    command = [BIN / "tandem-worker", "--model", folder, "--plan", "--device", "cpu", *flags]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=120)


def plan(folder, *flags):
    """Each line's name, and its number or else its text."""
    result = run_plan(folder, *flags)
    assert result.returncode == 0, result.stderr
    lines = (line.split(":", 1) for line in result.stdout.splitlines())
    return {k: int(v.split()[0]) if v.split()[0].isdigit() else v.strip() for k, v in lines}


@dataclass
class Stage:
    layers: tuple
    first_rank: int
    weights: int
    cache_per_token: int


def stages_of(planned):
    pattern = r"layers (\d+) to (\d+) on ranks? (\d+).*, with (\d+) bytes .* and (\d+) of cache"
    lines = [text for name, text in planned.items() if name.startswith("stage ")]
    numbers = [list(map(int, re.match(pattern, line).groups())) for line in lines]
    return [Stage((first, last), *rest) for first, last, *rest in numbers]


@pytest.fixture
def released(tmp_path):
    return lambda name, *flags: plan(folder_of(RELEASED / f"{name}.json", tmp_path), *flags)


# Published counts, to their last digit. GLM's is less its draft layer, which is not loaded.
@pytest.mark.parametrize(
    ("name", "parameters", "digit"),
    [
        ("glm-5.2", 753.33e9 - 9.95e9, 0.01e9),
        ("deepseek-v3", 671e9, 1e9),
        ("deepseek-v4-flash", 284e9, 1e9),
        ("deepseek-v4-pro", 1.6e12, 0.1e12),
        ("kimi-k2", 1e12, 0.1e12),
        ("kimi-k3", 2.78e12, 0.01e12),
    ],
)
def test_parameters(released, name, parameters, digit):
    assert released(name)["parameters"] == pytest.approx(parameters, abs=digit / 2)


@pytest.mark.parametrize(
    ("name", "weights", "per_token"),
    [
        ("glm-5.2", 1.51e12 - 2 * 9.95e9, 95_232),
        ("kimi-linear", 98e9, 8_064),
        ("kimi-k3", 1.56e12, 27_648),
    ],
)
def test_bytes_of_weights_and_cache(released, name, weights, per_token):
    sizes = released(name)
    assert sizes["weights per rank"] == pytest.approx(weights, rel=0.005)
    assert sizes["cache per token"] == per_token


@pytest.mark.parametrize(("name", "mib"), [("kimi-linear", 40 + 1.4), ("kimi-k3", 414 + 14.6)])
def test_delta_attention_state(released, name, mib):
    assert released(name)["fixed state per sequence"] == pytest.approx(mib * MIB, abs=0.05 * MIB)


@pytest.mark.parametrize(
    ("name", "routed_gb", "sparse", "heavy"), [("flash", 147, 21, 20), ("pro", 822, 30, 31)]
)
def test_deepseek_v4(tmp_path, name, routed_gb, sparse, heavy):
    folder = folder_of(RELEASED / f"deepseek-v4-{name}.json", tmp_path)
    whole = plan(folder)
    # An entry has 512 values and an indexer's key 128, in bfloat16. A block has room for the
    # entries of heavy layers in eights.
    heavy = math.ceil(heavy / 8) * 8
    assert whole["cache per token"] == sparse * 2 * (512 + 128) // 4 + heavy * 2 * 512 // 128
    experts = json.loads((folder / "config.json").read_text())["n_routed_experts"]
    tiny.edit_json(folder / "config.json", n_routed_experts=experts // 2)
    routed = 2 * (whole["weights per rank"] - plan(folder)["weights per rank"])
    assert routed == pytest.approx(routed_gb * 1e9, abs=1e9)


def test_more_ranks_make_room_for_the_cache(released):
    alone = released("glm-5.2", "--plan-gib", 141)
    assert "the weights do not fit" in alone["tokens of cache"]
    group = released("glm-5.2", "--plan-gib", 141, "--tensor-parallel", 16)
    assert group["weights per rank"] == pytest.approx(alone["weights per rank"] / 16, rel=0.05)
    assert group["memory per rank"] == pytest.approx(0.9 * 141 * 2**30)
    left = group["memory per rank"] - group["weights per rank"] - group["buffers of a pass"]
    assert group["tokens of cache"] == pytest.approx(left / group["cache per token"], abs=16)


@pytest.mark.parametrize("stages", [2, 3, 4])
@pytest.mark.parametrize("name", ["glm-5.2", "deepseek-v4-pro", "kimi-k3"])
def test_stages_hold_even_shares(released, name, stages):
    whole = released(name, "--tensor-parallel", 8)
    parts = stages_of(released(name, "--tensor-parallel", 8, "--pipeline-parallel", stages))
    assert [part.first_rank for part in parts] == [8 * i for i in reversed(range(stages))]
    assert [part.layers[0] for part in parts] == [0, *(part.layers[1] + 1 for part in parts[:-1])]
    assert sum(part.weights for part in parts) == whole["weights per rank"]
    for part in parts:
        assert part.weights == pytest.approx(whole["weights per rank"] / stages, rel=0.05)
        with_cache = part.weights + 2**20 * part.cache_per_token
        assert stages * with_cache == pytest.approx(
            whole["weights per rank"] + 2**20 * whole["cache per token"], rel=0.15
        )


def test_the_plan_lists_the_fewest_stages_that_fit(released):
    def tokens(ranks, stages):
        split = ["--tensor-parallel", ranks, "--pipeline-parallel", stages]
        return released("glm-5.2", "--plan-gib", 141, *split)["tokens of cache"]

    lines = released("glm-5.2", "--plan-gib", 141)
    fitting = {name: text for name, text in lines.items() if name.startswith("fits on")}
    splits = [tuple(map(int, re.findall(r"\d+", text))) for text in fitting.values()]
    assert [ranks for ranks, _, _ in splits] == [1, 2, 4, 8, 16] and "fits on 8 x 2" in fitting
    for ranks, stages, cache_tokens in splits:
        assert tokens(ranks, stages) == cache_tokens
        assert stages == 1 or tokens(ranks, stages - 1).startswith("none")
    assert not any(name.startswith("fits") for name in released("kimi-linear", "--plan-gib", 141))


def test_an_impossible_plan_names_the_sizes_that_work(tmp_path):
    folder = folder_of(RELEASED / "deepseek-v4-flash.json", tmp_path)
    result = run_plan(folder, "--tensor-parallel", 16)
    assert result.returncode == 1
    assert "--tensor-parallel may be 1, 2, 4 or 8" in result.stderr


def test_the_plan_is_what_a_worker_does(tmp_path):
    folder = folder_of(ROOT / "tests/engine/configs/deepseek_v4.json", tmp_path)
    with Worker(folder, "--synthetic-weights") as worker:
        assert worker.load().cache_tokens == plan(folder)["tokens of cache"]


def test_synthetic_weights_need_only_a_config_and_are_seeded(tmp_path):
    folder = folder_of(ROOT / "tests/engine/configs/glm.json", tmp_path)
    tiny.edit_json(folder / "config.json", vocab_size=tiny.VOCAB_SIZE)
    tiny.save_tokenizer(folder)
    message = request("Hello", 8, sampling={"seed": 1}, logprobs={"top": 2})
    replies = []
    for _ in range(2):
        with serve(folder, "--synthetic-weights") as server:
            replies.append(server.generate(message))
    assert len(set(ids(replies[0]))) > 1
    assert bits(replies[0]) == bits(replies[1])


@pytest.mark.slow
@pytest.mark.parametrize("config", sorted(ROOT.glob("tests/bench/configs/*")), ids=lambda c: c.stem)
def test_a_few_layers_serve_at_the_released_width(config, tmp_path):
    tiny.save_tokenizer(folder_of(config, tmp_path))
    messages = [
        request(text, 4, sampling={"seed": 1}, logprobs={"top": 2}) for text in ["Hi", "ab" * 20]
    ]
    with serve(tmp_path, "--synthetic-weights", "--cache-tokens", 1024) as server:
        alone = [bits(server.generate(message)) for message in messages]
        assert [bits(reply) for reply in server.generate_all(messages)] == alone


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("glm-5.2", "hidden_size", 1 << 23),
        ("glm-5.2", "moe_intermediate_size", 1 << 23),
        ("kimi-linear", "hidden_size", 1 << 23),
        ("kimi-linear", "routed_expert_hidden_size", 1 << 23),
        ("deepseek-v4-flash", "vocab_size", 1 << 22),
    ],
)
def test_a_size_whose_products_would_overflow_is_refused(name, key, value, tmp_path):
    tiny.edit_json(folder_of(RELEASED / f"{name}.json", tmp_path) / "config.json", **{key: value})
    result = run_plan(tmp_path)
    assert result.returncode == 1 and f"{key} is {value}" in result.stderr


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ({"hidden_size": 1 << 23}, "with a drafter it can be at most 4194304"),
        ({"vocab_size": (1 << 24) + 1}, "it needs a vocab_size of at most 16777216"),
    ],
)
def test_a_size_that_a_drafter_cannot_take_is_refused(sizes, cause, tmp_path):
    for folder in ("configs", "drafters"):
        (tmp_path / folder).mkdir()
        folder_of(ROOT / "tests/engine" / folder / "llama.json", tmp_path / folder)
        tiny.edit_json(tmp_path / folder / "config.json", **sizes)
    tiny.edit_json(tmp_path / "drafters/config.json", draft_vocab_size=8)
    result = run_plan(tmp_path / "configs", "--draft", tmp_path / "drafters")
    assert result.returncode == 1 and cause in result.stderr
