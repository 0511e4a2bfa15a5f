"""The capture gate for --draft mtp: the CPU against transformers, and elsewhere against the CPU."""

import functools
import re
import shutil
import subprocess

import pytest

from gpu import draft_gate
from harness import mtp, oracle, quantize, refusals, tiny
from harness.protos import ROOT
from harness.refusals import change, configure
from harness.server import BIN
from oracle import test_delta as delta
from oracle import test_expert_families as experts
from oracle import test_latent as latent
from oracle.test_dspark import ANCHORS, capture

SHARING = {**latent.CHECKPOINTS["glm-shared"], "num_hidden_layers": 3}
CHECKPOINTS = {
    "glm-5.2": {**SHARING, "index_share_for_mtp_iteration": True},
    "glm-4.5": experts.CHECKPOINTS["glm-4.5"],
    "glm-4.7-flash": latent.CHECKPOINTS["glm-flash-narrow"],
    "v3": latent.CHECKPOINTS["v3-yarn"],
    "v3.2-fp8": latent.CHECKPOINTS["v3.2-yarn"],
    "qwen3.5": delta.CHECKPOINTS["qwen-released"],
    "qwen3.5-moe": delta.CHECKPOINTS["qwen-moe-released"],
    "qwen3-next": delta.CHECKPOINTS["qwen-next-wide"],
}
ELSEWHERE = ["glm-5.2", "v3.2-fp8", "qwen3.5-moe"]


class Case:
    def __init__(self, root, name):
        self.folder = widened = tiny.save_model(root / "model", **CHECKPOINTS[name])
        mtp.add_layer(self.folder, root / "layer", CHECKPOINTS[name])
        if name.endswith("fp8"):
            widened = root / "twin"
            quantize.fp8(self.folder, widened, r"(?<!weights)(?<!eh)_proj|wq_b|wk", block=(32, 32))
        reference = mtp.Reference(widened, root / "layer")
        if name.startswith("qwen3.5"):
            delta.nest_as_released(self.folder)
        self.tokens = oracle.prompt_without_a_close_call(oracle.as_reference(reference.target), 270)
        self.expected = {at: reference.round(self.tokens[: at + 1]) for at in ANCHORS}
        self.on_cpu = capture(self.folder, "mtp", self.tokens, root / "cpu")


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return functools.cache(lambda name: Case(tmp_path_factory.mktemp("mtp"), name))


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_the_gate(name, cases, record_property):
    verdict = draft_gate.judge(cases(name).on_cpu, cases(name).expected)
    assert verdict.departure == ""
    record_property("largest_error", verdict.largest_error)


@pytest.mark.parametrize("where", ["cuda", "two-ranks"])
@pytest.mark.parametrize("name", ELSEWHERE)
def test_the_gate_elsewhere(name, where, cases, tmp_path, record_property):
    case = cases(name)
    rounds = capture(case.folder, "mtp", case.tokens, tmp_path, where)
    verdict = draft_gate.judge(rounds, case.on_cpu)
    assert verdict.departure == ""
    assert where != "two-ranks" or verdict.largest_error == 0
    record_property("largest_error", verdict.largest_error)


def swap_halves(matrix):
    return matrix.roll(matrix.shape[1] // 2, 1)


MISTAKES = {
    "the hidden state comes first": ("v3", change("eh_proj.weight", swap_halves), "first_input"),
    "a norm lacks its offset": (
        "qwen3-next",
        change("pre_fc_norm_hidden.weight", lambda weight: weight - 1),
        "first_input",
    ),
    "each step selects anew": (
        "glm-5.2",
        configure(index_share_for_mtp_iteration=False),
        "block_outs",
    ),
    "the indexer's keys are wrong": (
        "glm-5.2",
        change("layers.3.self_attn.indexer.wk.weight", swap_halves),
        "block_outs",
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_gate_names_a_planted_mistake(mistake, cases, tmp_path):
    name, plant, array = MISTAKES[mistake]
    folder = shutil.copytree(cases(name).folder, tmp_path / "model")
    plant(folder)
    rounds = capture(folder, "mtp", cases(name).tokens, tmp_path / "arrays")
    assert draft_gate.judge(rounds, cases(name).expected).departure.startswith(f"{array} departs")


REFUSALS = [
    (
        "v3",
        configure(num_nextn_predict_layers=0),
        "num_nextn_predict_layers is 0; the model has no",
    ),
    ("v3", change("eh_proj.weight"), "has no multi-token prediction layer (no tensor model.layers"),
    ("v3", change("shared_head.norm.weight"), "layers.2.shared_head.norm.weight is missing"),
    ("qwen3-next", change("mtp.fc.weight"), "(no tensor mtp.fc.weight)"),
    ("qwen3.5", delta.configure(mtp_num_hidden_layers=0), "mtp_num_hidden_layers is 0"),
    ("qwen3.5", delta.configure(mtp_use_dedicated_embeddings=True), "embeddings is true"),
]


@pytest.mark.parametrize(("name", "spoil", "message"), REFUSALS, ids=[r[2] for r in REFUSALS])
def test_a_checkpoint_without_the_layer_is_refused(name, spoil, message, cases, tmp_path):
    folder = shutil.copytree(cases(name).folder, tmp_path / "model")
    spoil(folder)
    refusal = refusals.refusal(folder, "--device", "cpu", "--draft", "mtp")
    assert "--draft: " in refusal and message in refusal


def test_another_family_is_refused(tmp_path):
    refusal = refusals.refusal(tiny.save_model(tmp_path), "--device", "cpu", "--draft", "mtp")
    assert "this model is a LlamaForCausalLM; use --draft ngram" in refusal


def test_the_plan_counts_the_layer_and_its_cache(tmp_path):
    shutil.copy(ROOT / "tests/oracle/released/glm-5.2.json", tmp_path / "config.json")
    tiny.edit_json(tmp_path / "config.json", quantization_config=...)

    def plan(*flags):
        command = [BIN / "tandem-worker", "--model", tmp_path, "--device", "cpu", "--plan"]
        text = subprocess.check_output([*command, "--tensor-parallel", "8", *flags], text=True)
        return {name: int(number) for name, number in re.findall(r"(.+): +(\d+)", text)}

    plain, drafting = plan(), plan("--draft", "mtp")
    width = 6144
    # The published count, and the drafter's copy of the target's last norm.
    assert drafting["parameters"] == 753_329_940_480 + width
    # In bfloat16: an entry, an indexer's key, and a rank's share of the hidden state.
    assert drafting["cache per token"] - plain["cache per token"] == 2 * (576 + 128 + width // 8)
