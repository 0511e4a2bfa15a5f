"""`tandem batch`, `tandem verify` and `tandem generate --json`, against real servers."""

import copy
import fcntl
import json
import random
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from answers.families import CASES, served
from harness import quantize, tiny
from harness.probes import crowd
from harness.server import BIN, TIMEOUT, Router, Worker, eventually, route, serve

STORED = Path(__file__).with_name("stored")
SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
SETTINGS = [
    {},
    {"temperature": 0},
    {"seed": 2**64 - 1, "top_k": 20, "top_p": 0.9},
    {"seed": -1, "n": 3},
    {"mirostat": 2, "frequency_penalty": 0.3},
    {"repetition_penalty": 1.2, "stop": [" the", "."]},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}},
    {"regex": "[a-z ]{30}!", "stream": True, "stream_options": {"include_usage": True}},
    {"min_tokens": 5, "max_tokens": 12, "bad_words": ["a"], "logit_bias": {"44": 3}},
]


def tandem(*words, **options):
    command = [BIN / "tandem", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, **options)


def line(custom_id, url="/v1/completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def mixed(count):
    rng = random.Random(0)
    for index in range(count):
        text = f"Say {rng.randint(0, 999)} things about caf\u00e9s \U0001f600"
        body = {"max_tokens": rng.randint(1, 24), **SETTINGS[index % len(SETTINGS)]}
        if index % 2:
            body |= {"logprobs": True, "top_logprobs": 2} if index % 3 == 0 else {}
            yield line(
                f"r{index}",
                "/v1/chat/completions",
                messages=[{"role": "user", "content": text}],
                **body,
            )
        else:
            body |= {"logprobs": 2, "echo": True} if index % 4 == 0 else {}
            yield line(f"r{index}", prompt=[text, [5, 6]] if index % 10 == 0 else text, **body)


def write(path, lines):
    path.write_text("".join(json.dumps(one) + "\n" for one in lines))
    return path


def read(path):
    return [json.loads(text) for text in path.read_bytes().splitlines()]


def count_lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def start_batch(source, out, *flags):
    return subprocess.Popen([BIN / "tandem", "batch", source, "--output", out, *map(str, flags)])


def test_a_batch_made_under_load_and_kills_verifies_on_three_ranks_and_avx2(real_model, tmp_path):
    source, out = write(tmp_path / "in.jsonl", mixed(200)), tmp_path / "out.jsonl"
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(real_model, "--threads", 1)) for _ in range(2)]
        router = stack.enter_context(route(real_model, workers))
        flags = ["--server", router.address, "--concurrency", 24]
        load = [router.stub.Generate.future(message) for message in crowd(8, 200)]
        with start_batch(source, out, *flags) as batch:
            eventually(lambda: count_lines(out) >= 30)
            workers[0].kill()
            eventually(lambda: count_lines(out) >= 80)
            batch.kill()
        kept = out.read_bytes().rpartition(b"\n")[0]
        assert count_lines(out) < 200 and router.status().migrations > 0
        assert tandem("batch", source, "--output", out, *flags).returncode == 0
        assert all(len(call.result(TIMEOUT).tokens) == 200 for call in load)
    records = read(out)
    assert out.read_bytes().startswith(kept)
    assert sorted(one["custom_id"] for one in records) == sorted(f"r{i}" for i in range(200))
    assert all(one["error"] is None for one in records)
    result = tandem(
        "verify", out, "--model", real_model, "--tensor-parallel", 3, "--vector-target", "avx2"
    )
    assert (result.returncode, result.stdout.split(",")[0]) == (0, "200 equal"), result.stdout


@pytest.fixture(scope="module")
def records(tiny_server, tmp_path_factory):
    """By custom_id."""
    folder = tmp_path_factory.mktemp("records")
    common = {"max_tokens": 12, "ignore_eos": True}
    chat = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, **common}
    lines = [
        line("text", prompt="Hello", logprobs=2, **common),
        line("seeded", prompt="Hello", seed=7, n=2, **common),
        line("greedy", prompt="Hello", temperature=0, **common),
        line("chat", "/v1/chat/completions", **chat),
    ]
    out = folder / "out.jsonl"
    tandem(
        "batch",
        write(folder / "in.jsonl", lines),
        "-o",
        out,
        "--server",
        tiny_server.address,
        check=True,
    )
    return {one["custom_id"]: one for one in read(out)}


def changed(record, path, change):
    """`path` is keys and indices with dots between. A result of ... removes the value."""
    record = holder = copy.deepcopy(record)
    *steps, last = [int(step) if step.isdigit() else step for step in path.split(".")]
    for step in steps:
        holder = holder[step]
    holder[last] = change(holder[last])
    if holder[last] is ...:
        del holder[last]
    return record


CHOICE = "response.body.choices.0"


@pytest.mark.parametrize(
    ("name", "path", "change", "place"),
    [
        ("text", f"{CHOICE}.token_ids.5", lambda id: id ^ 1, "choices[0].token_ids[5] is"),
        ("text", f"{CHOICE}.token_ids.11", lambda id: id ^ 1, "choices[0].token_ids[11] is"),
        ("text", f"{CHOICE}.token_ids.11", lambda _: ..., "token_ids has 11 items"),
        ("text", f"{CHOICE}.token_ids.0", lambda _: 99999, "the server refuses it"),
        ("text", f"{CHOICE}.text", lambda text: text + "\x1b[2J", "choices[0].text from byte"),
        ("text", f"{CHOICE}.finish_reason", lambda _: "stop", "finish_reason"),
        ("text", f"{CHOICE}.logprobs.token_logprobs.3", lambda x: x + 1e-6, "token_logprobs[3]"),
        ("text", f"{CHOICE}.logprobs.top_logprobs.3", lambda _: {}, "top_logprobs[3]"),
        ("text", "seed", lambda seed: seed + 1, "token_ids[0]"),
        ("text", "request.body.prompt", lambda _: "Hullo", "choices[0]"),
        ("text", "response.body.usage.prompt_tokens", lambda _: 1, "usage.prompt_tokens"),
        ("text", "response.body.system_fingerprint", lambda _: "x", "system_fingerprint"),
        ("greedy", "seed", lambda seed: seed + 1, "seed is"),
        ("seeded", "seed", lambda _: 8, "seed is 8"),
        ("seeded", "request.body.seed", lambda _: 8, "token_ids[0]"),
        ("seeded", "response.body.choices.1.text", lambda _: "", "choices[1].text"),
        ("chat", f"{CHOICE}.message.content", lambda _: ..., "choices[0].message.content"),
    ],
)
def test_verify_names_what_was_changed(tiny_server, records, tmp_path, name, path, change, place):
    edited = {**records, name: changed(records[name], path, change)}
    result = tandem(
        "verify", write(tmp_path / "out.jsonl", edited.values()), "--server", tiny_server.address
    )
    finding, summary = result.stdout.splitlines()
    assert result.returncode == 1 and summary.startswith("3 equal, 1 different")
    assert finding.startswith(f'"{name}" (line ') and place in finding and "\x1b" not in finding


def test_verify_scores_and_does_not_decode(tiny_model, tmp_path):
    lines = [line("long", prompt="a", max_tokens=640, ignore_eos=True)]
    out = tmp_path / "out.jsonl"
    tandem(
        "batch", write(tmp_path / "in.jsonl", lines), "-o", out, "--model", tiny_model, check=True
    )
    # A server of its own, since beside other requests prompts are paced by the clock.
    with serve(tiny_model) as server:
        assert tandem("verify", out, "--server", server.address).returncode == 0
        assert server.worker.load().passes <= 11


def test_another_weight_or_class_is_told_apart(tiny_model, records, tmp_path):
    out = write(tmp_path / "out.jsonl", records.values())
    moved = shutil.copytree(tiny_model, tmp_path / "moved")
    assert tandem("verify", out, "--model", moved, "--replicas", 2).returncode == 0
    result = tandem("verify", out, "--model", moved, "--quantize", "int8")
    assert result.returncode == 2 and '"weights_int8", not "weights_bf16"' in result.stdout
    # No request uses this token, so only the model's hash can tell.
    quantize.edit_tensors(
        moved, lambda tensors: tensors["model.embed_tokens.weight"][299, 0].add_(1)
    )
    result = tandem("verify", out, "--model", moved)
    assert result.returncode == 2 and '"model_' in result.stdout


def test_verify_never_passes_what_it_has_not_checked(tiny_server, records, tmp_path):
    good, path = json.dumps(records["text"]), tmp_path / "out.jsonl"
    failed = {**records["text"], "error": {"code": "x"}, "seed": 1}
    for text, code, message in [
        ("", 3, "has no answer to verify"),
        (json.dumps(line("a", prompt="a")), 3, "is not a record"),
        (json.dumps({**records["text"], "tandem_record": 2}), 3, "of version 2"),
        (f"{good}\n{good[:-9]}", 1, "line 2 is not valid JSON"),
        (f"{good}\n{json.dumps({**records['text'], 'request': 1})}", 1, "line 2 lacks"),
        (json.dumps(failed), 1, "differs"),
    ]:
        path.write_text(text)
        result = tandem("verify", path, "--server", tiny_server.address)
        assert result.returncode == code and message in result.stdout + result.stderr, text


def test_each_bad_line_gets_its_own_error(tiny_server, tmp_path):
    good = line("good", prompt="a")
    deep = json.loads("[" * 126 + "]" * 126)
    lines = {
        json.dumps(good): None,
        json.dumps(good) + " ": "line 1 already has this custom_id",
        "{oops": "not valid JSON",
        "[1]": "must be a JSON object",
        json.dumps({"url": "/v1/completions", "body": {}}): "custom_id is missing",
        json.dumps({**line("a"), "method": "GET"}): 'method is "GET"',
        json.dumps(line("b", "/v1/embeddings")): 'url is "/v1/embeddings"',
        json.dumps({**line("c"), "body": "x"}): "must be an object",
        json.dumps(line("d", prompt="a", temperature=-1)): "temperature",
        json.dumps(line("e", prompt="a" * 3000)): "the context is 2048",
        json.dumps(line("f", prompt="a", model="gpt-4o")): "gpt-4o",
        json.dumps(line("g", prompt="a", fingerprint="other")): "fingerprint",
        json.dumps(line("h", prompt="a", metadata=deep)): None,
        json.dumps({"custom_id": 7, "url": "/v1/completions", "body": {"prompt": "a"}}): None,
    }
    source, out = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes("\n".join(lines).encode() + b'\n{"custom_id": "caf\xe9"}')
    command = ["batch", source, "-o", out, "--server", tiny_server.address]
    result = tandem(*command)
    assert result.returncode == 0 and "3 answered, 12 with an error" in result.stderr
    by_line = sorted(read(out), key=lambda one: one["line"])
    for record, message in zip(by_line, [*lines.values(), "UTF-8"], strict=True):
        assert message in record["error"]["message"] if message else record["error"] is None
    before = out.read_bytes()
    assert tandem(*command).returncode == 0 and out.read_bytes() == before
    assert tandem("verify", out, "--server", tiny_server.address).returncode == 0

    source.write_bytes(source.read_bytes().replace(b'"temperature": -1', b'"temperature": 1'))
    assert "4 answered, 11 with an error" in tandem(*command).stderr
    assert [one["error"] is None for one in read(out) if one["custom_id"] == "d"] == [False, True]


def test_a_run_goes_on_from_a_cut_at_any_byte(tiny_server, tmp_path):
    lines = [line(f"r{i}", prompt="a", max_tokens=2, seed=i) for i in range(3)] + [
        line("r0", prompt="b")
    ]
    source, out = write(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl"
    command = ["batch", source, "-o", out, "--server", tiny_server.address]
    tandem(*command, check=True)
    whole, expected = out.read_bytes(), sorted(one["id"] for one in read(out))
    end = whole.index(b"\n")
    cuts = [
        0,
        1,
        16,
        17,
        end - 1,
        end,
        end + 1,
        end + 2,
        *random.Random(0).sample(range(len(whole)), 8),
    ]
    for start in [whole[:cut] for cut in cuts] + [whole[: end + 1] + bytes(99)]:
        out.write_bytes(start)
        tandem(*command, check=True)
        assert sorted(one["id"] for one in read(out)) == expected, len(start)
        assert out.read_bytes().startswith(start.rpartition(b"\n")[0])


def test_an_output_that_is_not_this_batchs_is_left_alone(tiny_model, tiny_server, tmp_path):
    source = write(tmp_path / "in.jsonl", [line("a", prompt="a")])
    out, notes, flags = (
        tmp_path / "out.jsonl",
        tmp_path / "notes",
        ["--server", tiny_server.address],
    )
    notes.write_text("my notes")
    tandem("batch", source, "-o", out, *flags, check=True)
    longer = write(tmp_path / "longer.jsonl", [line("b", prompt="b"), line("a", prompt="a")])
    other = write(tmp_path / "other.jsonl", [line("a", prompt="b")])

    def refusal(source, out, *flags):
        before = out.read_bytes()
        result = tandem("batch", source, "-o", out, *flags)
        assert result.returncode == 1 and out.read_bytes() == before
        return result.stderr

    assert "is not a record" in refusal(source, source, *flags)
    assert "give another --output" in refusal(source, notes, *flags)
    assert "does not have or has changed" in refusal(other, out, *flags)
    assert '"f32", not "bf16"' in refusal(longer, out, "--model", tiny_model, "--dtype", "float32")
    with out.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "is writing" in refusal(longer, out, *flags)
    assert tandem("batch", longer, "-o", out, *flags).returncode == 0
    assert [one["custom_id"] for one in read(out)] == ["a", "b"]
    assert "No space left" in tandem("batch", source, "-o", "/dev/full", *flags).stderr


def test_files_as_people_save_them(tiny_server, tmp_path):
    lines = [line("caf\u00e9", prompt="a"), line("b", prompt="b")]
    text = "\r\n\r\n".join(json.dumps(one, ensure_ascii=False) for one in lines)
    source, flags = tmp_path / "in.jsonl", ["-o", "-", "--server", tiny_server.address]
    source.write_bytes(text.encode("utf-8-sig"))
    for result in [tandem("batch", source, *flags), tandem("batch", "-", *flags, input=text)]:
        assert "2 answered, 0 with an error" in result.stderr
        assert tandem("verify", "-", *flags[2:], input=result.stdout).returncode == 0
    for saved in [
        text.encode("utf-16"),
        json.dumps(lines).encode(),
        json.dumps(lines, indent=1).encode(),
    ]:
        source.write_bytes(saved)
        result = tandem("batch", source, *flags)
        assert (result.returncode, result.stdout) == (1, "")
        assert "must be UTF-8 with one JSON object on each line" in result.stderr
    assert "Is a directory" in tandem("batch", tmp_path, *flags).stderr


def test_overload_and_a_lost_router_are_waited_out(tiny_model, tmp_path):
    lines = [line(f"r{i}", prompt="a", max_tokens=200, ignore_eos=True) for i in range(60)]
    source, out = write(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl"
    limits = ["--max-requests", 3]
    with (
        serve(tiny_model, router_flags=limits) as first,
        Router(tiny_model, [first.worker], *limits) as second,
        start_batch(source, out, "--server", f"{first.address},{second.address}") as batch,
    ):
        eventually(lambda: count_lines(out) >= 3)
        first.kill()
        assert batch.wait(TIMEOUT) == 0
        assert second.status().completion_tokens > 0
    assert [one["error"] for one in read(out)] == [None] * 60


@pytest.mark.parametrize("flags", [["--system", "Be brief", "--temperature", 0.7], ["--raw"]])
def test_generate_prints_the_record_of_its_answer(tiny_server, flags):
    server = ["--server", tiny_server.address]
    command = ["generate", "Hi", "--seed", 5, "--max-tokens", 20, "--stop", "zz", *flags, *server]
    printed = tandem(*command, "--json", check=True).stdout
    choice = json.loads(printed)["response"]["body"]["choices"][0]
    text = choice["text"] if flags == ["--raw"] else choice["message"]["content"]
    plain = subprocess.check_output([BIN / "tandem", *map(str, command)]).decode()
    assert plain in (text, text + "\n")
    assert tandem("verify", "-", *server, input=printed).returncode == 0


def test_the_chats_time_is_recorded(tiny_model, tmp_path):
    template = tmp_path / "timed.jinja"
    template.write_text("{{ strftime_now('%H:%M:%S') }}" + tiny.TEMPLATE)
    chat = line(
        "a", "/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], max_tokens=9
    )
    out = tmp_path / "out.jsonl"
    with serve(tiny_model, router_flags=["--chat-template", template]) as server:
        flags = ["--server", server.address]
        tandem("batch", write(tmp_path / "in.jsonl", [chat]), "-o", out, *flags, check=True)
        assert tandem("verify", out, *flags).returncode == 0
        write(out, [changed(read(out)[0], "unix_time", lambda time: time + 1)])
        assert tandem("verify", out, *flags).returncode == 1


def test_records_of_version_1_still_open(tmp_path):
    """The stored files are never made again. A new arithmetic makes their class another."""
    out = Path(shutil.copy(STORED / "records-v1.jsonl", tmp_path))
    with served(CASES["llama"].save(tmp_path / "model"), "cpu") as server:
        flags = ["--server", server.address]
        result = tandem("batch", STORED / "requests-v1.jsonl", "-o", out, *flags)
        assert "4 of 4 lines were done before" in result.stderr
        assert out.read_bytes() == (STORED / "records-v1.jsonl").read_bytes()
        fingerprint = server.model().fingerprints[0]
        # The text hash has since come to cover tools, which these requests do not use.
        text_hash = fingerprint.rpartition("-")[2]
        out.write_bytes(out.read_bytes().replace(b"text_6a2bfad3", text_hash.encode()))
        same_arithmetic = "-math_1-" in fingerprint
        assert tandem("verify", out, *flags).returncode == (0 if same_arithmetic else 2)
