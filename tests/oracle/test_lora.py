"""LoRA adapters against PEFT, and against themselves in any company."""

import functools
import shutil

import pytest
import torch
from transformers import AutoModelForImageTextToText

from harness import cuda, lora, mtp, oracle, quantize, tiny
from harness.family_checks import Checkpoints
from harness.gguf_files import TinyGguf
from harness.server import bits, ids, request, serve
from harness.web import call
from oracle import test_delta as delta
from oracle import test_dense_families as dense
from oracle import test_gemma as gemma
from oracle import test_gguf as gguf

LLAMA = {"family": "Llama", "attention_bias": True, "mlp_bias": True, "num_hidden_layers": 2}
MIXTRAL = {"family": "Mixtral", "num_local_experts": 2, "num_hidden_layers": 2}
CHECKPOINTS = {
    "llama": LLAMA,
    "phi": dense.CHECKPOINTS["phi3-window"],
    "gemma3": gemma.CHECKPOINTS["gemma3"],  # Its vision tower gets adapted too.
    "gemma4": gemma.CHECKPOINTS["gemma4"],  # Its keys are its values.
    "gemma4-small": gemma.CHECKPOINTS["gemma4-small"],
    "qwen3.5": delta.CHECKPOINTS["qwen-modules"],
    "qwen3-next": delta.CHECKPOINTS["qwen-next-wide"],
    "mixtral": MIXTRAL,
}
# In a model with experts, PEFT takes any target in its MLPs for the routed experts too.
TARGETS = {"qwen3-next": r".*attn\.\w*proj\w*", "mixtral": ["q_proj", "o_proj"]}
SETTINGS = {
    "rank-1": {"r": 1, "lora_alpha": 1},
    "values": {"r": 4, "target_modules": ["q_proj", "v_proj"], "dtype": torch.float16},
    "keys-and-up": {"r": 17, "target_modules": ["k_proj", "up_proj"], "dtype": torch.bfloat16},
    "stabilized": {"r": 64, "lora_alpha": 4.5, "use_rslora": True},
    "expression": {"target_modules": r".*\.1\.mlp\.(gate|down)_proj"},
    "some-layers": {
        "target_modules": ["o_proj", "gate_proj"],
        "layers_to_transform": 0,
        "lora_dropout": 0.1,
        "init_lora_weights": "gaussian",
    },
    "patterns": {
        "exclude_modules": ["layers.0.mlp.up_proj"],
        "rank_pattern": {
            "0.self_attn.q_proj": 2,
            "[qk]_proj": 20,
            "^model.layers.1.mlp.up_proj": 3,
        },
        "alpha_pattern": {r"1\.mlp\..*": 3, "down_proj": 24},
        "use_rslora": True,
        "lora_alpha": 5,
    },
}
PROMPT = oracle.random_prompt(24)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return Checkpoints(CHECKPOINTS, tmp_path_factory)


@pytest.fixture(scope="module")
def llama_adapters(saved, tmp_path_factory):
    """From each folder to its reference."""
    model, root = oracle.load_model(saved.folder("llama")), tmp_path_factory.mktemp("adapters")
    return {root / name: lora.save(model, root / name, **SETTINGS[name]) for name in SETTINGS}


def scored(adapter, prompt=PROMPT, tokens=4):
    return request(prompt, tokens, model=adapter, sampling={"seed": 1}, **oracle.SCORED)


def error_of(server, adapter, reference):
    reply = server.generate(scored(adapter))
    return oracle.error_of(reply, oracle.reference_logprobs(reference, PROMPT + ids(reply)))


def check(model, references, where, record_property, *flags):
    with oracle.serve_at(
        where, model, "--dtype", "float32", *lora.flags(*references), *flags
    ) as server:
        errors = {one.name: error_of(server, one.name, references[one]) for one in references}
        assert min(error_of(server, "", reference) for reference in references.values()) > 0.05
    assert max(errors.values()) < oracle.TOLERANCE, errors
    record_property("largest_error", max(errors.values()))


@pytest.mark.parametrize("where", oracle.PLACES)
def test_ranks_targets_and_scales(saved, llama_adapters, where, record_property):
    check(saved.folder("llama"), llama_adapters, where, record_property)


@pytest.fixture(scope="module")
def family_adapter(saved, tmp_path_factory):
    @functools.cache
    def make(name):
        folder, adapter = saved.folder(name), tmp_path_factory.mktemp("adapter")
        if CHECKPOINTS[name]["family"] in ("Gemma3", "Gemma4"):
            model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        else:
            model = oracle.load_model(folder)
        targets = TARGETS.get(name, "all-linear")
        return {adapter: lora.save(model, adapter, r=5, lora_alpha=5, target_modules=targets)}

    return make


@pytest.mark.parametrize("where", oracle.PLACES)
@pytest.mark.parametrize("name", list(CHECKPOINTS)[1:])
def test_families(saved, family_adapter, name, where, record_property):
    check(saved.folder(name), family_adapter(name), where, record_property)


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_a_gguf_base_of_mixed_types(tmp_path, where, record_property):
    model = TinyGguf("Llama", gguf.mixed, **gguf.BLOCKS_OF_256 | {"num_hidden_layers": 1})
    references = {tmp_path / "adapter": lora.save(model.twin, tmp_path / "adapter")}
    check(model.save(tmp_path / "m.gguf"), references, where, record_property)


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_an_fp8_base(tmp_path, where, record_property):
    folder = tiny.save_model(tmp_path / "model", num_hidden_layers=1)
    quantize.fp8(folder, tmp_path / "twin", "_proj", block=(32, 32))
    reference = lora.save(oracle.load_model(tmp_path / "twin"), tmp_path / "adapter")
    check(folder, {tmp_path / "adapter": reference}, where, record_property)


@pytest.fixture(scope="module")
def crowd(saved, llama_adapters, tmp_path_factory):
    """Seventeen adapters of the Llama."""
    model, root = oracle.load_model(saved.folder("llama")), tmp_path_factory.mktemp("crowd")
    more = [root / f"rank-{rank}" for rank in range(7, 17)]
    for rank, folder in enumerate(more, start=7):
        lora.adapt(model, seed=rank, r=rank).save_pretrained(folder)
    return [*llama_adapters, *more]


@pytest.mark.parametrize(
    ("where", "flags"), [("cpu", []), ("cpu", ["--quantize", "int4"]), ("cuda", [])]
)
def test_equal_bits_alone_among_16_others_and_across_ranks(saved, crowd, where, flags):
    folder, names = saved.folder("llama"), ["", *(one.name for one in crowd)]
    requests = [scored(name, PROMPT[: 1 + index % 11], 5) for index, name in enumerate(names)]
    with oracle.serve_at(where, folder, *flags) as server:
        without_adapters = bits(server.generate(requests[0]))
    flags = [*flags, *lora.flags(*crowd)]
    with oracle.serve_at(where, folder, *flags, "--threads", 1) as server:
        alone = [bits(server.generate(message)) for message in requests]
    assert alone[0] == without_adapters
    assert len(set(alone)) == len(names)

    flags += cuda.FLAGS if where == "cuda" else []
    for ranks, more in [(1, ["--threads", 2]), (2, ["--max-batch-tokens", 23]), (4, [])]:
        if ranks == 4 and where == "cuda":
            continue
        with serve(folder, *flags, *more, ranks=ranks) as server:
            assert list(map(bits, server.generate_all(requests))) == alone, ranks
            assert server.worker.load().passes < 5 * len(requests), "no pass was shared"
    with serve(folder, *flags, stages=2) as server:
        assert list(map(bits, server.generate_all(requests))) == alone


@pytest.mark.parametrize(
    "where", ["cpu", "two-ranks", pytest.param("cuda", marks=pytest.mark.slow)]
)
def test_equal_bits_with_speculation_and_fixed_state(tmp_path, where):
    settings = delta.CHECKPOINTS["qwen-released"]
    folder, adapters = (
        tiny.save_model(tmp_path / "model", **settings),
        [tmp_path / "a", tmp_path / "b"],
    )
    for seed, adapter in enumerate(adapters):
        lora.adapt(oracle.load_model(folder), seed).save_pretrained(adapter)
    mtp.add_layer(folder, tmp_path / "layer", settings)
    delta.nest_as_released(folder)  # Its modules are now under another prefix than the adapters'.
    options = {"logprobs": {"top": 5}, "stopping": {"ignore_eos": True}, "sampling": {"seed": 1}}
    requests = [
        request(PROMPT, 40, model=name, speculate=True, **options) for name in ["a", "", "b"]
    ]
    with oracle.serve_at(where, folder, *lora.flags(*adapters)) as server:
        replies = [server.generate(message) for message in requests]
    assert len(set(map(bits, replies))) == 3

    with oracle.serve_at(where, folder, *lora.flags(*adapters), "--draft", "mtp") as server:
        drafted = server.generate_all(requests)
    assert list(map(bits, drafted)) == list(map(bits, replies))
    assert all(reply.usage.drafted_tokens > 0 for reply in drafted)


@pytest.mark.parametrize(
    ("device", "shape"),
    [([], {}), (cuda.FLAGS, {"ranks": 2}), (cuda.FLAGS, {"stages": 2})],
    ids=["cpu", "cuda-ranks", "cuda-stages"],
)
def test_an_adapter_on_replaced_weights_equals_a_start_with_both(tmp_path, device, shape):
    """With fixed state and a drafter, whose memory and weights are replaced too."""
    settings = delta.CHECKPOINTS["qwen-modules"] | {"released_names": True}
    old, adapter = tiny.save_model(tmp_path / "old", **settings), tmp_path / "adapter"
    lora.adapt(oracle.load_model(old)).save_pretrained(adapter)
    mtp.add_layer(old, tmp_path / "layer", settings)
    new = shutil.copytree(old, tmp_path / "new")
    quantize.edit_tensors(new, lambda tensors: [one.mul_(0.9) for one in tensors.values()])

    def answer(server):
        reply = server.generate(scored("adapter", PROMPT[:5]))
        return reply.fingerprint, bits(reply)

    flags, updates = [*device, *lora.flags(adapter), "--draft", "mtp"], ["--updates-dir", tmp_path]
    with serve(new, *flags) as server:
        expected = answer(server)
    with serve(old, *flags, *updates, router_flags=updates, **shape) as server:
        assert not set(answer(server)) & set(expected)
        call(server, "/update_weights_from_disk", {"model_path": str(new)})
        assert answer(server) == expected


def test_a_trained_base(real_model, tmp_path, record_property):
    adapter = tmp_path / "adapter"
    reference = lora.save(oracle.load_model(real_model), adapter, r=16, lora_alpha=8)
    check(real_model, {adapter: reference}, "cpu", record_property)


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_an_adapter_that_overflows_spoils_no_other_request(saved, tmp_path, where):
    """Its NaNs stay in pages and in a slot, which later requests take over."""
    folder, adapter = saved.folder("qwen3.5"), tmp_path / "wild"
    lora.adapt(oracle.load_model(folder), lora_alpha=1e38).save_pretrained(adapter)
    plain = scored("", PROMPT[:3])
    flags = [*lora.flags(adapter), "--cache-tokens", 32, "--max-sequences", 1]
    with oracle.serve_at(where, folder, *flags) as server:
        expected = bits(server.generate(plain))
        for _ in range(3):
            assert "NaN" in server.refusal(request(PROMPT, 4, model="wild"))[1]
            assert bits(server.generate(plain)) == expected
