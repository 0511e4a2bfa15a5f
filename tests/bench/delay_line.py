"""A link with a delay between two network namespaces, on kernels with or without netem.

Ranks connect to each other on ports of their own choosing, so the delay is applied to IP packets
and not to one port's connections. Each end is a TUN device, and a thread carries packets between
them. A packet does not wait for the one before it, so the delay does not limit the bandwidth.
"""

import fcntl
import os
import select
import socket
import statistics
import struct
import threading
import time
from collections import deque
from contextlib import ExitStack

from harness.network import Host

# From <linux/if_tun.h>.
TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
DEVICE = "delayed"
# Bytes. As large as the segments that a network card takes, so that the thread has few to carry.
MTU = 65_000
SUBNET = "10.78.0.0/24"
ADDRESSES = ("10.78.0.1", "10.78.0.2")
# How soon the thread notices that the link is closed.
IDLE_SECONDS = 0.1


class DelayLine(ExitStack):
    """The hosts reach each other at ADDRESSES, after `delay` seconds each way."""

    def __init__(self, hosts: tuple[Host, Host], delay: float) -> None:
        super().__init__()
        self.hosts, self.delay = hosts, delay
        near, far = map(self._open_end, hosts, ADDRESSES)
        self.other_end = {near: far, far: near}
        self.closed = threading.Event()
        self.thread = threading.Thread(target=self._carry, daemon=True)
        self.thread.start()
        self.callback(self.thread.join)
        self.callback(self.closed.set)
        # Like the kernel's own network code, it must not wait for a core that a worker keeps busy.
        os.sched_setscheduler(self.thread.native_id or 0, os.SCHED_FIFO, os.sched_param(1))

    def _open_end(self, host: Host, address: str) -> int:
        with host.entered():
            end = os.open("/dev/net/tun", os.O_RDWR)
            self.callback(os.close, end)
            fcntl.ioctl(
                end, TUNSETIFF, struct.pack("16sH22x", DEVICE.encode(), IFF_TUN | IFF_NO_PI)
            )
        host.network.configure(host.name, f"address add {address}/24 dev {DEVICE}")
        host.network.configure(host.name, f"link set {DEVICE} mtu {MTU} up")
        # Linux's usual congestion control, whatever this machine's default is.
        host.network.configure(host.name, f"route replace {SUBNET} dev {DEVICE} congctl cubic")
        return end

    def _carry(self) -> None:
        # When each packet is due, the end at which it comes out, and its bytes.
        in_flight: deque[tuple[float, int, bytes]] = deque()
        while not self.closed.is_set():
            wait = max(0, in_flight[0][0] - time.monotonic()) if in_flight else IDLE_SECONDS
            readable, _, _ = select.select(self.other_end, [], [], wait)
            for end in readable:
                packet = os.read(end, MTU)
                in_flight.append((time.monotonic() + self.delay, self.other_end[end], packet))
            while in_flight and in_flight[0][0] <= time.monotonic():
                _, end, packet = in_flight.popleft()
                os.write(end, packet)

    def cpu_seconds(self) -> float:
        """What carrying packets has cost so far."""
        assert self.thread.ident is not None
        return time.clock_gettime(time.pthread_getcpuclockid(self.thread.ident))

    def round_trip(self) -> float:
        """The median of some datagrams' times there and back, in seconds."""
        with ExitStack() as stack:
            ends = []
            for host, address in zip(self.hosts, ADDRESSES, strict=True):
                with host.entered():
                    end = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
                end.bind((address, 0))
                end.settimeout(1 + self.delay)
                ends.append(end)
            near, far = ends
            times = []
            for _ in range(51):
                start = time.perf_counter()
                near.sendto(b"x", far.getsockname())
                far.sendto(*far.recvfrom(1))
                near.recv(1)
                times.append(time.perf_counter() - start)
        return statistics.median(times)
