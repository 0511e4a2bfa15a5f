"""Groups of CUDA workers on one machine."""

import os

from harness import cuda
from harness.server import Worker

# NCCL refuses two ranks on one card, unless it takes them for two hosts.
SETTINGS = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_DEBUG": "WARN"}


def environment(rank, **settings):
    return {**os.environ, **SETTINGS, "NCCL_HOSTID": f"tandem-{rank}", **settings}


def group(model, ranks, *flags, stages=1, settings=lambda rank: {}, **popen):
    """`stages` stages of `ranks` ranks. `settings` gives each rank's own environment variables."""

    def launch(rank):
        return {"env": environment(rank, **settings(rank)), **popen}

    return Worker(model, *cuda.FLAGS, *flags, ranks=ranks, stages=stages, launch=launch)
