"""Fifty updates of the weights and of an adapter, under load, while workers are killed."""

import copy
import random
import re
import shutil
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cluster.live import cluster, same
from cluster.test_identity import port_of
from cluster.versions import ask, load, save_adapter, save_weights, start_update
from harness import tiny
from harness.server import eventually, join, serve

UPDATES = 50
WARM_AFTER = 10
CLIENTS = 4
MESSAGES = [
    ask(model, tokens, prompt, allow_other_class=True, logprobs={"top": 2})
    for model in ("", "policy")
    for tokens, prompt in ((12, "a" * 40), (40, "a" * 33 + "b"))
]


def resident_bytes(program):
    status = Path(f"/proc/{program.process.pid}/status").read_text()
    return int(re.search(r"VmRSS:\s*(\d+)", status)[1]) << 10


def test_fifty_updates_mix_no_versions_and_leak_no_memory(tmp_path):
    model = tiny.save_model(tmp_path / "model", hidden_size=192, intermediate_size=768)
    root = tmp_path / "updates"
    root.mkdir()
    chance, stop = random.Random(0), threading.Event()
    replies, adapters = [], {}

    def client(router, seed):
        choose = random.Random(seed).randrange
        while not stop.is_set():
            index = choose(len(MESSAGES))
            replies.append((index, join(router.stream(MESSAGES[index]))))

    def load_adapter(router, version):
        folder = save_adapter(model, root / f"a{version}", rank=64)
        adapters[load(router, "policy", folder, replace=True)[:16]] = folder

    with cluster(model, root, 3) as first, ThreadPoolExecutor(CLIENTS) as threads:
        routers, workers = [first, first.start_router("--updates-dir", root)], first.workers

        def restart_one():
            at = chance.choice([1, 2])  # The first worker lives, to have its memory measured.
            workers[at].kill()
            workers[at] = first.start_worker(port=port_of(workers[at]))

        load_adapter(first, 0)
        clients = [threads.submit(client, routers[at % 2], at) for at in range(CLIENTS)]
        sizes = []
        try:
            for version in range(1, UPDATES + 1):
                updating = start_update(
                    chance.choice(routers), save_weights(model, root / f"w{version}")
                )
                if version % 4 == 1:
                    restart_one()
                updating.result()
                load_adapter(chance.choice(routers), version)
                label = f"w{version}"
                eventually(lambda label=label: replies and replies[-1][1].weight_version == label)
                if version % 4 == 3:
                    restart_one()
                sizes.append([resident_bytes(program) for program in (workers[0], *routers)])
        finally:
            stop.set()
        for one in clients:
            one.result()  # No request may fail, since one replica always has its version.
        eventually(workers[0].idle)

    # Keeping every version's weights, or its adapter, would be several times this much.
    allowed = 3 * (model / "model.safetensors").stat().st_size
    for series in zip(*sizes, strict=True):
        early, late = max(series[WARM_AFTER : 2 * WARM_AFTER]), max(series[-WARM_AFTER:])
        print(f"resident MiB: {early / 2**20:.1f} early, {late / 2**20:.1f} late")
        assert late - early < allowed

    by_weights = defaultdict(lambda: defaultdict(list))
    for index, reply in replies:
        assert not reply.earlier_fingerprints
        adapter = reply.fingerprint.partition("-adapter_")[2]
        assert bool(adapter) == bool(MESSAGES[index].model)
        by_weights[reply.weight_version][index, adapter].append(reply)
    assert len(by_weights.keys() - {""}) == UPDATES
    for version, answers in by_weights.items():
        used = {adapter for _, adapter in answers if adapter}
        modules = [f"--lora-modules={adapter}={adapters[adapter]}" for adapter in used]
        with serve(root / version if version else model, "--threads", 1, *modules) as undisturbed:
            for (index, adapter), alike in answers.items():
                message = copy.deepcopy(MESSAGES[index])
                message.model = adapter
                expected = undisturbed.generate(message)
                assert all(same(reply, expected) for reply in alike), (version, adapter)
    migrated = sum(reply.usage.migrations > 0 for _, reply in replies)
    print(f"{len(replies)} replies, of which {migrated} moved to another replica")
    assert migrated > 0
    shutil.rmtree(root)
