"""Log probabilities and greedy tokens against transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from harness import tiny
from harness.oracle import (
    TOLERANCE,
    largest_error,
    load_reference,
    random_prompt,
    reference_logprobs,
)
from harness.protos import ROOT
from harness.server import ids, request, serve

ORIGINAL = {"original_max_position_embeddings": 128}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 16.0, "rope_theta": 1e4, **ORIGINAL}
CHECKPOINTS = {
    "llama": {"family": "Llama", "tie_word_embeddings": True},
    "llama-biases-f32": {"attention_bias": True, "mlp_bias": True, "dtype": torch.float32},
    "llama3-rope-sharded": {
        "rope_parameters": {**LLAMA3, **ORIGINAL, "rope_theta": 5e4},
        "shard_size": "100KB",
    },
    "llama-linear-rope": {"rope_parameters": {"rope_type": "linear", "factor": 4.0}},
    "llama-yarn": {"rope_parameters": YARN, "num_key_value_heads": 4},
    "mistral-window-f16": {"family": "Mistral", "sliding_window": 70, "dtype": torch.float16},
    "mistral-no-window": {"family": "Mistral", "sliding_window": None, "head_dim": 80},
    "qwen2-some-windows": {
        "family": "Qwen2",
        "use_sliding_window": True,
        "sliding_window": 33,
        "max_window_layers": 1,
        "num_key_value_heads": 1,
    },
    "qwen3": {"family": "Qwen3", "head_dim": 128},
    "qwen3-yarn": {
        "family": "Qwen3",
        "head_dim": 32,
        "rope_parameters": {**YARN, "mscale": 1.0, "mscale_all_dim": 0.5, "truncate": False},
    },
}
QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a linked list.",
    "What is 17 times 23? Show your steps.",
    "Translate into French: the library opens at nine.",
    "Tell me a story about a lighthouse keeper.",
    "List five facts about octopuses.",
    "¿Cuál es la capital de Perú y por qué es famosa?",
    "Explain TCP slow start to a child.",
    "Give me a recipe for lentil soup 🙂",
    "Summarise the causes of the First World War.",
]


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_tiny_checkpoint_in_float32(name, tmp_path, record_property):
    folder = tiny.save_model(tmp_path, **CHECKPOINTS[name])
    prompt = random_prompt(560)
    with serve(folder, "--dtype", "float32") as server:
        error = largest_error(server, load_reference(folder), prompt, 40)
    record_property("largest_error", error)
    assert error < TOLERANCE


def test_the_older_config_layout_gives_the_same_model(tmp_path):
    folder = tiny.save_model(tmp_path, **CHECKPOINTS["llama3-rope-sharded"])
    reference = load_reference(folder)
    old = {"rope_theta": 5e4, "rope_scaling": {**LLAMA3, **ORIGINAL}, "rope_parameters": ...}
    tiny.edit_json(folder / "config.json", **old, head_dim=...)
    with serve(folder, "--dtype", "float32") as server:
        assert largest_error(server, reference, list(range(300)), 4) < TOLERANCE


@pytest.fixture(scope="module")
def reference(real_model):
    return load_reference(real_model)


@pytest.fixture(scope="module")
def exact_server(real_model):
    with serve(real_model, "--dtype", "float32") as server:
        yield server


@pytest.fixture(scope="module")
def prose_and_code(exact_server):
    files = ["proto/tandem/v1/inference.proto", "tests/oracle/passage.txt"]
    return [exact_server.tokenize((ROOT / file).read_text())[:1024] for file in files]


def test_real_model_in_float32(exact_server, reference, prose_and_code, record_property):
    error = max(largest_error(exact_server, reference, text, 32) for text in prose_and_code)
    record_property("largest_error", error)
    assert error < TOLERANCE


def test_64_greedy_tokens_match_on_10_prompts(exact_server, reference, real_model):
    tokenizer = AutoTokenizer.from_pretrained(real_model)
    greedy = {"sampling": {"temperature": 0}, "stopping": {"ignore_eos": True}}
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = [
        tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        for chat in chats
    ]
    replies = exact_server.generate_all([request(prompt, 64, **greedy) for prompt in prompts])
    for prompt, reply in zip(prompts, replies, strict=True):
        # If each token is the reference's best after those before it, greedy decoding gives them.
        best = reference_logprobs(reference, prompt + ids(reply)).argmax(-1)
        assert ids(reply) == list(best[-64:])


@pytest.mark.parametrize(("flags", "tolerance"), [([], 0.005), (["--quantize", "int8"], 0.01)])
def test_perplexity_in_16_and_8_bits(
    flags, tolerance, real_model, reference, prose_and_code, record_property
):
    ours, theirs = [], []
    with serve(real_model, *flags) as server:
        for text in prose_and_code:
            reply = server.generate(request(text, 0, logprobs={"prompt": True}))
            ours += [token.logprob for token in reply.prompt_logprobs]
            theirs += list(reference_logprobs(reference, text)[range(len(text) - 1), text[1:]])
    ratio = np.exp(np.mean(theirs) - np.mean(ours))
    record_property("perplexity_ratio", float(ratio))
    record_property("mean_error", float(np.abs(np.subtract(ours, theirs)).mean()))
    assert len(ours) == len(theirs)
    assert abs(ratio - 1) < tolerance
