"""Mistral's tekken.json, and the chats of a folder with no template, against mistral-common."""

import json
import re
import subprocess
from pathlib import Path

import mistral_common
import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from e2e.scripted_worker import ScriptedWorker
from harness.protos import pb
from harness.server import TIMEOUT, request, route
from harness.texts import CASES, LONG_RUNS, varied_texts

PUBLISHED = Path(mistral_common.__file__).parent / "data" / "tekken_240911.json"
SIZE = 3000
LATER_TOKENS = [
    "[ARGS]",
    "[CALL_ID]",
    "[THINK]",
    "[/THINK]",
    "[MODEL_SETTINGS]",
    "[/MODEL_SETTINGS]",
]
EFFORTS = {"type": "enum", "accepts_none": True, "values": ["none", "high"], "default": "none"}


def drive(build, folder, requests):
    lines = "".join(f"{line}\n" for line in requests)
    command = [build / "testbin/tokenizer_driver", folder]
    return subprocess.run(command, input=lines, capture_output=True, text=True)


def test_the_published_vocabulary(build, tmp_path):
    (tmp_path / "tekken.json").symlink_to(PUBLISHED)
    reference = Tekkenizer.from_file(PUBLISHED)
    texts = [text for text in varied_texts(10_000, ["[INST]", "</s>", *CASES]) if text]
    texts += [run[-20_000:] for run in LONG_RUNS]
    theirs = [reference.encode(text, bos=False, eos=False) for text in texts]
    requests = [f"prompt {text.encode().hex()} 0 {len(text.encode())}" for text in texts]
    requests += [f"decode 0 1 3 {' '.join(map(str, ids))} 2" for ids in theirs]
    *lines, raw = drive(
        build, tmp_path, [*requests, f"text {b'[INST]a'.hex()}"]
    ).stdout.splitlines()
    assert [list(map(int, line.split())) for line in lines[: len(texts)]] == theirs
    assert [bytes.fromhex(line).decode() for line in lines[len(texts) :]] == texts
    assert raw == "1 3 1097"


@pytest.fixture(scope="module")
def save():
    """Saves the start of the published vocabulary as a file of some version."""
    published = json.loads(PUBLISHED.read_text())

    def run(folder, version):
        config = published["config"] | {"version": f"v{version}", "default_vocab_size": SIZE}
        file = {"config": config, "vocab": published["vocab"][:SIZE]}
        if version > 7:
            names = [token["token_str"] for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
            names += LATER_TOKENS[: 2 if version == 11 else None]
            file["special_tokens"] = [
                {"rank": rank, "token_str": name, "is_control": True}
                for rank, name in enumerate(names)
            ]
        if version == 15:
            file["model_settings_builder"] = {"reasoning_effort": EFFORTS}
        (folder / "tekken.json").write_text(json.dumps(file))
        settings = {"model_type": "mistral3", "text_config": {"vocab_size": SIZE}}
        (folder / "config.json").write_text(json.dumps(settings))
        return folder / "tekken.json"

    return run


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def conversations(version):
    """In OpenAI's form."""
    calls = [
        {"id": name * 9, "type": "function", "function": {"name": "find", "arguments": arguments}}
        for name, arguments in [("a", '{"é":["[INST]",1.5]}'), ("b", "{}")]
    ]
    results = [
        say("tool", '{"n":[1]}', tool_call_id="a" * 9),
        say("tool", "é\n", tool_call_id="b" * 9),
    ]
    ask, system = say("user", " Hi [INST] "), say("system", "Be brief.")
    called = say("assistant", "" if version == 3 else "Wait. ", tool_calls=calls)
    yield [ask]
    yield [system, system, ask, ask, say("assistant", "Yes  "), say("assistant", "No"), ask]
    yield [ask, system, ask]
    yield [system, ask, called, *results]
    yield [ask, called, *reversed(results), say("assistant", "Done."), ask]
    yield [system, say("assistant", "Hello."), ask]
    if version >= 13:
        yield [ask, say("assistant", "Yes ", reasoning="Hm."), ask]


def as_grpc(message):
    calls = [
        {"id": c["id"], "name": c["function"]["name"], "arguments_json": c["function"]["arguments"]}
        for c in message.get("tool_calls", [])
    ]
    return message | {"tool_calls": calls}


@pytest.mark.parametrize("version", [3, 7, 11, 13, 15])
def test_chats_without_a_template(save, tmp_path, version):
    reference = MistralTokenizer.from_file(save(tmp_path, version))
    function = {"parameters": {"type": "object", "title": "é"}, "name": "find", "strict": True}
    offers = [[], [{"type": "function", "function": function}]]
    efforts = [{}, {"reasoning_effort": "high"}] if version == 15 else [{}]
    with ScriptedWorker(SIZE) as worker, route(tmp_path, [worker]) as router:
        for messages in conversations(version):
            for tools in offers:
                for effort in efforts:
                    theirs = ChatCompletionRequest.from_openai(messages, tools or None, **effort)
                    expected = reference.encode_chat_completion(theirs).tokens
                    chat = pb.Chat(
                        messages=map(as_grpc, messages),
                        tools_json=json.dumps(tools),
                        template_args_json=json.dumps(effort),
                    )
                    ours = router.stub.Tokenize(pb.TokenizeRequest(chat=chat), timeout=TIMEOUT)
                    assert list(ours.ids) == expected, messages

        # The model's own turn is what follows the prompt, up to </s>.
        messages = list(conversations(version))[3]
        tokens = [
            reference.encode_chat_completion(ChatCompletionRequest.from_openai(part)).tokens
            for part in (messages[:2], messages)
        ]
        worker.script = tokens[1][len(tokens[0]) :]
        reply = router.generate(
            request([("user", "Hi")], 99, chat={"tools_json": json.dumps(offers[1])})
        )
        assert [json.loads(call.arguments_json) for call in reply.tool_calls] == [
            {"é": ["[INST]", 1.5]},
            {},
        ]
        assert all(re.fullmatch("[a-zA-Z0-9]{9}", call.id) for call in reply.tool_calls)
        assert reply.finish_reason == pb.FINISH_REASON_TOOL_CALLS


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ('"AA=="', '"A!=="', 'vocab[0].token_bytes is "A!=="; it must be 1 to'),
        ('"AA=="', '"AQ=="', "it must be the byte 0"),
        ('"rank": 300,', '"rank": 7,', "vocab[300].rank is 7; it must be 300"),
        (f'size": {SIZE}', 'size": 9000', "it must be a list of 8000 tokens or more"),
        (f'size": {SIZE}', 'size": 1255', "it must be at least 1256"),
        ('special_tokens": 1000', 'special_tokens": 3', "it must be at least 22"),
        ('"special_tokens"', '"other"', "special_tokens is missing"),
    ],
)
def test_a_faulty_file_is_refused(build, save, tmp_path, old, new, error):
    path = save(tmp_path, 11)
    path.write_text(path.read_text().replace(old, new, 1))
    assert error in drive(build, tmp_path, []).stderr
