"""Groups of worker processes compute what one does, each from its own shard."""

import random
import re
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

from harness import tiny
from harness.probes import crowd, probes
from harness.server import Worker, bits, eventually, request, serve

FLOAT32 = ["--dtype", "float32"]


def score(folder, ranks):
    """The reply to a prompt of every token."""
    prompt = random.Random(0).sample(2 * list(range(tiny.VOCAB_SIZE)), 2 * tiny.VOCAB_SIZE)
    options = {"logprobs": {"top": 3, "prompt": True}, "sampling": {"temperature": 0}}
    with serve(folder, *FLOAT32, ranks=ranks) as server:
        return server.generate(request(prompt, 20, stopping={"ignore_eos": True}, **options))


@pytest.mark.parametrize("tied", [False, True])
def test_groups_match_one_rank(model, tmp_path, tied):
    if tied:
        shape = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 32}
        model = tiny.save_model(tmp_path, "Qwen3", tie_word_embeddings=True, **shape)
    alone = score(model, 1)
    for ranks in [2, 4]:
        reply = score(model, ranks)
        assert (reply.fingerprint, bits(reply)) == (alone.fingerprint, bits(alone))


@pytest.mark.parametrize(("ranks", "flags"), [(2, []), (4, FLOAT32)])
def test_one_request_one_answer(model, ranks, flags):
    requests = probes(400)
    with serve(model, *flags, ranks=ranks) as server:
        expected = [bits(server.generate(message)) for message in requests]
        warm = server.generate_all(requests)
    assert warm[-1].usage.cached_tokens > 400
    assert [bits(reply) for reply in warm] == expected

    tight = ["--max-batch-tokens", 23, "--cache-tokens", 500, "--threads", 2]
    with serve(model, *flags, *tight, ranks=ranks) as server:
        replies = server.generate_all([*crowd(12), *requests])
        assert server.worker.load().preemptions > 0
        eventually(server.worker.idle)
    assert [bits(reply) for reply in replies[12:]] == expected


def usage(folder, ranks, stages=1, flags=("--cache-tokens", 16, "--max-batch-tokens", 1), use=None):
    """The bytes that each rank has read, and that it keeps in memory, after any `use`."""

    def field(rank, file, name):
        text = Path(f"/proc/{rank.process.pid}/{file}").read_text()
        return int(re.search(rf"{name}:\s*(\d+)", text)[1])

    # So small a file is hashed by every rank at every start, which is not counted.
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    hashed = size if size < 8 << 20 else 0
    with Worker(folder, *flags, ranks=ranks, stages=stages) as worker:
        if use:
            use(worker)
        return [
            (field(r, "io", "rchar") - hashed, field(r, "status", "RssAnon") << 10)
            for r in worker.ranks
        ]


def save_large_model(folder, **sizes):
    """A Llama whose weights dwarf the program. Returns the bytes of its file."""
    config = transformers.LlamaConfig(hidden_size=1024, head_dim=128, **sizes)
    config.save_pretrained(folder)
    tiny.save_tokenizer(folder)
    with torch.device("meta"):
        shapes = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    weights = {name: torch.full(w.shape, 0.01, dtype=torch.bfloat16) for name, w in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    return (folder / "model.safetensors").stat().st_size


def test_a_rank_reads_and_holds_only_its_share(model, tmp_path, monkeypatch):
    shape = {"vocab_size": 32001, "intermediate_size": 4096, "num_hidden_layers": 4}
    size = save_large_model(tmp_path, num_attention_heads=32, num_key_value_heads=4, **shape)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    try:
        # At the first start the ranks together read the file once more, to hash it.
        first, own = (sum(read for read, _ in usage(folder, 2)) for folder in (tmp_path, model))
        assert (first - own) / size == pytest.approx(2, abs=0.02)
        for ranks in [2, 4]:
            # What a rank of the tiny model uses is the program's own.
            for used, own in zip(usage(tmp_path, ranks), usage(model, ranks), strict=True):
                read, held = ((a - b) / (size / ranks) for a, b in zip(used, own, strict=True))
                print(f"one of {ranks} ranks reads {read:.3f} of its share and holds {held:.3f}")
                assert read == pytest.approx(1, abs=0.01)
                assert held == pytest.approx(1, abs=0.15)
    finally:
        (tmp_path / "model.safetensors").unlink()


def test_ranks_on_one_host_share_memory_that_has_no_name_left(model):
    with Worker(model, ranks=2) as worker:
        maps = [Path(f"/proc/{rank.process.pid}/maps").read_text() for rank in worker.ranks]
    (shared,) = {re.search(r"/dev/shm/tandem-ranks-.*", text)[0] for text in maps}
    assert shared.endswith("(deleted)")
