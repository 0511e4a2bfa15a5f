"""A program on a pseudo-terminal, as a person would run it."""

import fcntl
import os
import pty
import struct
import subprocess
import termios

from cli.install import PATIENCE, read_until


class Terminal:
    """The program's three streams are the terminal, whose Ctrl-C sends it a signal."""

    def __init__(self, *command, env):
        ours, theirs = pty.openpty()
        self.screen = os.fdopen(ours, "r+b", buffering=0)
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
        self.first_mode = self.mode()
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *map(str, command)],
            env={"TERM": "xterm"} | env,
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
        )
        os.close(theirs)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.screen.close()

    def mode(self):
        return termios.tcgetattr(self.screen)

    def type(self, keys):
        self.screen.write(keys.encode())

    def read_until(self, ending):
        return read_until(self.screen, ending)

    def wait(self):
        return self.process.wait(PATIENCE)
