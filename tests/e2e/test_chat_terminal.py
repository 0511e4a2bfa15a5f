"""`tandem chat` on a terminal: editing, history and commands."""

import os
import signal
import struct

import pytest

from cli.install import messages
from cli.terminal import Terminal

UP, LEFT, DELETE = "\x1b[A", "\x1b[D", "\x1b[3~"
BACKSPACE = "\x7f"
PROMPT = "\x1b[?2004h> "  # It first asks the terminal to mark pasted text.


def ctrl(letter):
    return chr(ord(letter) - ord("@"))


@pytest.fixture
def chat(served):
    """It runs in the C locale, as in a bare container."""
    with Terminal(served.bin / "tandem", "chat", env=served.env) as terminal:
        assert "/help" in terminal.read_until(PROMPT)
        yield terminal


def enter(chat, keys):
    """Returns what was shown up to the next prompt."""
    chat.type(keys + "\r")
    return chat.read_until(PROMPT)


@pytest.mark.parametrize(
    ("keys", "sent"),
    [
        (f"helo{LEFT}l", "hello"),
        (f"ello{ctrl('A')}h{ctrl('E')}!", "hello!"),
        (f"one two{ctrl('W')}three", "one three"),
        (f"gone{ctrl('U')}kept", "kept"),
        (f"abc{LEFT}{LEFT}{DELETE}", "ac"),
        (f"héé{BACKSPACE} 日本🙂", "hé 日本🙂"),
        ("see \x1b[200~one\r\ttwo\r/exit\x1b[201~ ok", "see one\n\ttwo\n/exit ok"),
        ("/etc/hosts is what?", "/etc/hosts is what?"),
    ],
)
def test_a_line_is_sent_as_it_was_edited(served, chat, keys, sent):
    enter(chat, keys)
    assert [messages(request) for request in served.requests()] == [[("user", sent)]]


def test_earlier_messages_come_back(served, chat):
    for keys in ["apple", "pear", f"{UP}{UP} pie", f"{ctrl('R')}ear{ctrl('E')}s"]:
        enter(chat, keys)
    sent = [messages(request)[-1][1] for request in served.requests()]
    assert sent == ["apple", "pear", "apple pie", "pears"]


def test_commands_are_not_sent(served, chat):
    assert all(name in enter(chat, "/help") for name in ["/clear", "/exit", "Ctrl-C"])
    assert "There is no command /quit" in enter(chat, "/quit")
    assert served.requests() == []


def test_ctrl_c_drops_a_line_or_stops_an_answer(served, chat):
    chat.type("dropped")
    chat.read_until("dropped")
    chat.type(ctrl("C"))
    chat.read_until(PROMPT)
    chat.type("a HANG\r")
    chat.read_until("<a>")
    chat.type(ctrl("C"))
    chat.read_until(PROMPT)
    enter(chat, "b")
    history = [("user", "a HANG"), ("assistant", "<a>"), ("user", "b")]
    assert messages(served.requests()[-1]) == history


@pytest.mark.parametrize(
    ("keys", "code"), [("/exit\r", 0), (ctrl("D"), 0), (ctrl("C"), 130), (None, 130)]
)
def test_every_way_out_restores_the_terminal(chat, keys, code):
    assert chat.mode() != chat.first_mode
    chat.type(keys) if keys else os.kill(chat.process.pid, signal.SIGTERM)
    chat.read_until("\x1b[?2004l")
    assert (chat.wait(), chat.mode()) == (code, chat.first_mode)


def test_a_terminal_that_only_the_system_describes(served, tmp_path):
    """An installed copy has no descriptions of its own, so to it every terminal is such a one."""
    names = b"only-here\0"
    (tmp_path / "o").mkdir()
    # The compiled form of term(5): a magic number, the sizes of five sections, and the names.
    (tmp_path / "o/only-here").write_bytes(
        struct.pack("<6H", 0o432, len(names), 0, 0, 0, 0) + names
    )
    for folders, known in [("", False), (str(tmp_path), True)]:
        env = served.env | {"TERM": "only-here", "TERMINFO_DIRS": folders}
        with Terminal(served.bin / "tandem", "chat", env=env) as terminal:
            assert ("using dumb terminal settings" not in terminal.read_until(PROMPT)) == known


def test_a_script_may_exit_too(served):
    assert served.run("chat", text="a\n/other\n/exit\nb\n") == (0, "<a>\n</other>\n", "")
