"""vLLM's flags in `tandem serve`, keys given as arguments, and mistyped flags and commands."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest

from harness.protos import pb_grpc
from harness.server import BIN, TIMEOUT, Program, bits, request, serve
from harness.web import call

FREE_PORTS = ["--port", 0, "--http-port", 0]


def test_a_vllm_command_line_is_served(install):
    server = install.serve(
        *shlex.split(
            """--max-model-len 8K --max_num_batched_tokens=2.5k --max-num-seqs 7 -dp 1 -pp 1
            --tensor-parallel-size 1 --gpu-memory-utilization 0.8 --kv-cache-dtype fp8_e4m3
            --dtype float --served_model_name my_model --trust-remote-code --tool-call-parser hermes
            --enable-auto-tool-choice --reasoning-parser=qwen3 --fp8-arithmetic"""
        )
    )
    assert install.flags("worker") == [
        {"--model": str(install.model), "--host": "127.0.0.1", "--port": "0"}
        | {"--context": "8192", "--max-batch-tokens": "2500", "--max-sequences": "7"}
        | {"--gpu-memory-fraction": "0.8", "--kv-cache-dtype": "fp8", "--dtype": "float32"}
        | {"--fp8-arithmetic": True}
    ]
    assert install.flags("router")[0]["--served-model-name"] == "my_model"
    server.terminate()
    notes = [line.split()[0] for line in server.stderr if " is not needed: " in line]
    dropped = "--trust-remote-code --tool-call-parser --enable-auto-tool-choice --reasoning-parser"
    assert notes == dropped.split()


@pytest.mark.parametrize(
    ("shape", "replicas", "ranks"),
    [(["--pipeline-parallel", 2], 1, 1), (["-pp", 2, "-tp", 2, "-dp", 2], 2, 2)],
)
def test_serve_starts_every_rank_of_every_stage(shape, replicas, ranks, tiny_model, tiny_server):
    def place(words):
        names = ["--pipeline-parallel", "--tensor-parallel", "--first-gpu", "--rank"]
        return tuple(int(words[words.index(name) + 1]) if name in words else 0 for name in names)

    message = request("Hello", sampling={"seed": 1}, logprobs={"top": 3})
    with Program("tandem", "serve", tiny_model, *FREE_PORTS, "--device", "cpu", *shape) as server:
        commands = [Path(f"/proc/{pid}/cmdline").read_text() for pid in server.children()]
        reply = pb_grpc.InferenceServiceStub(server.channel).Generate(message, timeout=TIMEOUT)
    places = [place(line.split("\0")) for line in commands if "tandem-worker" in line]
    assert sorted(places) == [
        (2, ranks, replica * 2 * ranks, rank)
        for replica in range(replicas)
        for rank in range(2 * ranks)
    ]
    expected = tiny_server.generate(message)
    assert bits(reply) == bits(expected)
    assert reply.fingerprint == expected.fingerprint


def test_a_private_server_has_stages_too(tiny_model):
    def generate(*flags):
        command = [BIN / "tandem", "generate", "--model", tiny_model, "--device=cpu", *flags]
        command += ["--seed=1", "--max-tokens=8", "Hello"]
        return subprocess.run(command, capture_output=True, timeout=TIMEOUT)

    alone, staged = generate(), generate("--pipeline-parallel=3")
    assert (staged.returncode, staged.stdout) == (0, alone.stdout)
    refused = generate("--pipeline-parallel=4")  # The model has three layers.
    assert refused.returncode == 1 and b"--pipeline-parallel" in refused.stderr


@pytest.mark.parametrize("value", ["auto", "-1"])
def test_an_automatic_context_is_the_default(install, value):
    install.serve("--max-model-len", value)
    assert "--context" not in install.flags("worker")[0]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tandem serv m", "there is no command serv; did you mean serve?"),
        ("tandem caht", "did you mean chat?"),
        ("tandem launch m", "there is no command launch; the commands are serve, generate, chat"),
        ("tandem serve m --replica 2", "there is no flag --replica; did you mean --replicas?"),
        ("tandem serve m --context-length=9", "did you mean --context?"),
        ("tandem serve m --tensor-paralel-size 2", "did you mean --tensor-parallel-size?"),
        ("tandem serve m --zebra", "there is no flag --zebra (see --help)"),
        ("tandem chat --temp 0", "did you mean --temperature?"),
        ("tandem generate --max_tokens 5 hi", "did you mean --max-tokens?"),
        ("tandem-router --modle m --workers a:1", "did you mean --model?"),
        ("tandem-worker --model m --thraeds 2", "did you mean --threads?"),
        ("tandem serve m --max-model-len 0", "--max-model-len: Value 0 not in range"),
        ("tandem serve m -tp many", "-tp: Value many"),
        ("tandem serve m --max-num-seqs", "--max-num-seqs needs a value"),
        ("tandem serve m --dtype half", "half is not one of auto, float32, bfloat16"),
        ("tandem serve m --kv-cache-dtype fp8_e5m2", "fp8_e5m2 is not one of auto, fp8"),
        (
            "tandem serve m --speculative-config {}",
            "--speculative-config is not supported; use --draft",
        ),
        ("tandem serve m --speculative_config.method ngram", "use --draft ngram"),
        ("tandem serve m --quantization awq", "--quantize int8"),
        ("tandem serve m --default-chat-template-kwargs {}", "send chat_template_kwargs"),
        ("tandem serve m -pp 0", "-pp: Value 0 not in range"),
        ("tandem serve --model m", "tandem serve MODEL"),
        ("tandem serve m --apikey=sesame", "did you mean --api-key?"),
        ("tandem serve --apikey sesame m", "did you mean --api-key?"),
        ("tandem serve --port 0 m --api-key a sesame", "an argument too many"),
        ("tandem serve m --hf-token sesame", "HF_TOKEN"),
    ],
)
def test_a_usage_error_names_the_way_out(line, message):
    program, *arguments = line.split()
    result = subprocess.run([BIN / program, *arguments], capture_output=True, text=True, env={})
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("error: ") and message in result.stderr
    assert "sesame" not in result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--api-key", ""], "--api-key is empty"),
        (["--api-key", "open sesame"], "one word of printable ASCII"),
        (["--api-key", "#sesame"], "one word of printable ASCII"),
        (["--api-key", "sesame", "--api-keys-file", "keys"], "not both"),
    ],
)
def test_a_key_that_would_not_work_is_refused(install, flags, message):
    code, _, errors = install.run("serve", install.model, *flags)
    assert (code, install.events("worker")) == (1, [])
    assert message in errors and "sesame" not in errors


def test_a_keys_file_beats_the_clients_variable(install):
    install.serve("--api-keys-file", "keys", TANDEM_API_KEY="sesame")
    assert install.flags("router")[0]["--api-keys-file"] == "keys"


@pytest.mark.parametrize(
    ("flags", "env", "keys"),
    [
        (
            ["--api-key", "sesame", "[sesame,2]", "--api-key=sesame=3"],
            {},
            ["sesame", "[sesame,2]", "sesame=3"],
        ),
        ([], {"TANDEM_API_KEY": "sesame"}, ["sesame"]),
    ],
)
def test_a_key_guards_the_server_and_shows_nowhere(tiny_model, tmp_path, flags, env, keys):
    arguments = ["serve", tiny_model, "--device", "cpu", *FREE_PORTS, *flags]
    with (
        (tmp_path / "log").open("w") as log,
        Program("tandem", *arguments, env=env, stderr=log) as server,
    ):
        for key, status in [("other", 401), *((key, 200) for key in keys)]:
            call(server, "/v1/models", status=status, headers={"Authorization": f"Bearer {key}"})
        files = [Path(f"/proc/{server.process.pid}/cmdline"), tmp_path / "log"]
        for pid in server.children():
            files += [Path(f"/proc/{pid}/cmdline"), Path(f"/proc/{pid}/environ")]
        assert len(files) == 6 and [file for file in files if b"sesame" in file.read_bytes()] == []


def test_a_usage_error_is_json_where_logs_are(install):
    for flags in [["--replica=2"], ["--seed", "1"]]:
        errors = install.run("serve", "m", *flags, "--log-format", "json")[2]
        assert json.loads(errors)["level"] == "error"


def test_max_sequences_holds_for_a_model_without_fixed_state(tiny_model):
    messages = [request(letter, 100, stopping={"ignore_eos": True}) for letter in "abcdefgh"]
    with serve(tiny_model, "--max-sequences", 2, "--threads", 1) as server:
        server.generate_all(messages)
        # A pass gives each running sequence one token, so without the limit about 100 would do.
        assert server.worker.load().passes >= 8 * 100 / 2
