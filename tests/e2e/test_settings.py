"""The settings that come from vLLM, and the limits on the work that one request can ask for."""

import json
import shutil

import grpc
import pytest
from tokenizers import Tokenizer, processors

from e2e.scripted_worker import ScriptedWorker
from harness import tiny
from harness.protos import pb_grpc
from harness.server import TIMEOUT, Router, Worker, bits, ids, join, request, route

INVALID = grpc.StatusCode.INVALID_ARGUMENT
START = 256
CONTEXT = 8192  # The scripted worker's.
FEW = {ord(letter): 12 for letter in "abc "}
EAGER_TO_END = {tiny.END: 50}


def sample(server, max_tokens=60, stopping=None, **sampling):
    message = request("abc", max_tokens, stopping=stopping, sampling={"seed": 1, **sampling})
    return server.generate(message)


def test_min_tokens_holds_back_every_end_token(tiny_server):
    assert ids(sample(tiny_server, logit_bias=EAGER_TO_END)) == [tiny.END]
    reply = sample(tiny_server, stopping={"min_tokens": 7}, logit_bias=EAGER_TO_END)
    assert ids(reply).index(tiny.END) == 7
    reply = sample(tiny_server, stopping={"min_tokens": 3, "stop_tokens": [9]}, logit_bias={9: 50})
    assert (ids(reply).index(9), reply.stop_token) == (3, 9)


def test_min_tokens_holds_inside_a_constraint(tiny_server):
    fields = {"sampling": {"logit_bias": EAGER_TO_END}, "constraint": {"regex": "x+"}}
    assert tiny_server.generate(request("a", **fields)).text == "x"
    assert tiny_server.generate(request("a", stopping={"min_tokens": 5}, **fields)).text == "xxxxx"


@pytest.mark.parametrize(("min_tokens", "text"), [(0, "a"), (2, "a"), (3, "a;;b"), (7, "a;;b;;;")])
def test_a_stop_string_counts_once_it_ends_after_min_tokens(scripted, min_tokens, text):
    scripted.worker.script = list(b"a;;b;;;")
    stopping = {"stop_strings": [";;"], "min_tokens": min_tokens}
    assert scripted.generate(request("a", 7, stopping=stopping)).text == text


def test_bad_words_are_never_written(tiny_server):
    free = sample(tiny_server, 200, logit_bias=FEW).text
    assert "ab" in free and "cc" in free and "c" in free
    text = sample(tiny_server, 200, logit_bias=FEW, bad_words=["ab", " cc"]).text
    assert "ab" not in text and "cc" not in text
    assert "b" in text and "c" in text
    assert "c" not in sample(tiny_server, 200, logit_bias=FEW, bad_words=["c"]).text


def test_a_bad_word_is_also_banned_after_a_space(server):
    def first(**sampling):
        message = request("The capital of France is", 1, sampling={"temperature": 0, **sampling})
        return server.generate(message).text

    assert first(logit_bias=dict.fromkeys(server.tokenize(" Paris"), 5)) == " Paris"
    assert "Paris" not in first(
        logit_bias=dict.fromkeys(server.tokenize(" Paris"), 5), bad_words=["Paris"]
    )


def test_only_allowed_tokens_are_drawn(tiny_server):
    allowed = [300, 7, 65, 7]
    assert set(ids(sample(tiny_server, temperature=9, allowed_token_ids=allowed))) == {7, 65, 300}
    sampling = {"seed": 1, "temperature": 9, "allowed_token_ids": list(b"axy")}
    message = request("a", 30, sampling=sampling, constraint={"regex": "[a-x]{30}"})
    assert set(tiny_server.generate(message).text) == {"a", "x"}


def test_a_rule_that_forbids_nothing_drawn_changes_no_token(tiny_server):
    plain = sample(tiny_server, logit_bias=FEW)
    assert bits(sample(tiny_server, logit_bias=FEW, bad_words=["zzz"])) == bits(plain)


def with_every_rule(max_tokens, **fields):
    """It would end at once, but for min_tokens."""
    sampling = {"seed": 3, "logit_bias": FEW | EAGER_TO_END, "bad_words": ["ab", "ccc"]}
    sampling |= {"allowed_token_ids": [*b"abc ", tiny.END]} | fields.pop("sampling", {})
    stopping = {"min_tokens": max_tokens - 9, "stop_strings": ["ca"], "include_stop_string": True}
    fields = {"logprobs": {"top": 20}, "truncate_prompt_tokens": 30, **fields}
    return request("cacbcc a" * 9, max_tokens, stopping=stopping, sampling=sampling, **fields)


@pytest.mark.parametrize("sampling", [{}, {"mirostat": {"tau": 2}}])
def test_the_rules_keep_their_bits_when_drafted_or_resumed(tiny_server, sampling):
    plain = tiny_server.generate(with_every_rule(60, sampling=sampling, speculate=False))
    assert ids(plain).index(tiny.END) == 51
    drafted = tiny_server.generate(with_every_rule(60, sampling=sampling, speculate=True))
    assert bits(drafted) == bits(plain) and drafted.usage.accepted_tokens > 0
    for cut in (1, 25, 51):
        message = with_every_rule(60, sampling=sampling, resume_tokens=ids(plain)[:cut])
        rest = tiny_server.generate(message)
        assert list(rest.tokens) == plain.tokens[cut:]
        assert rest.text == plain.text[cut:]
    _, error = tiny_server.refusal(with_every_rule(60, resume_tokens=list(b"cab")))
    assert "resume_tokens[2]" in error


def test_the_rules_keep_their_bits_when_a_worker_dies(tiny_model):
    message = with_every_rule(1200)
    with (
        Worker(tiny_model, "--threads", 1) as first,
        Worker(tiny_model, "--threads", 1) as second,
        route(tiny_model, [first, second]) as router,
    ):
        # Unread, the stream cannot end: flow control holds it up.
        options = [("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(router.address, options) as channel:
            stream = pb_grpc.InferenceServiceStub(channel).StreamGenerate(message, timeout=TIMEOUT)
            pieces = [next(stream) for _ in range(10)]
            (second if first.idle() else first).kill()
            moved = join([*pieces, *stream])
        assert moved.usage.migrations == 1
        assert bits(moved) == bits(router.generate(message))


def test_special_tokens_and_the_stop_stay_in_the_text_if_asked(scripted):
    def text(stopping=None, **fields):
        return scripted.generate(request("a", stopping=stopping, **fields)).text

    scripted.worker.script = [*b"a", START, *b"bEND!", tiny.END]
    keep_stop = {"include_stop_string": True}
    assert text() == text(keep_stop) == "abEND!"
    assert text(keep_special_tokens=True) == "a<|start|>bEND!"
    assert text(keep_stop, keep_special_tokens=True) == "a<|start|>bEND!<|end|>"
    assert text({"stop_strings": ["END"]}) == "ab"
    assert text({"stop_strings": ["END"], **keep_stop}) == "abEND"
    assert text({"stop_tokens": list(b"N"), **keep_stop}) == "abEN"
    assert text({"stop_strings": ["<|start|>"]}, keep_special_tokens=True) == "a"


@pytest.fixture(scope="module")
def dated(tiny_model, tmp_path_factory):
    """A scripted router whose tokenizer adds a BOS, and whose template prints the date."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("dated") / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|start|> $A", special_tokens=[("<|start|>", START)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(
        "{{ date if date is defined else strftime_now('%Y') }}:{{ messages[0].content }}"
        "{{ '>' if add_generation_prompt }}"
    )
    with ScriptedWorker(tiny.VOCAB_SIZE) as worker, route(folder, [worker]) as router:
        worker.script = list(b"xyz")
        yield router


HI = [("user", "hi")]
IN_1970 = {"unix_time": 0}


@pytest.mark.parametrize(
    ("prompt", "fields", "tokens"),
    [
        ("hi", {}, [START, *b"hi"]),
        ("hi", {"add_special_tokens": False}, b"hi"),
        ([1, 2], {"add_special_tokens": True}, [1, 2]),
        (HI, {"chat": IN_1970}, b"1970:hi>"),
        (HI, {"chat": IN_1970, "add_special_tokens": True}, [START, *b"1970:hi>"]),
        (HI, {"chat": {"add_generation_prompt": False, **IN_1970}}, b"1970:hi"),
        ("abcdef", {"truncate_prompt_tokens": 3}, [START, *b"ef"]),
        ("abcdef", {"truncate_prompt_tokens": 3, "add_special_tokens": False}, b"def"),
        ("ab", {"truncate_prompt_tokens": 9}, [START, *b"ab"]),
        ([1, 2, 3], {"truncate_prompt_tokens": 2}, [2, 3]),
        (HI, {"truncate_prompt_tokens": 3}, b"hi>"),
        ("a" * 50_000 + "b", {"truncate_prompt_tokens": -1}, [START, *b"a" * (CONTEXT - 5), *b"b"]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_the_settings_of_a_prompt(dated, prompt, fields, tokens):
    assert dated.generate(request(prompt, 3, **fields)).usage.prompt_tokens == len(tokens)
    assert list(dated.worker.opens[-1].prompt) == list(tokens)


def test_resuming_a_chat_that_shows_the_date_needs_its_time(dated):
    def resume(**chat):
        return request(HI, 3, chat=chat, sampling={"seed": 1}, resume_tokens=list(b"x"))

    code, error = dated.refusal(resume())
    assert code == INVALID and "resume_tokens needs the unix_time" in error
    assert dated.generate(resume(**IN_1970)).text == "yz"
    assert dated.generate(resume(template_args_json='{"date": "today"}')).text == "yz"


CONFLICT = {"add_generation_prompt": False, "template_args_json": '{"add_generation_prompt": true}'}


@pytest.mark.parametrize(
    ("message", "error"),
    [
        (request("a", 4, stopping={"min_tokens": 5}), "min_tokens is 5; it must be at most"),
        (request("a", sampling={"bad_words": ["a", ""]}), "bad_words[1] has 0 bytes"),
        (request("a", sampling={"bad_words": ["a"] * 1025}), "bad_words has 1025 entries"),
        (request("a", sampling={"allowed_token_ids": [1, 301]}), "allowed_token_ids[1] is 301"),
        (request("a", truncate_prompt_tokens=0), "truncate_prompt_tokens is 0"),
        (request("a", 2048, truncate_prompt_tokens=-1), "leaves no room for the prompt"),
        (request(HI, chat=CONFLICT), "add_generation_prompt is false, but"),
        (request("a", sampling={"allowed_token_ids": [97], "bad_words": ["a"]}), "no token"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_cannot_be_obeyed_is_named(tiny_server, message, error):
    assert error in tiny_server.refusal(message)[1]


@pytest.mark.parametrize(
    "unit", ["word ", "a", "<|end|>", "語"], ids=["words", "one word", "special tokens", "CJK"]
)
def test_a_huge_prompt_is_not_tokenized_to_its_end(tiny_server, unit):
    for size in (100_000, 15_000_000):
        text = unit * (size // len(unit.encode()))
        for prompt in (text, [("user", text)]):
            error = "prompt has more than 4096 tokens; the context is 2048 (see --context)"
            assert tiny_server.refusal(request(prompt)) == (INVALID, error)
    _, error = tiny_server.refusal(request(text, truncate_prompt_tokens=9))
    assert "more than 1048576 tokens, which is too many to truncate" in error


def test_a_huge_prompt_is_not_tokenized_before_a_replica_is_ready(tiny_model):
    with ScriptedWorker(tiny.VOCAB_SIZE + 1) as unfit, Router(tiny_model, [unfit]) as router:
        for message in [request("a " * 5000), request("a", truncate_prompt_tokens=-1)]:
            code, error = router.refusal(message)
            assert code == grpc.StatusCode.UNAVAILABLE and "what the context is" in error


def test_an_ambiguous_grammar_fails_at_the_same_token_every_time(tiny_server):
    def outcome(**fields):
        grammar = "root ::= s\ns ::= s s | s s s | [a-z ]"
        sampling = {"seed": 1, "logit_bias": {tiny.END: -99}}
        message = request("a", 900, sampling=sampling, constraint={"grammar": grammar}, **fields)
        pieces = []
        with pytest.raises(grpc.RpcError) as failure:
            pieces.extend(tiny_server.stream(message))
        assert failure.value.code() == INVALID and "too ambiguous" in failure.value.details()
        return ids(join(pieces))

    tokens = outcome()
    assert len(tokens) > 20
    assert outcome(speculate=True, resume_tokens=tokens[:-5]) == tokens[-5:]


def test_a_compile_is_held_to_its_part_of_the_memory_budget(tiny_model, tiny_server):
    def enum(size):
        schema = {"enum": [f"{number * 7919:x}-{number}" for number in range(size)]}
        return request("a", 30, constraint={"json_schema": json.dumps(schema)})

    # Half is for grammars, so a compile has 6 MiB, and then 18.
    with route(tiny_model, [tiny_server.worker], "--memory-budget-mib", 64) as router:
        code, error = router.refusal(enum(12_000))
        assert code == INVALID and "needed more than 18 MiB" in error
        assert router.generate(enum(3)).text in ('"0-0"', '"1eef-1"', '"3dde-2"')


def test_a_huge_schema_is_refused_before_it_is_parsed(tiny_server):
    schema = json.dumps({"enum": [[]] * 100_000})
    _, error = tiny_server.refusal(request(HI, constraint={"json_schema": schema}))
    assert error == f"json_schema: has {len(schema)} bytes; the limit is 262144"
