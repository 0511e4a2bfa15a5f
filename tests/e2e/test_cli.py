"""`tandem serve`, `generate`, `chat` and `bench`, with stand-ins for the router and the workers."""

import json
import os
import pty
import signal
import socket
from pathlib import Path

import pytest

from cli.install import PATIENCE, messages, read_until
from cli.mock_hub import NAME, SMALLEST, MockHub
from harness.network import free_port
from harness.server import eventually


def test_serve_announces_a_healthy_router_with_default_flags(install):
    for port in (50051, 8000):
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                pytest.skip(f"the default port {port} is in use")
    del install.env["TANDEM_PORT"], install.env["TANDEM_HTTP_PORT"]
    server = install.serve(model="~/my model/")
    assert install.events("health")[-1]["status"] == "SERVING"
    block = read_until(server.stderr, f"chat --server {install.env['TANDEM_SERVER']}\n")
    assert block.startswith("Loading ~/my model: 40%") and "Device  a stand-in\n" in block
    common = {"--model": str(install.model), "--host": "127.0.0.1"}
    assert install.flags("worker") == [common | {"--port": "0"}]
    workers = f"worker-{install.events('worker')[0]['pid']}:1"
    router = {"--port": "50051", "--served-model-name": "~/my model", "--workers": workers}
    [given] = install.flags("router")
    assert 16 <= int(given.pop("--memory-budget-mib")) <= 4096  # It follows the free memory.
    assert given == common | router


def test_serve_hands_each_flag_to_its_owner_and_hides_its_variables(install):
    worker = {"--device": "cpu", "--dtype": "float32", "--threads": "3", "--max-batch-tokens": "7"}
    router = {"--host": "localhost", "--served-model-name": "m"}
    router |= {"--port": str(free_port()), "--http-port": "0"}
    router |= {"--allowed-origins": "https://a,https://b", "--allowed-hosts": "c"}
    router |= {"--memory-budget-mib": "300"}
    install.serve(
        *[f"{flag}={value}" for flag, value in (worker | router).items()],
        *["--replicas", "2", "--allow-special-tokens", "--chat-template", "~/t.jinja"],
        TANDEM_CACHE_TOKENS="99",
        TANDEM_PORT="not used",
        TANDEM_UNKNOWN_TO_SERVE="1",
    )
    worker |= {"--cache-tokens": "99", "--host": "127.0.0.1", "--port": "0"}
    workers = install.flags("worker")
    assert sorted(flags.pop("--first-gpu") for flags in workers) == ["0", "1"]
    assert workers == [worker | {"--model": str(install.model)}] * 2
    [given] = install.flags("router")
    addresses = {f"worker-{event['pid']}:1" for event in install.events("worker")}
    assert set(given.pop("--workers").split(",")) == addresses
    assert given == router | {
        "--model": str(install.model),
        "--chat-template": f"{install.env['HOME']}/t.jinja",
        "--allow-special-tokens": True,
    }
    for child in install.events("router", "worker"):
        assert child["variables"] == ["TANDEM_UNKNOWN_TO_SERVE"]


def physical_cores():
    """Those that this process may use, within its container's quota."""
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({Path(topology.format(cpu)).read_text() for cpu in os.sched_getaffinity(0)})
    if (limit := Path("/sys/fs/cgroup/cpu.max")).exists():
        quota, period = limit.read_text().split()
        cores = min(cores, int(quota) // int(period)) if quota.isdigit() else cores
    return cores


def test_replicas_share_the_cores_and_one_download(install):
    with MockHub(SMALLEST).running() as hub:
        hub.revisions = ["v2"]
        install.serve("--replicas=2", "--revision=v2", model=NAME, HF_ENDPOINT=hub.url)
    threads = str(max(1, physical_cores() // 2))
    given = [(Path(flags["--model"]).name, flags["--threads"]) for flags in install.flags("worker")]
    assert given == [(hub.commit, threads)] * 2
    assert install.flags("router")[0]["--served-model-name"] == NAME


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_router_then_the_workers(install, number):
    server = install.serve("--replicas=2")
    os.killpg(server.pid, number)
    assert server.wait(PATIENCE) == 0
    assert [event["role"] for event in install.events("stop")] == ["router", "worker", "worker"]
    assert install.survivors() == []


def test_killing_serve_kills_its_children(install):
    server = install.serve("--replicas=2")
    assert len(install.survivors()) == 3
    server.kill()
    eventually(lambda: not install.survivors())


def test_ctrl_c_while_a_worker_loads(install):
    server = install.start("serve", install.model, STAND_IN_FAULT="worker-hangs")
    assert "40% after" in read_until(server.stderr, "\n")
    server.send_signal(signal.SIGINT)
    assert server.communicate(timeout=PATIENCE) == ("", "")
    assert install.survivors() == []


def test_a_child_that_will_not_stop_is_killed(install):
    server = install.serve(STAND_IN_FAULT="worker-stubborn")
    server.terminate()
    assert server.wait(PATIENCE) == 0
    assert install.survivors() == []


def test_the_death_of_the_router_ends_serve(install):
    server = install.serve("--replicas=2")
    os.kill(install.events("router")[0]["pid"], signal.SIGKILL)
    assert "error: tandem-router was ended by signal 9" in server.communicate(timeout=PATIENCE)[1]
    assert (server.returncode, install.survivors()) == (1, [])


@pytest.mark.parametrize("role", ["router", "worker"])
def test_a_child_that_cannot_start_ends_serve(install, role):
    code, output, errors = install.run("serve", install.model, STAND_IN_FAULT=f"{role}-fails")
    assert (code, output, install.survivors()) == (1, "", [])
    assert f"error: the {role} cannot start\nerror: tandem-{role} exited" in errors


def test_a_missing_program_is_named(install):
    (install.bin / "tandem-router").unlink()
    code, _, errors = install.run("serve", install.model)
    assert (code, install.survivors()) == (1, [])
    assert f"cannot run {install.bin}/tandem-router" in errors


def test_generate_sends_only_what_was_asked_for(served):
    assert served.run("generate", "héllo 🙂") == (0, "<héllo><🙂>\n", "")
    chat = {"messages": [{"role": "user", "content": "héllo 🙂"}]}
    assert served.requests() == [{"chat": chat, "sampling": {}}]


def test_generate_sends_every_flag(served):
    flags = "--system be --max-tokens 5 --temperature 0 --top-k 3 --top-p .5 --seed 0"
    arguments = [*flags.split(), "--stop", "a,b", "--stop", "[c, d]", "--stop", "\n", "hi"]
    assert served.run("generate", *arguments, TANDEM_MIN_P="0.25") == (0, "<hi>\n", "")
    [request] = served.requests()
    assert messages(request) == [("system", "be"), ("user", "hi")]
    sampling = {"temperature": 0, "top_k": 3, "top_p": 0.5, "min_p": 0.25, "seed": "0"}
    assert request["sampling"] == sampling
    assert request["stopping"] == {"max_tokens": 5, "stop_strings": ["a,b", "[c, d]", "\n"]}


def test_generate_reads_standard_input(served):
    served.run("generate", text="\ufeffone\ntwo\n")
    served.run("generate", "--raw", text="one\ntwo\n")
    chat, raw = served.requests()
    assert (messages(chat), raw["text"]) == ([("user", "one\ntwo")], "one\ntwo\n")


def test_generate_reports_a_failure_after_the_text_so_far(served):
    code, output, errors = served.run("generate", "a REFUSE")
    assert (code, output) == (1, "<a>\n")
    assert errors.startswith("error: prompt is too long")


@pytest.mark.parametrize(
    ("arguments", "env", "code", "message"),
    [
        (["generate"], {}, 1, "the prompt is empty"),
        (["generate", b"\xff"], {}, 1, "the prompt is not valid UTF-8"),
        (["generate", "x", "--raw", "--system=s"], {}, 2, "excludes"),
        (["generate", "x", "--top-k=-1"], {}, 2, "--top-k"),
        (["generate", "x", "--seed=-1"], {}, 2, "--seed"),
        (["generate", "x", "--dtype=float32"], {}, 1, "--dtype needs --model"),
        (["generate", "x", "--server=localhost"], {}, 1, "must be HOST:PORT"),
        (["generate", "x", "--server=localhost:1", "--model=."], {}, 1, "not both"),
        (["generate", "x"], {"TANDEM_MAX_TOKENS": "0"}, 2, "TANDEM_MAX_TOKENS=0"),
        (["generate", "x"], {"TANDEM_TOP_P": "high"}, 2, "TANDEM_TOP_P=high"),
        (["serve", ".", "--port=70000"], {}, 2, "--port"),
        (["serve"], {}, 2, "MODEL is required"),
        (["bench", "--prompt-tokens=90", "--output-tokens=11"], {}, 1, "context is 100"),
        (["frobnicate"], {}, 2, "frobnicate"),
    ],
)
def test_bad_input_is_named(served, arguments, env, code, message):
    result = served.run(*arguments, **env)
    assert result[:2] == (code, "")
    assert result[2].startswith("error: ") and message in result[2]
    assert served.requests() == []


@pytest.mark.parametrize("command", ["generate", "chat", "bench"])
def test_the_lack_of_a_server_is_named(install, command):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        code, _, errors = install.run(command, "--server", address, text="hi", TANDEM_MODEL=".")
    assert code == 1
    assert errors.startswith(f"error: no gRPC server answers at {address}; start one")


def test_a_private_server_lives_as_long_as_the_command(install):
    result = install.run("generate", "hi", "--model", install.model, "--threads=1", TANDEM_PORT="9")
    assert (result, install.survivors()) == ((0, "<hi>\n", ""), [])
    assert install.flags("router")[0].items() >= {"--port": "0", "--http-port": "0"}.items()
    assert install.flags("worker")[0]["--threads"] == "1"


@pytest.mark.parametrize(("victim", "code"), [("generate", 130), ("worker", 1)])
def test_an_answer_streams_until_ctrl_c_or_a_crash(install, victim, code):
    process = install.start("generate", "early HANG", "--model", install.model)
    read_until(process.stdout, "<early>")
    if victim == "generate":
        os.killpg(process.pid, signal.SIGINT)
    else:
        os.kill(install.events("worker")[0]["pid"], signal.SIGKILL)
    assert (process.wait(PATIENCE), install.survivors()) == (code, [])


def test_chat_keeps_the_history_until_it_is_cleared(served):
    result = served.run("chat", "--system=be", text="a\r\n\nb c\n/clear\nd")
    assert result == (0, "<a>\n<b><c>\n<d>\n", "")
    assert [messages(request) for request in served.requests()][1:] == [
        [("system", "be"), ("user", "a"), ("assistant", "<a>"), ("user", "b c")],
        [("system", "be"), ("user", "d")],
    ]


def test_chat_on_a_terminal_outlives_ctrl_c_and_a_refusal(install):
    keyboard, terminal = pty.openpty()
    chat = install.start("chat", "--model", install.model, stdin=terminal)
    os.write(keyboard, b"a HANG\nREFUSE\nb\n")
    read_until(chat.stdout, "<a>")
    os.killpg(chat.pid, signal.SIGINT)
    read_until(chat.stderr, "error: prompt is too long")
    read_until(chat.stdout, "<b>\n")
    os.write(keyboard, b"\x04")
    assert (chat.wait(PATIENCE), install.survivors()) == (0, [])
    os.close(keyboard)
    os.close(terminal)
    history = [("user", "a HANG"), ("assistant", "<a>"), ("user", "b")]
    assert messages(install.requests()[-1]) == history


def test_bench_keeps_its_streams_in_flight_with_distinct_prompts(install):
    install.serve(STAND_IN_TOGETHER="20")
    flags = "--streams 20 --requests 40 --prompt-tokens 9 --output-tokens 8 --json"
    code, output, errors = install.run("bench", *flags.split())
    assert code == 0, errors
    report = json.loads(output)
    counts = {"requests": 40, "prompt_tokens": 360, "output_tokens": 320, "cached_tokens": 40}
    assert report.items() >= counts.items()
    assert report["output_tokens_per_second"] == pytest.approx(320 / report["seconds"])
    for times in [report["first_token_ms"], report["between_tokens_ms"]]:
        assert 0 < times["p50"] <= times["p99"] <= 1000 * report["seconds"]
    prompts = [request["tokens"]["ids"] for request in install.requests()]
    assert len({prompt[0] for prompt in prompts}) == len(prompts) == 40
    assert all(len(prompt) == 9 and max(prompt) < 50 for prompt in prompts)
    for request in install.requests():
        assert request["sampling"] == {"temperature": 0}
        assert request["stopping"] == {"max_tokens": 8, "ignore_eos": True}


def test_bench_repeats_its_prompts_only_for_a_seed(served):
    for seed in [["--seed=0"], ["--seed=0"], [], []]:
        flags = ["--requests=1", "--prompt-tokens=20", "--output-tokens=1", *seed]
        output = served.run("bench", *flags)[1]
        assert "Time to first token" in output and "between" not in output
    first, second, third, fourth = served.requests()
    assert first == second and third != fourth


def test_bench_reports_no_figures_after_a_failure(served):
    code, output, errors = served.run(
        "bench", "--streams=4", "--prompt-tokens=1", "--output-tokens=13"
    )
    assert (code, output) == (1, "")
    assert errors.startswith("error: unlucky length")
