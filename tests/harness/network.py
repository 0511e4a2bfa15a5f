"""Free ports, and hosts for tests: network namespaces on one bridge."""

import os
import shutil
import socket
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import pytest


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def need(program: str, package: str) -> str:
    found = shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    if not found:
        pytest.skip(f"conda-forge lacks `{program}`, and it is not installed (Debian's {package})")
    return found


class Host:
    def __init__(self, network: "Namespaces", name: str, address: str) -> None:
        self.network, self.name, self.address = network, name, address
        self.prefix = [network.ip, "netns", "exec", name]  # Runs a command there.

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Sockets and processes that this thread makes in the block stay this host's."""
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.name}") as there:
            os.setns(there, os.CLONE_NEWNET)
            try:
                yield
            finally:
                os.setns(home, os.CLONE_NEWNET)

    def cut_off(self, cut=True):
        """Its packets vanish, with no word to either side."""
        state = "nomaster" if cut else "master bridge"
        self.network.configure(self.network.hub, f"link set {self.cable} {state}")


class Namespaces(ExitStack):
    """Skips the test without the privilege to make them."""

    def __init__(self) -> None:
        super().__init__()
        self.ip = need("ip", "iproute2")
        self.count = 0
        self.hub = self._namespace()
        self.configure(self.hub, "link add name bridge type bridge")
        self.configure(self.hub, "link set bridge up")

    def _namespace(self):
        self.count += 1
        name = f"tandem-test-{os.getpid()}-{self.count}"
        made = subprocess.run([self.ip, "netns", "add", name], capture_output=True, text=True)
        if "not permitted" in made.stderr or "Permission denied" in made.stderr:
            pytest.skip(f"no privilege to make network namespaces: {made.stderr.strip()}")
        made.check_returncode()
        self.callback(subprocess.run, [self.ip, "netns", "delete", name], check=True)
        return name

    def configure(self, name: str, command: str) -> None:
        subprocess.run([self.ip, "-netns", name, *command.split()], check=True)

    def add_host(self) -> Host:
        host = Host(self, self._namespace(), f"10.77.0.{self.count}")
        host.cable = f"cable{self.count}"
        self.configure(self.hub, f"link add {host.cable} type veth peer name net netns {host.name}")
        self.configure(self.hub, f"link set {host.cable} master bridge up")
        self.configure(host.name, f"address add {host.address}/24 dev net")
        self.configure(host.name, "link set net up")
        self.configure(host.name, "link set lo up")
        return host


def seeing(mounts):
    """A command prefix under which each file or folder in `mounts` stands in for its key."""
    script = "".join(f'mount --bind "{new}" "{old}" && ' for old, new in mounts.items())
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script + 'exec "$@"', "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode != 0:
        pytest.skip("user namespaces are not allowed here")
    return prefix
