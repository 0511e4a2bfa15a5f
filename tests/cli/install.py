"""The real `tandem` program, with stand-ins for the router and the workers."""

import json
import os
import select
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

STAND_IN = Path(__file__).resolve().with_name("stand_in.py")
PATIENCE = 60  # Seconds after which a test counts as hung.


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def read_until(stream, ending):
    text = b""
    while not text.endswith(ending.encode()):
        assert select.select([stream], [], [], PATIENCE)[0], text
        byte = os.read(stream.fileno(), 1)
        assert byte, text
        text += byte
    return text.decode()


class Install:
    """A folder with the real `tandem` beside the stand-ins."""

    def __init__(self, build, folder):
        self.bin = folder / "my bin"
        self.bin.mkdir()
        shutil.copy(build / "bin/tandem", self.bin)
        for role in ["router", "worker"]:
            script = self.bin / f"tandem-{role}"
            command = shlex.join([sys.executable, str(STAND_IN), role])
            script.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            script.chmod(0o755)
        self.model = folder / "my model"
        self.model.mkdir()
        self.log = folder / "log"
        self.log.touch()
        self.env = {"HOME": str(folder), "STAND_IN_LOG": str(self.log)}
        # `serve` checks that its ports are free, even though the stand-ins take others.
        self.env |= {"TANDEM_PORT": "0", "TANDEM_HTTP_PORT": "0"}
        self.started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.started:
            process.kill()
            process.wait()

    def start(self, *arguments, stdin=subprocess.PIPE, **env):
        process = subprocess.Popen(
            [self.bin / "tandem", *arguments],
            env=self.env | env,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="surrogateescape",
            process_group=0,
        )
        self.started.append(process)
        return process

    def run(self, *arguments, text="", **env):
        """Gives the exit code, standard output and standard error."""
        process = self.start(*arguments, **env)
        output = process.communicate(text, PATIENCE)
        return process.returncode, *output

    def serve(self, *flags, model=None, **env):
        """Starts a server, which later commands then talk to."""
        process = self.start("serve", model or self.model, *flags, **env)
        assert read_until(process.stdout, "listening on ") == "http on 127.0.0.1:1\nlistening on "
        self.env["TANDEM_SERVER"] = read_until(process.stdout, "\n").strip()
        return process

    def events(self, *kinds):
        events = [json.loads(line) for line in self.log.read_text().split("\n")[:-1]]
        return [event for event in events if event["event"] in kinds]

    def flags(self, role):
        pairs = [
            (event["flags"][::2], event["flags"][1::2] + [True]) for event in self.events(role)
        ]
        return [dict(zip(*pair, strict=False)) for pair in pairs]

    def requests(self):
        return [event["body"] for event in self.events("request")]

    def survivors(self):
        return [e["pid"] for e in self.events("router", "worker") if is_running(e["pid"])]


def messages(request):
    return [(message["role"], message["content"]) for message in request["chat"]["messages"]]
