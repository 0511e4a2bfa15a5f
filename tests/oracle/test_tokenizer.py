"""The tokenizer against the `tokenizers` library, `tiktoken` and transformers."""

import json
import random
import re
import subprocess
from pathlib import Path

import pytest
import tiktoken
from huggingface_hub import snapshot_download
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import AutoTokenizer

from harness.templates import smollm3_folder
from harness.texts import CASES, LONG_RUNS, varied_texts
from harness.vocabularies import KIMI_PATTERN, save_tiktoken


def split(pattern, behavior="isolated", invert=False):
    return pre_tokenizers.Split(Regex(pattern), behavior, invert)


def gpt4_split(digits):
    return split(
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
        + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def train(tokenizer, alphabet, limit=1000):
    trainer = trainers.BpeTrainer(
        vocab_size=1200,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=alphabet,
        limit_alphabet=limit,
        show_progress=False,
    )
    tokenizer.train_from_iterator(varied_texts(600, ["  "], seed=1), trainer)


def add_tokens(tokenizer):
    tokenizer.add_special_tokens(
        [
            AddedToken("<|end|>", rstrip=True, normalized=False),
            AddedToken("<|end|>!", normalized=False),
            AddedToken("<｜pad｜>", lstrip=True, normalized=False),
            AddedToken("[INST]", normalized=True),
        ]
    )
    tokenizer.add_tokens(
        [
            AddedToken("<think>", normalized=False),
            AddedToken("zork", single_word=True, normalized=False),
            AddedToken("two words", lstrip=True, rstrip=True, normalized=True),
        ]
    )
    return tokenizer


def with_bos():
    return processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])


def byte_level(*splits, normalizer=None, post=None, prefix_space=False, **options):
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.normalizer = normalizer
    last = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=not splits)
    # Training on whole texts makes tokens that cross the splits, so a missed split shows.
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    train(tokenizer, pre_tokenizers.ByteLevel.alphabet())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, last])
    tokenizer.post_processor = post
    tokenizer.decoder = decoders.ByteLevel()
    if options.get("ignore_merges"):
        # Leaves words in the vocabulary that no merge reaches.
        spec = json.loads(tokenizer.to_str())
        del spec["model"]["merges"][::3]
        tokenizer = Tokenizer.from_str(json.dumps(spec))
    return add_tokens(tokenizer)


def sentencepiece(normalizer=None, pre_tokenizer=None, decoder=None, byte_fallback=True):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=byte_fallback))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.post_processor = with_bos()
    tokenizer.decoder = decoder or decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    train(tokenizer, ["▁"], limit=200)
    spec = json.loads(tokenizer.to_str())
    vocab = spec["model"]["vocab"]
    for byte in range(256 if byte_fallback else 0):
        vocab.setdefault(f"<0x{byte:02X}>", len(vocab))
    return add_tokens(Tokenizer.from_str(json.dumps(spec)))


def llama2():
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    return sentencepiece(normalizer=normalizers.Sequence(steps))


def gemma():
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer = sentencepiece(
        normalizers.Replace(" ", "▁"),
        pre_tokenizers.Split(" ", "merged_with_previous"),
        decoders.Sequence(steps),
    )
    tokenizer.add_tokens([AddedToken(run, normalized=False) for run in ("\n", "\n\n", "▁▁")])
    return tokenizer


# gpt-oss and Phi-4-mini.
O200K_PATTERN = (
    KIMI_PATTERN.removeprefix(r"[\p{Han}]+|")
    .replace(r"&&[^\p{Han}]", "")
    .replace(r"[\r\n]*", r"[\r\n/]*")
)
FAMILIES = {
    "llama2": llama2,
    "mistral": lambda: sentencepiece(
        pre_tokenizer=pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    ),
    "llama3": lambda: byte_level(
        gpt4_split(r"\p{N}{1,3}"),
        post=processors.Sequence([processors.ByteLevel(), with_bos()]),
        ignore_merges=True,
    ),
    "qwen": lambda: byte_level(gpt4_split(r"\p{N}"), normalizer=normalizers.NFC()),
}
VARIANTS = {
    "gemma": gemma,
    "o200k": lambda: byte_level(split(O200K_PATTERN), ignore_merges=True),
    # MiniMax M2 and Phi-4 keep the matches by removing all else.
    "minimax": lambda: byte_level(
        split(O200K_PATTERN, "removed", invert=True), normalizer=normalizers.NFC()
    ),
    "deepseek": lambda: byte_level(
        split(r"\p{N}{1,3}"),
        split("[一-龥\u3040-ゟ゠-ヿ]+"),
        split(
            r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?"""
            r"[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        ),
        normalizer=normalizers.Sequence([]),
    ),
    "scripts": lambda: byte_level(split(r"\p{Han}+|[\p{Lu}\p{Lo}&&[^\p{Han}]]+|\s+$|^.")),
    "nfkc": lambda: byte_level(normalizer=normalizers.NFKC(), prefix_space=True),
    "nfd": lambda: byte_level(pre_tokenizers.Digits(), normalizer=normalizers.NFD()),
    "nfkd": lambda: byte_level(
        normalizer=normalizers.Sequence(
            [normalizers.NFKD(), normalizers.Replace(Regex(" {2,}"), " ")]
        )
    ),
    "metaspace": lambda: sentencepiece(
        pre_tokenizer=pre_tokenizers.Metaspace(), decoder=decoders.Metaspace(), byte_fallback=False
    ),
    "empty_matches": lambda: byte_level(split(r"\d*")),
    **{
        behavior: lambda behavior=behavior: byte_level(
            split(r"[\se]", behavior), split(r"\p{L}", behavior, invert=True)
        )
        for behavior in ("removed", "merged_with_previous", "merged_with_next", "contiguous")
    },
}


@pytest.fixture(scope="module")
def ask(build):
    """Sends requests to the driver, and returns its lines."""

    def run(folder, requests):
        result = subprocess.run(
            [build / "testbin/tokenizer_driver", folder],
            input="".join(f"{request}\n" for request in requests),
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()

    return run


def encode(ask, folder, texts, verb="text"):
    lines = ask(folder, [f"{verb} {text.encode().hex()}" for text in texts])
    return [list(map(int, line.split())) for line in lines]


def assert_same(inputs, ours, theirs):
    wrong = [case for case in zip(inputs, ours, theirs, strict=True) if case[1] != case[2]]
    count = len(wrong)
    assert count == 0, ascii(min(wrong, key=lambda case: len(case[0])))[:1000]


def assert_decodes_alike(ask, folder, reference, sequences):
    for keep in (0, 1):
        lines = ask(folder, [f"decode {keep} {' '.join(map(str, ids))}" for ids in sequences])
        theirs = reference.decode_batch(sequences, skip_special_tokens=not keep)
        assert_same(sequences, [bytes.fromhex(line).decode() for line in lines], theirs)


def decodable(reference, sequences):
    """Drops the normalized special token, which the reference rewrites and may fail to skip."""
    inst = reference.token_to_id("[INST]")
    return [[token for token in ids if token != inst] for ids in sequences]


def one_bos(ids, bos):
    return ids[1:] if bos is not None and ids[:2] == [bos, bos] else ids


def assert_agrees(ask, folder, count, extra_texts=()):
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    markers = [token.content for token in reference.get_added_tokens_decoder().values()]
    texts = [*varied_texts(count, sorted(markers)), *extra_texts]
    bos = next(iter(reference.encode("").ids), None)
    theirs = [one_bos(encoding.ids, bos) for encoding in reference.encode_batch_fast(texts)]
    assert_same(texts, encode(ask, folder, texts), theirs)

    sequences = decodable(reference, theirs)
    if not reference.model.byte_fallback:
        # Random ids make invalid UTF-8. With byte fallback the reference then also drops the whole
        # characters of that run of bytes, which a stream has already sent.
        rng = random.Random(2)
        ids = range(3, 300)
        sequences += [rng.choices(ids, k=6) for _ in range(count // 10)]
    assert_decodes_alike(ask, folder, reference, sequences)


@pytest.mark.parametrize(
    "name",
    ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "FacebookAI/roberta-base"],
)
def test_published_tokenizer(ask, name):
    files = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
    assert_agrees(ask, Path(snapshot_download(name, allow_patterns=files)), 10_000, LONG_RUNS)


def test_smollm3s_tokenizer(ask):
    assert_agrees(ask, smollm3_folder(), 1000)


@pytest.mark.parametrize("name", FAMILIES)
def test_family_pipeline(ask, tmp_path, name):
    FAMILIES[name]().save(str(tmp_path / "tokenizer.json"))
    assert_agrees(ask, tmp_path, 10_000, LONG_RUNS)


@pytest.mark.parametrize("name", VARIANTS)
def test_other_pipeline(ask, tmp_path, name):
    VARIANTS[name]().save(str(tmp_path / "tokenizer.json"))
    assert_agrees(ask, tmp_path, 1000)


@pytest.mark.parametrize("name", FAMILIES)
def test_literal_prompt_has_no_special_tokens(ask, tmp_path, name):
    reference = FAMILIES[name]()
    reference.save(str(tmp_path / "tokenizer.json"))
    reference.encode_special_tokens = True
    texts = [f"x{text}" for text in varied_texts(1000, ["<s>", "<|end|>", "[INST]", "<think>"])]
    lines = ask(tmp_path, [f"prompt {t.encode().hex()} 0 {len(t.encode())}" for t in texts])
    theirs = [e.ids for e in reference.encode_batch_fast(texts, add_special_tokens=False)]
    assert_same(texts, [list(map(int, line.split())) for line in lines], theirs)


@pytest.mark.parametrize(
    ("family", "model_type", "config"),
    [
        ("llama2", "llama", {"tokenizer_class": "LlamaTokenizer"}),
        ("llama2", "llama", {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}),
        ("llama2", "llama", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
        ("llama2", "mistral", {"tokenizer_class": "LlamaTokenizer", "add_bos_token": False}),
        ("mistral", "mistral", {"tokenizer_class": "LlamaTokenizer", "add_eos_token": True}),
        ("llama2", "phi3", {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
        ("mistral", "mixtral", {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
        ("gemma", "gemma3", {"tokenizer_class": "GemmaTokenizer"}),
        ("gemma", "gemma4", {"tokenizer_class": "GemmaTokenizer"}),
        ("o200k", "gpt_oss", {"tokenizer_class": "PreTrainedTokenizerFast"}),
        ("minimax", "minimax_m2", {"tokenizer_class": "GPT2Tokenizer"}),
        ("minimax", "phi3", {"tokenizer_class": "GPT2Tokenizer"}),
        ("llama3", "llama", {"tokenizer_class": "PreTrainedTokenizerFast"}),
        ("qwen", "qwen3", {"tokenizer_class": "Qwen2Tokenizer", "add_bos_token": True}),
    ],
)
def test_folder_reads_as_in_transformers(ask, tmp_path, family, model_type, config):
    tokenizer = (FAMILIES | VARIANTS)[family]()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    added = {token.pop("id"): token for token in json.loads(tokenizer.to_str())["added_tokens"]}
    added[tokenizer.token_to_id("<think>")]["rstrip"] = True
    added[tokenizer.token_to_id("[INST]")]["normalized"] = False
    added[tokenizer.get_vocab_size()] = added[1] | {"content": "<|only_in_config|>"}
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "q"}
    config = config | names | {"added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))

    reference = AutoTokenizer.from_pretrained(tmp_path)
    texts = varied_texts(1000, [token["content"] for token in added.values()])
    bos = next(iter(reference("").input_ids), None)
    theirs = [one_bos(ids, bos) for ids in reference(texts).input_ids]
    assert_same(texts, encode(ask, tmp_path, texts), theirs)
    theirs = reference(texts, add_special_tokens=False).input_ids
    assert_same(texts, encode(ask, tmp_path, texts, "prompt"), theirs)
    theirs = decodable(tokenizer, theirs)
    lines = ask(tmp_path, [f"decode 0 {' '.join(map(str, ids))}" for ids in theirs])
    ours = [bytes.fromhex(line).decode() for line in lines]
    assert_same(texts, ours, reference.decode(theirs, skip_special_tokens=True))


def test_deepseeks_markup_cannot_be_typed(ask, tmp_path):
    reference = Tokenizer(
        models.BPE({c: i for i, c in enumerate(pre_tokenizers.ByteLevel.alphabet())}, [])
    )
    reference.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    reference.decoder = decoders.ByteLevel()
    text = "<｜User｜>｜DSML｜"
    as_text = reference.encode(text).ids
    reference.add_tokens(["<｜User｜>", "｜DSML｜"])
    reference.save(str(tmp_path / "tokenizer.json"))
    size = len(text.encode())
    (line,) = ask(tmp_path, [f"prompt {(text * 2).encode().hex()} {size} {2 * size}"])
    assert list(map(int, line.split())) == [256, 257, *as_text]


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    """A folder like Kimi's, and tiktoken's encoding of it.

    The tokens are random stretches of text in random order. So they cross the pattern's splits,
    can be joined in several ways or in none, and may rank before their parts.
    """
    rng = random.Random(3)
    text = "".join(varied_texts(1500, CASES, seed=1)).encode()
    starts = rng.choices(range(len(text)), k=40_000)
    tokens = {text[at : at + rng.choice([2, 2, 3, 3, 4, 5, 6, 9])] for at in starts}
    tokens = sorted(tokens | {bytes([byte]) for byte in range(256)} | {b"AA", b"AAAA", b"\n\n"})
    rng.shuffle(tokens)
    folder = tmp_path_factory.mktemp("kimi")
    names = ["[BOS]", "<|im_end|>", "<|open|>", "<think>"]
    special = save_tiktoken(folder, tokens, names, ordinary=names[2:])
    ranks = {token: rank for rank, token in enumerate(tokens)}
    return folder, tiktoken.Encoding(
        "kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=special
    )


def test_tiktoken_vocabulary(ask, kimi):
    folder, reference = kimi
    markers = [*map(reference.decode, [[reference.n_vocab - n] for n in (256, 255, 254, 253, 1)])]
    texts = [*varied_texts(10_000, markers + CASES), *(run[-20_000:] for run in LONG_RUNS)]
    theirs = [reference.encode(text, allowed_special="all") for text in texts]
    assert_same(texts, encode(ask, folder, texts), theirs)
    lines = ask(folder, [f"decode 1 {' '.join(map(str, ids))}" for ids in theirs])
    assert_same(texts, [bytes.fromhex(line).decode() for line in lines], texts)

    texts = [text for text in texts[:2000] if text]
    lines = ask(folder, [f"prompt {t.encode().hex()} 0 {len(t.encode())}" for t in texts])
    ours = [list(map(int, line.split())) for line in lines]
    assert_same(texts, ours, [reference.encode_ordinary(text) for text in texts])


@pytest.mark.parametrize(
    ("name", "old", "new", "error"),
    [
        ("tiktoken.model", "AA== 0", "A!== 0", "the line `A!== 0` must be"),
        ("tiktoken.model", "AA== 0", "AA==", "a space and a rank"),
        ("tiktoken.model", "AA== 0", "AA== 256", "a rank beyond the 256 tokens"),
        ("tiktoken.model", "AA== 0", "AA== 1", "repeats a token or a rank"),
        ("tiktoken.model", "AA== 0", "AAA= 0", "no token for the byte 0"),
        ("tokenizer_config.json", "TikToken", "Other", 'tokenizer_class is "OtherTokenizer"'),
        ("tokenizer_config.json", '"256"', '"255"', "special tokens have 256 to 511"),
        ("tokenizer_config.json", '"[BOS]"', "7", "[256].content must be a string"),
    ],
)
def test_a_faulty_tiktoken_vocabulary_is_refused(ask, tmp_path, name, old, new, error):
    save_tiktoken(tmp_path, [bytes([byte]) for byte in range(256)], ["[BOS]"])
    (tmp_path / name).write_text((tmp_path / name).read_text().replace(old, new, 1))
    with pytest.raises(AssertionError, match=f"{name}: .*{re.escape(error)}"):
        ask(tmp_path, [])
