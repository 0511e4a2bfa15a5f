"""Benchmark and evaluation tools against the real model. tests/clients/run installs them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness.server import serve

QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a fish"], 0),
    ("Water is made of hydrogen and", ["iron", "oxygen", "salt"], 1),
    ("Two plus two equals", ["seven", "nine", "four"], 2),
    ("The opposite of hot is", ["cold", "loud", "green"], 0),
    ("Bees make", ["milk", "honey", "paper clips"], 1),
    ("A week has", ["twelve days", "forty days", "seven days"], 2),
    ("The largest planet in the solar system is", ["Jupiter", "Mercury", "the Moon"], 0),
    ("In French, a small coffee shop is a", ["naïve piñata", "café", "한글 🙂"], 1),
    ("Hamlet was written by", ["Isaac Newton", "Marie Curie", "William Shakespeare"], 2),
    ("Seventeen times three is", ["51", "41", "20"], 0),
    ("The chemical symbol of tin is", ["Ti", "Sn", "Tn"], 1),
    ("The capital of Australia is", ["Sydney", "Melbourne", "Canberra"], 2),
]
ANSWER = "{{choices[answer]}}"
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    },
    "perplexity": {
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "{{question}} " + ANSWER,
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": " " + ANSWER,
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.fixture(scope="module")
def server(real_model):
    with serve(real_model, "--dtype", "float32") as router:
        yield router


def run(program, *arguments, folder):
    """Runs a tool of this environment in `folder`, with no use of the network but the server."""
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "datasets")}
    command = [Path(sys.executable).with_name(program), *map(str, arguments)]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | offline, capture_output=True, text=True, timeout=1200
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
def test_guidellm_completes_a_run(server, real_model, tmp_path, path):
    run(
        "guidellm",
        "run",
        f"--backend=kind=openai_http,target={server.url},request_format={path}",
        f"--tokenizer=kind=huggingface_auto,model={real_model}",
        "--profile=kind=concurrent,streams=4",
        "--constraint=kind=max_requests,count=12",
        "--data=kind=synthetic_text,prompt_tokens=32,output_tokens=16",
        "--output=kind=json,path=report.json",
        folder=tmp_path,
    )
    metrics = json.loads((tmp_path / "report.json").read_text())["benchmarks"][0]["metrics"]
    totals = metrics["request_totals"]
    print(f"\nguidellm, {path}: {totals}")
    assert totals["successful"] == totals["total"] == 12
    assert metrics["output_token_count"]["successful"]["mean"] == 16


def evaluate(folder, backend, arguments):
    """Each task's score, and the model's replies to each of its questions."""
    run(
        "lm_eval",
        f"--model={backend}",
        f"--model_args={arguments}",
        f"--tasks={','.join(TASKS)}",
        "--include_path=.",
        "--device=cpu",
        "--batch_size=4",
        "--log_samples",
        f"--output_path={backend}",
        folder=folder,
    )
    (report,) = (folder / backend).rglob("results_*.json")
    results = json.loads(report.read_text())["results"]
    scores, replies = {}, {}
    for name, task in TASKS.items():
        metric = task["metric_list"][0]["metric"]
        scores[metric] = results[name][f"{metric},none"]
        (log,) = (folder / backend).rglob(f"samples_{name}_*.jsonl")
        samples = sorted(map(json.loads, log.read_text().splitlines()), key=lambda s: s["doc_id"])
        replies[name] = [reply for sample in samples for reply in sample["filtered_resps"]]
    return scores, replies


def test_lm_eval_scores_as_through_transformers(server, real_model, tmp_path):
    rows = [dict(zip(["question", "choices", "answer"], row, strict=True)) for row in QUESTIONS]
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name, task in TASKS.items():
        source = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": "questions.jsonl"}},
            "test_split": "test",
            "doc_to_text": "{{question}}",
        }
        (tmp_path / f"{name}.yaml").write_text(json.dumps(source | task))

    served = f"base_url={server.url}/v1/completions,model={real_model}"
    scores, ours = evaluate(tmp_path, "local-completions", served)
    expected, theirs = evaluate(tmp_path, "hf", f"pretrained={real_model},dtype=float32")

    def likelihoods(replies):
        return [float(score) for score, _ in replies["choose"]] + [
            float(score) for score in replies["perplexity"]
        ]

    pairs = list(zip(likelihoods(ours), likelihoods(theirs), strict=True))
    gap = max(abs(a - b) for a, b in pairs)
    print(f"\nlm-eval through Tandem:       {scores}\nlm-eval through transformers: {expected}")
    print(f"largest gap in {len(pairs)} log likelihoods: {gap:.1e}")
    assert len(pairs) == 4 * len(QUESTIONS)
    assert gap < 2e-3
    assert [greedy for _, greedy in ours["choose"]] == [greedy for _, greedy in theirs["choose"]]
    assert ours["write"] == theirs["write"]
    assert scores == pytest.approx(expected, abs=1e-4)
