"""How the router turns chosen tokens into text, and what it makes of a faulty worker."""

import math
import shutil
import time

import grpc
import pytest

from e2e.scripted_worker import ScriptedWorker
from harness import tiny
from harness.protos import pb
from harness.server import eventually, ids, join, request, route

SEED = {"seed": 1}


def run(server, script, max_tokens=100, **fields):
    server.worker.script = list(script)
    return list(server.stream(request("prompt", max_tokens, **{"sampling": SEED, **fields})))


def test_characters_that_come_byte_by_byte(scripted):
    data = "한글🙂".encode()
    pieces = run(scripted, data, len(data))
    assert [piece.text for piece in pieces] == ["", "", "한", "", "", "글", "", "", "", "🙂"]
    cut = run(scripted, data, len(data) - 1)
    assert (
        join(cut).text == scripted.generate(request("prompt", len(data) - 1)).text == "한글\ufffd"
    )
    assert cut[-1].finish_reason == pb.FINISH_REASON_LENGTH


def test_no_part_of_a_stop_string_is_sent(scripted):
    stopping = {"stop_strings": ["END"]}
    reply = join(run(scripted, b"go ENDing", stopping=stopping))
    assert (reply.text, reply.stop_string, ids(reply)) == ("go ", "END", list(b"go END"))
    reply = join(run(scripted, [*b"go EN", tiny.END], stopping=stopping))
    assert (reply.text, reply.stop_token) == ("go EN", tiny.END)
    assert reply.finish_reason == pb.FINISH_REASON_STOP
    assert join(run(scripted, b"go END", 5, stopping=stopping)).text == "go EN"


def test_stop_tokens_and_ignore_eos(scripted):
    script = [*b"a", tiny.END, *b"bcd"]
    reply = join(run(scripted, script, stopping={"ignore_eos": True, "stop_tokens": b"c"}))
    assert (reply.text, ids(reply), reply.stop_token) == ("ab", script[:4], ord("c"))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (6, 4)


def test_resuming_at_any_token_restores_held_back_text(scripted):
    script = "ENé ENDing".encode()
    stopping = {"stop_strings": ["END"]}
    pieces = run(scripted, script, stopping=stopping)
    for cut in range(1, len(pieces) + 1):
        rest = run(scripted, script, stopping=stopping, resume_tokens=script[:cut])
        reply = join([*pieces[:cut], *rest])
        assert (reply.text, ids(reply)) == ("ENé ", ids(join(pieces)))
        assert (rest[-1].stop_string, rest[-1].usage) == ("END", pieces[-1].usage)
    code, message = scripted.refusal(
        request("a", stopping=stopping, sampling=SEED, resume_tokens=script)
    )
    assert code == grpc.StatusCode.INVALID_ARGUMENT and "ends after 8" in message


def test_a_lone_byte_is_reported_as_it_is(scripted):
    (piece,) = run(scripted, [0xF0], 1, logprobs={"top": 1})
    assert piece.tokens[0].piece == piece.tokens[0].top[0].piece == b"\xf0"


def test_end_tokens_and_defaults_come_from_both_configs(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    tiny.edit_json(folder / "config.json", eos_token_id=2)
    defaults = {"temperature": 0.5, "top_k": 20, "repetition_penalty": 1.5}
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[2, 9], **defaults)
    with ScriptedWorker(tiny.VOCAB_SIZE) as worker, route(folder, [worker]) as server:
        for end in (2, 9):
            assert run(server, [65, end, 66])[-1].stop_token == end

        def policy(**sampling):
            run(server, [2], sampling=sampling)
            sent = worker.opens[-1].policy
            return sent.temperature, sent.top_k, sent.repeat_penalty, sent.penalize_prompt

        assert policy() == (0.5, 20, 1.5, True)
        assert policy(top_k=0, repeat_penalty=2) == (0.5, 0, 2, False)
        assert policy(checkpoint_defaults=False) == policy(mirostat={}) == (1, 0, 1, False)


def test_a_dropped_sequence_is_opened_again_from_its_commits(scripted):
    def drop_after_one_row(report):
        del report.rows[1:]
        report.dropped = True

    scripted.worker.edit = drop_after_one_row
    assert join(run(scripted, b"abc", 3)).text == "abc"
    assert [bytes(list(one.committed)) for one in scripted.worker.opens] == [b"", b"a", b"ab"]
    ages = [one.age_micros for one in scripted.worker.opens]
    assert ages == sorted(ages) and ages[0] < ages[-1]


def test_a_worker_that_dies_halfway_through_a_stop_string(tiny_model):
    with (
        ScriptedWorker(tiny.VOCAB_SIZE) as first,
        ScriptedWorker(tiny.VOCAB_SIZE) as second,
        route(tiny_model, [first, second]) as server,
    ):
        first.script, second.script = list(b"go EN"), list(b"go ENDing")
        stream = server.stream(request("prompt", stopping={"stop_strings": ["END"]}))
        pieces = [next(stream) for _ in first.script]
        first.server.stop(0)
        reply = join([*pieces, *stream])
    assert (reply.text, reply.stop_string) == ("go ", "END")
    assert reply.usage == pb.Usage(prompt_tokens=6, completion_tokens=6, migrations=1)


def test_a_row_that_proves_no_winner_is_asked_for_again(scripted):
    def doubt_the_first_answer(report):
        if len(scripted.worker.opens) == 1:
            report.rows[1].bound = 100

    scripted.worker.edit = doubt_the_first_answer
    assert join(run(scripted, b"abc", 3)).text == "abc"
    assert [(len(one.committed), one.candidates) for one in scripted.worker.opens] == [
        (0, 4),
        (1, 16),
    ]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda row: setattr(row, "position", 99), "position"),
        (lambda row: setattr(row, "mu", 1), "mu"),
        (lambda row: setattr(row, "lse", math.nan), "winner"),
        (lambda row: setattr(row.candidates[0], "z", math.nan), "winner"),
        (lambda row: setattr(row.candidates[0], "id", tiny.VOCAB_SIZE), "vocabulary"),
        (lambda row: row.ClearField("candidates"), "no candidates"),
    ],
)
def test_a_bad_row_fails_its_request_alone(scripted, damage, cause):
    scripted.worker.script = list(b"abc")
    scripted.worker.edit = lambda report: damage(report.rows[0])
    code, message = scripted.refusal(request("prompt", 3))
    assert code == grpc.StatusCode.INTERNAL and cause in message
    scripted.worker.edit = lambda report: None
    assert scripted.generate(request("prompt", 3)).text == "abc"


def test_a_client_that_does_not_read_earns_no_credit_and_is_cancelled(tiny_model):
    length = 200_000
    with (
        ScriptedWorker(tiny.VOCAB_SIZE, 2 * length) as worker,
        route(tiny_model, [worker], "--slow-client-seconds", 1) as server,
    ):
        worker.script = [65] * length
        stream = server.stream(request("prompt", length, logprobs={"top": 20}))
        eventually(lambda: worker.closed)
        assert worker.emitted < length
        with pytest.raises(grpc.RpcError):
            list(stream)


def test_a_client_that_pauses_loses_nothing(tiny_model):
    length = 40_000
    with (
        ScriptedWorker(tiny.VOCAB_SIZE, 2 * length) as worker,
        route(tiny_model, [worker]) as server,
    ):
        worker.script = [65] * length
        stream = server.stream(request("prompt", length, logprobs={"top": 20}))
        seen = 0
        while seen == 0 or worker.emitted > seen:
            seen = worker.emitted
            time.sleep(0.5)
        assert seen < length
        assert sum(len(piece.text) for piece in stream) == length


def test_a_context_beyond_an_int_limits_nothing(tiny_model):
    worker = ScriptedWorker(tiny.VOCAB_SIZE, context_length=2**32 - 1)
    with worker, route(tiny_model, [worker]) as server:
        assert join(run(server, [*b"abc", tiny.END], None)).text == "abc"
