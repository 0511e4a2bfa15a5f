"""The capture gate: DSpark's arrays on the CPU against transformers, and elsewhere against it."""

import functools
import re
import shutil
import subprocess
import sys

import pytest

from gpu import draft_gate
from harness import cuda, dspark, oracle, quantize, refusals, tiny
from harness.protos import ROOT
from harness.server import BIN, Program, rank_flags
from oracle.test_deepseek_v4 import NARROW
from oracle.test_deepseek_v4 import save as save_v4

# Before a window is full, across a page's edge and a block's, and past a segment of keys.
ANCHORS = [1, 13, 32, 126, 259]
WINDOWS = {"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]}
DENSE_FORMS = {
    "dense": {"target_layer_ids": [0, 1], "own": ["embed_tokens", "lm_head"]},
    "reduced-gated": {
        "target_layer_ids": [-1, 2, 0],
        "own": ["lm_head"],
        "draft_vocab_size": 77,
        "markov_head_type": "gated",
        "confidence_head_with_markov": False,
    },
    "no-markov": {"target_layer_ids": [1], "markov_rank": 0, "block_size": 7},
    "specforge": {"target_layer_ids": [0, 2]},
    "speculators": {
        **WINDOWS,
        "sliding_window": 20,
        "target_layer_ids": [-1, 2],
        "own": ["embed_tokens", "lm_head"],
        "draft_vocab_size": 90,
    },
    "speculators-silent-anchor": {
        **WINDOWS,
        "sliding_window": 70,
        "sliding_window_non_causal": True,
        "target_layer_ids": [1],
        "sample_from_anchor": False,
    },
}
LAYOUTS = {"specforge": dspark.as_specforge, "speculators": dspark.as_speculators}
FORMS = [*DENSE_FORMS, "deepseek-v4"]


def capture(target, draft, tokens, folder, where="cpu"):
    flags = ["--model", target, "--draft", draft, "--dtype", "float32", "--threads", 1]
    flags += cuda.FLAGS if where == "cuda" else ["--device", "cpu"]
    flags += ["--capture", folder, "--capture-tokens", ",".join(map(str, tokens))]
    flags += ["--capture-anchors", ",".join(map(str, ANCHORS))]
    if where == "two-ranks":
        with Program(
            "tandem-worker", *flags, *rank_flags(0, 2, "127.0.0.1:0"), wait=False
        ) as first:
            own = rank_flags(1, 2, first.await_line("leading on "))
            with Program("tandem-worker", *flags, *own, wait=False) as second:
                assert first.process.wait(120) == second.process.wait(60) == 0
    else:
        subprocess.run([BIN / "tandem-worker", *map(str, flags)], check=True, timeout=300)
    return draft_gate.read_rounds(folder)


class Case:
    def __init__(self, root, form):
        self.target = self.draft = root / "target"
        if form == "deepseek-v4":
            save_v4(self.target, NARROW)
            reference = dspark.DeepseekV4(self.target, oracle.load_model(self.target), [1, 2, 3])
        else:
            self.draft = root / "draft"
            target = oracle.load_model(tiny.save_model(self.target))
            reference = dspark.Dense(self.draft, target, **DENSE_FORMS[form])
            if rewrite := LAYOUTS.get(form.partition("-")[0]):
                rewrite(self.draft)
        model = reference.eval().target[0]
        self.tokens = oracle.prompt_without_a_close_call(oracle.as_reference(model), 270)
        self.expected = {at: reference.round(self.tokens[: at + 1]) for at in ANCHORS}
        self.folder = root / "cpu"
        self.on_cpu = capture(self.target, self.draft, self.tokens, self.folder)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return functools.cache(lambda form: Case(tmp_path_factory.mktemp(form), form))


@pytest.mark.parametrize("where", oracle.PLACES)
@pytest.mark.parametrize("form", FORMS)
def test_the_gate(form, where, cases, tmp_path, record_property):
    case = cases(form)
    if where == "cpu":
        verdict = draft_gate.judge(case.on_cpu, case.expected)
    else:
        rounds = capture(case.target, case.draft, case.tokens, tmp_path, where)
        verdict = draft_gate.judge(rounds, case.on_cpu)
    assert verdict.departure == ""
    assert where != "two-ranks" or verdict.largest_error == 0
    record_property("largest_error", verdict.largest_error)


@pytest.mark.parametrize(
    ("form", "change", "array"),
    [
        ("dense", {"target_layer_ids": [0, 2]}, "main_hidden"),
        ("deepseek-v4", {"dspark_target_layer_ids": [0, 2, 3]}, "main_hidden"),
        ("dense", {"mask_token_id": 298}, "block_outs"),
        ("speculators", {"aux_hidden_state_layer_ids": [0, 2]}, "main_hidden"),
        ("speculators", {"sliding_window_non_causal": True}, "block_outs"),
    ],
)
def test_the_gate_names_a_planted_fault(form, change, array, cases, tmp_path):
    case = cases(form)
    draft = shutil.copytree(case.draft, tmp_path / "draft")
    tiny.edit_json(draft / "config.json", **change)
    rounds = capture(case.target, draft, case.tokens, tmp_path / "arrays")
    assert draft_gate.judge(rounds, case.expected).departure.startswith(f"{array} departs")
    gate = [sys.executable, ROOT / "tests/gpu/draft_gate.py", tmp_path / "arrays", case.folder]
    result = subprocess.run(gate, capture_output=True, text=True)
    assert result.returncode == 1 and f"{array} departs at anchor 1" in result.stderr


@pytest.mark.parametrize(
    ("form", "key", "value"),
    [
        ("dense", "vocab_size", 300),
        ("dense", "hidden_size", 64),
        ("dense", "num_target_layers", 36),
        ("dense", "target_layer_ids", [0, 3]),
        ("dense", "mask_token_id", 301),
        ("dense", "block_size", 0),
        ("dense", "draft_vocab_size", 302),
        ("dense", "markov_head_type", "rnn"),
        ("dense", "architectures", ["LlamaForCausalLM"]),
        ("speculators", "speculators_model_type", "eagle3"),
        ("speculators", "aux_hidden_state_layer_ids", [1, 4]),
        ("speculators", "target_hidden_size", 64),
        ("speculators-silent-anchor", "block_size", 1),
        ("deepseek-v4", "dspark_target_layer_ids", [40, 41, 42]),
        ("deepseek-v4", "hidden_size", 96),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused_by_name(form, key, value, cases, tmp_path):
    draft = shutil.copytree(cases(form).draft, tmp_path / "draft")
    tiny.edit_json(draft / "config.json", **{key: value})
    message = refusals.refusal(cases(form).target, "--device", "cpu", "--draft", draft)
    assert re.search(f"--draft: .*{key} is", message)


def test_a_reduced_vocabulary_must_lie_within_the_targets(cases, tmp_path):
    case = cases("reduced-gated")
    draft = shutil.copytree(case.draft, tmp_path / "draft")
    quantize.edit_tensors(draft, lambda tensors: tensors["d2t"].fill_(tiny.VOCAB_SIZE - 76))
    assert "d2t" in refusals.refusal(case.target, "--device", "cpu", "--draft", draft)
