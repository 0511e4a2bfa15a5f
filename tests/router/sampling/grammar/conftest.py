import json
import subprocess

import pytest


@pytest.fixture(scope="session")
def ask_driver(build, tmp_path_factory):
    """Asks grammar_driver about a list of constraints, with a token for each byte."""
    vocab = [f"<0x{byte:02X}>" for byte in range(256)]
    vocab += ["é", "😀", "٣", '",', '":', '"}', '{"', "\\u", "d8", "00", "\n  ", "null", "\u2003"]
    vocab += ['"abc', '""', '","a', 'ab"', '\\"a', "n\\n", "abc"]
    tokenizer = {
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {token: i for i, token in enumerate(vocab)},
            "merges": [],
        },
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
    }
    folder = tmp_path_factory.mktemp("tokenizer")
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

    def run(constraints):
        output = subprocess.run(
            [build / "testbin/grammar_driver", folder, "200"],
            input="\n".join(map(json.dumps, constraints)).encode(),
            stdout=subprocess.PIPE,
            check=True,
        )
        return [json.loads(line) for line in output.stdout.splitlines()]

    return run
