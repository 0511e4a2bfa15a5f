"""Speculation changes the speed and nothing else."""

import json
import signal
import subprocess
from contextlib import ExitStack, contextmanager

import pytest
from transformers import AutoModelForCausalLM

from cli.mock_hub import SMALLEST, MockHub
from e2e.scripted_worker import NO_WORKER_TIMEOUT, ScriptedWorker
from harness import cuda, dspark, mtp, nccl, tiny
from harness.protos import ROOT, pb
from harness.server import BIN, Program, Worker, bits, eventually, ids, request, route
from harness.web import COMPLETIONS, call
from oracle import test_latent

CONFIGS = ROOT / "tests/engine/configs"
ARCHITECTURES = ["llama", "deepseek_v3", "glm", "kimi_linear", "kimi_k3", "qwen3_5", "deepseek_v4"]
DRAFTERS = ["ngram", "model", "dspark", "mtp"]
WITH_MTP = ["deepseek_v3", "glm4_moe", "glm_mtp", "qwen3_5"]
PAIRS = [(name, one) for one in DRAFTERS for name in (WITH_MTP if one == "mtp" else ARCHITECTURES)]
# Among so few likely tokens even a random drafter is often right, and often wrong.
FEW = {"logit_bias": {ord(letter): 12 for letter in "abc"}}
POLICIES = {
    "greedy": {"sampling": {"temperature": 0, **FEW}},
    "temperature": {"sampling": {"temperature": 1.3, "top_k": 20, **FEW}},
    "penalties": {
        "sampling": {"repeat_penalty": 1.1, "frequency_penalty": 0.2, "repeat_last_n": 9, **FEW}
    },
    "mirostat": {"sampling": {"mirostat": {"tau": 2}, **FEW}},
    "grammar": {"sampling": FEW, "constraint": {"regex": "(a[bc]{2}){11}b"}},
    "mirostat in a grammar": {
        "sampling": {"mirostat": {}, **FEW},
        "constraint": {"regex": "[ab]{50}"},
    },
}


def make(policy, speculate, length=40, seed=1, prompt="abcabbacca" * 12, **stopping):
    fields = {**POLICIES[policy], "logprobs": {"top": 3}, "speculate": speculate}
    fields["sampling"] = {**fields["sampling"], "seed": seed}
    return request(prompt, length, stopping=stopping, **fields)


def synthetic(folder, architecture):
    """A config, for --synthetic-weights, and the folder of a DSpark drafter for it."""
    config = json.loads((CONFIGS / f"{architecture}.json").read_text())
    text = config.get("text_config", config)
    text["vocab_size"] = tiny.VOCAB_SIZE
    drafter = {**dspark.DENSE, "target_layer_ids": [0, 1], "vocab_size": tiny.VOCAB_SIZE}
    drafter["hidden_size"] = text["hidden_size"]
    if architecture == "deepseek_v4":
        own = {"block_size": 5, "noise_token_id": 9, "target_layer_ids": [2, 3], "markov_rank": 6}
        drafter = config | {f"dspark_{key}": value for key, value in own.items()}
    for name, content in [("target", config), ("draft", drafter)]:
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(content))
    tiny.save_tokenizer(folder / "target")
    return folder / "target", folder / "draft"


@contextmanager
def drafting(drafter, target, draft, *flags, draft_model=None, ranks=1, stages=1):
    flags = ["--synthetic-weights", "--threads", 1, *flags]
    with ExitStack() as stack:
        router_flags = ["--draft", "ngram"] if drafter == "ngram" else []
        helper = None
        if drafter == "model":
            helper = stack.enter_context(Worker(draft_model, "--threads", 1))
            router_flags = ["--draft-workers", helper.address]
        own = {"dspark": ["--draft", draft], "mtp": ["--draft", "mtp"]}.get(drafter, [])
        launch = {"launch": lambda rank: {"env": nccl.environment(rank)}, "stages": stages}
        worker = stack.enter_context(Worker(target, *flags, *own, ranks=ranks, **launch))
        router = stack.enter_context(route(target, [worker], *router_flags))
        router.helper = helper
        eventually(lambda: router.generate(make("greedy", True, 4)).usage.drafted_tokens)
        yield router


def check_policies(server, policies=POLICIES, length=40, cramped=False):
    """Each policy alone and plain, against all at once with drafts forced and with them left on."""
    seeds = [(policy, seed) for policy in policies for seed in (1, 2)]
    plain = [server.generate(make(policy, False, length, seed)) for policy, seed in seeds]
    assert not any(reply.usage.drafted_tokens for reply in plain)
    for speculate in (None, True):
        replies = server.generate_all([make(p, speculate, length, seed) for p, seed in seeds])
        assert list(map(bits, replies)) == list(map(bits, plain))
        assert {reply.fingerprint for reply in replies} == {plain[0].fingerprint}
    assert cramped or all(reply.usage.drafted_tokens > 0 for reply in replies)
    accepted = sum(reply.usage.accepted_tokens for reply in replies)
    assert 0 < accepted < sum(reply.usage.drafted_tokens for reply in replies)
    eventually(server.worker.idle)
    return plain


@pytest.mark.parametrize(("architecture", "drafter"), PAIRS)
def test_equal_bits(architecture, drafter, tiny_model, tmp_path):
    with drafting(drafter, *synthetic(tmp_path, architecture), draft_model=tiny_model) as server:
        check_policies(server)


ELSEWHERE = {
    "cuda": (cuda.FLAGS, {}),
    "two-ranks": ([], {"ranks": 2}),
    "two-stages": ([], {"stages": 2}),
    "two-stages-of-two-gpus": (cuda.FLAGS, {"stages": 2, "ranks": 2}),
}


@pytest.mark.parametrize("where", ELSEWHERE)
@pytest.mark.parametrize(
    ("architecture", "drafter"),
    [("llama", "dspark"), ("deepseek_v4", "dspark"), ("glm_mtp", "mtp")],
)
def test_a_workers_own_drafter_elsewhere(architecture, drafter, where, tmp_path):
    flags, shape = ELSEWHERE[where]
    with drafting(drafter, *synthetic(tmp_path, architecture), *flags, **shape) as server:
        check_policies(server, ["temperature", "mirostat in a grammar"], 12)


@pytest.mark.parametrize(
    ("architecture", "drafter"),
    [("llama", "dspark"), ("kimi_linear", "dspark"), ("glm_mtp", "mtp"), ("qwen3_next", "mtp")],
)
def test_a_small_cache_and_a_short_context(architecture, drafter, tmp_path):
    folders = synthetic(tmp_path, architecture)
    flags = ["--cache-tokens", 320, "--context", 158, "--max-batch-tokens", 13]
    with drafting(drafter, *folders, *flags) as server:
        replies = check_policies(server, cramped=True)
        assert replies[0].finish_reason == pb.FINISH_REASON_LENGTH
        assert replies[0].usage.completion_tokens == 38
    with Worker(folders[0], "--synthetic-weights", *flags) as bare, route(folders[0], [bare]) as it:
        reply = it.generate(make("greedy", False))
    assert (bits(reply), reply.fingerprint) == (bits(replies[0]), replies[0].fingerprint)


@pytest.mark.parametrize("where", ["cpu", "two-ranks", "two-gpus"])
def test_mtp_shares_the_targets_noise(where, tmp_path):
    """So hot a draw is nearly all noise, so even a random layer guesses it."""
    target, _ = synthetic(tmp_path, "qwen3_next")
    flags = ["--synthetic-weights", "--draft", "mtp"]
    if where == "two-gpus":
        worker = nccl.group(target, 2, *flags)
    else:
        worker = Worker(target, *flags, ranks=2 if where == "two-ranks" else 1)
    with worker, route(target, [worker]) as server:
        fields = {"sampling": {"temperature": 100, "seed": 1}, "stopping": {"ignore_eos": True}}
        usage = server.generate(request([7], 80, speculate=True, **fields)).usage
    assert usage.accepted_tokens > 0.9 * usage.drafted_tokens > 45


@pytest.fixture(scope="module")
def twin(tiny_model):
    """The draft model is the target itself."""
    with (
        Worker(tiny_model, "--threads", 1) as target,
        Worker(tiny_model, "--threads", 1) as helper,
        route(tiny_model, [target], "--draft-workers", helper.address) as router,
    ):
        eventually(lambda: router.generate(make("greedy", True, 4)).usage.drafted_tokens)
        yield router


@pytest.mark.parametrize("policy", ["temperature", "penalties", "mirostat"])
def test_a_draft_model_shares_the_targets_noise(policy, twin):
    usage = twin.generate(make(policy, True, 60)).usage
    assert usage.accepted_tokens == usage.drafted_tokens > 40


def test_the_end_falls_inside_an_accepted_draft(twin):
    text = twin.generate(make("temperature", False)).text
    endings = [{"length": length} for length in range(1, 9)]
    endings += [{"stop_strings": [text[at : at + 4]]} for at in range(8)]
    endings += [{"stop_tokens": [ord(letter)]} for letter in "abc"]
    for ending in endings:
        plain, drafted = twin.generate_all(
            [make("temperature", s, **ending) for s in (False, True)]
        )
        for reply in (plain, drafted):
            for field in ("drafted_tokens", "accepted_tokens", "cached_tokens"):
                reply.usage.ClearField(field)
        assert drafted == plain


def test_drafts_stop_where_the_grammar_completes(tiny_server):
    fields = {"constraint": {"regex": "abcabc"}, "speculate": True}
    usage = tiny_server.generate(request("abc" * 9, 50, **fields)).usage
    assert usage.completion_tokens == 6
    assert 0 < usage.accepted_tokens == usage.drafted_tokens <= 6


@pytest.mark.parametrize(("policy", "opens"), [("temperature", [0]), ("mirostat", [0, 7, 14, 21])])
def test_blocks_are_promoted_unless_mirostat_forbids(policy, opens, tiny_model, tiny_server):
    plain = tiny_server.generate(make(policy, False, 28, prompt="a"))
    with ScriptedWorker(tiny.VOCAB_SIZE) as helper:
        helper.script = ids(plain)
        flags = ["--draft-workers", helper.address, *NO_WORKER_TIMEOUT]
        with route(tiny_model, [tiny_server.worker], *flags) as router:
            eventually(lambda: router.generate(make(policy, True, 4, prompt="a")) and helper.opens)
            helper.opens.clear()
            assert bits(router.generate(make(policy, True, 28, prompt="a"))) == bits(plain)
    assert [len(order.committed) for order in helper.opens] == opens


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_slow_or_dead_draft_worker_only_turns_speculation_off(fate, tiny_model, tmp_path):
    with drafting("model", *synthetic(tmp_path, "llama"), draft_model=tiny_model) as server:
        plain = server.generate(make("temperature", False, 150))
        stream = server.stream(make("temperature", True, 150))
        pieces = [next(stream)]
        server.helper.process.send_signal(fate)
        assert [token for piece in [*pieces, *stream] for token in piece.tokens] == plain.tokens
        for speculate in (None, True):
            assert bits(server.generate(make("temperature", speculate, 150))) == bits(plain)
        server.helper.kill()


def test_a_draft_model_with_another_vocabulary_is_refused(tiny_model, tiny_server, tmp_path):
    other = tiny.save_model(tmp_path, vocab_size=400)
    command = [BIN / "tandem", "serve", tiny_model, "--draft", other, "--port=0", "--http-port=0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and "vocab_size is 400; the target's is 301" in result.stderr
    with (
        Worker(other) as helper,
        Program(
            "tandem-router",
            *("--model", tiny_model, "--port", 0, "--http-port", 0),
            *("--workers", tiny_server.worker.address, "--draft-workers", helper.address),
            stderr=subprocess.PIPE,
        ) as router,
    ):
        line = next(line for line in router.process.stderr if "draft worker" in line)
        assert "refused" in line and "vocab_size is 400" in line


def check_accepts_some(server):
    body = {"prompt": "abcabbacca" * 9, "max_tokens": 30, "speculate": True, **FEW}

    def accepted():
        usage = call(server, COMPLETIONS, body)["usage"]
        return usage.get("completion_tokens_details", {}).get("accepted_prediction_tokens")

    assert 0 < eventually(accepted) < 30


def user_of(hub, home):
    """An environment that knows only this hub."""
    return {"HOME": str(home), "HF_ENDPOINT": hub.url}


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_tandem_serve_drafts_and_http_reports_it(drafter, tiny_model, tmp_path):
    model = tiny_model
    draft = {"model": tiny_model, "dspark": tmp_path / "draft"}.get(drafter, drafter)
    if drafter == "mtp":
        settings = test_latent.CHECKPOINTS["v3-yarn"]
        model = tiny.save_model(tmp_path / "model", **settings)
        mtp.add_layer(model, tmp_path / "layer", settings)
    if drafter == "dspark":
        dspark.Dense(draft, AutoModelForCausalLM.from_pretrained(tiny_model), target_layer_ids=[1])
    flags = ["serve", model, "--draft", draft, "--port", 0, "--http-port", 0]
    with Program("tandem", *flags) as server:
        check_accepts_some(server)


def test_a_published_drafter_is_served_by_its_hub_name(tiny_model, tmp_path):
    draft, target = tmp_path / "draft", AutoModelForCausalLM.from_pretrained(tiny_model)
    dspark.Dense(draft, target, target_layer_ids=[1], sample_from_anchor=False)
    dspark.as_speculators(draft)
    files = {file.name: file.read_bytes() for file in draft.iterdir()}
    with MockHub(files, "acme/tiny-speculator.dspark").running() as hub:
        flags = ["serve", tiny_model, "--draft", hub.name, "--port", 0, "--http-port", 0]
        with Program("tandem", *flags, env=user_of(hub, tmp_path)) as server:
            check_accepts_some(server)


def test_mtp_is_refused_before_any_weights_come(tmp_path):
    with MockHub(dict(SMALLEST)).running() as hub:
        command = [BIN / "tandem", "serve", hub.name, "--draft=mtp", "--port=0", "--http-port=0"]
        env = user_of(hub, tmp_path)
        result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and "this model is a LlamaForCausalLM" in result.stderr
    assert "config.json" in hub.downloads() and "model.safetensors" not in hub.downloads()
