"""/tokenize, /detokenize and /version, and the prompt's ids in a reply."""

import pytest
from transformers import AutoTokenizer

from harness.web import CHAT, COMPLETIONS, call

HI = [{"role": "user", "content": "Hi"}]
TEXT = 'A "naïve" 한글 🙂<|im_end|>\n'


def test_a_text_there_and_back(server, real_model):
    expected = AutoTokenizer.from_pretrained(real_model).encode(TEXT)
    context = server.model().context_length
    assert call(server, "/tokenize", {"model": "smollm", "prompt": TEXT}) == {
        "count": len(expected),
        "max_model_len": context,
        "tokens": expected,
        "token_strs": None,
    }
    assert call(server, "/detokenize", {"tokens": expected}) == {"prompt": TEXT}


def test_the_strings_of_tokens(tiny_server):
    reply = call(tiny_server, "/tokenize", {"prompt": '"é<|end|>', "return_token_strs": True})
    assert reply["token_strs"] == ['"', "bytes:\\xc3", "bytes:\\xa9", "<|end|>"]
    reply = call(tiny_server, "/tokenize", {"prompt": "", "return_token_strs": True})
    assert (reply["count"], reply["tokens"], reply["token_strs"]) == (0, [], [])


@pytest.mark.parametrize("fields", [{}, {"add_generation_prompt": False}])
def test_a_chat_has_the_tokens_that_generating_uses(tiny_server, fields):
    body = {"messages": HI, "max_tokens": 1, "return_token_ids": True, **fields}
    tokens = call(tiny_server, "/tokenize", body)["tokens"]
    assert tokens == call(tiny_server, CHAT, body)["prompt_token_ids"]
    assert (tokens[-1] == ord("\n")) == (not fields)


def test_each_choice_of_a_text_has_its_prompts_ids(tiny_server):
    body = {"prompt": ["ab", [7]], "n": 2, "max_tokens": 1, "return_token_ids": True}
    choices = call(tiny_server, COMPLETIONS, body)["choices"]
    assert [choice["prompt_token_ids"] for choice in choices] == [[97, 98], [97, 98], [7], [7]]


@pytest.mark.parametrize(
    ("path", "body", "status", "param"),
    [
        ("/tokenize", {"content": "a"}, 400, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": HI}, 400, "prompt"),
        ("/tokenize", {"prompt": ["a", "b"]}, 400, "prompt"),
        ("/tokenize", {"messages": []}, 400, "messages"),
        ("/tokenize", {"prompt": "a", "model": "other"}, 404, None),
        ("/tokenize", None, 405, None),
        ("/detokenize", {"tokens": [301]}, 400, "tokens"),
        ("/detokenize", {"tokens": [-1]}, 400, "tokens[0]"),
        ("/detokenize", {"ids": [1]}, 400, "tokens"),
        ("/version", {"a": 1}, 405, None),
    ],
)
def test_refusals(tiny_server, path, body, status, param):
    assert call(tiny_server, path, body, status)["error"]["param"] == param


def test_version(tiny_server):
    assert call(tiny_server, "/version") == {"version": tiny_server.model().tandem_version}
