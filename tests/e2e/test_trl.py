"""TRL's own classes against a real server: probes, rollouts, scoring and adapter sync.

AsyncGRPOTrainer itself loads a GPU's attention kernels, so its parts are driven one by one.
"""

import asyncio
import copy
import importlib.util
import queue
import random
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import PreTrainedTokenizerFast
from trl.experimental.async_distillation import async_rollout_worker as distillation
from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.trainer.async_grpo_config import AsyncGRPOConfig
from trl.trainer.async_grpo_trainer import AsyncGRPOTrainer, AsyncRolloutLoop, RolloutSample

from harness import oracle, tiny
from harness.server import TIMEOUT, eventually, serve
from harness.web import call

CACHE_USE = "rollout/vllm_kv_cache_usage_frac"  # TRL logs this once it has read /metrics.
needs_aiohttp = pytest.mark.skipif(
    importlib.util.find_spec("aiohttp") is None, reason="TRL's rollout loops need aiohttp"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("trl")


@pytest.fixture(scope="module")
def server(tiny_model, folder):
    updates = ["--updates-dir", folder]
    flags = [*updates, "--logprobs-mode", "processed_logprobs", "--return-sampling-mask"]
    with serve(tiny_model, "--dtype", "float32", *updates, router_flags=flags) as router:
        yield router


class Trainer(SimpleNamespace):
    """What AsyncGRPOTrainer's methods for adapter sync need of it."""

    probe = AsyncGRPOTrainer._init_lora_sync
    sync = AsyncGRPOTrainer._sync_weight_lora

    def __init__(self, model, server, folder, name, **settings):
        lora = LoraConfig(r=4, target_modules="all-linear")
        super().__init__(
            model=get_peft_model(oracle.load_model(model), lora),
            args=AsyncGRPOConfig(
                str(folder), use_cpu=True, vllm_server_base_url=server.url, **settings
            ),
            accelerator=Accelerator(cpu=True),
            vllm_client=AsyncVLLMClient(server.url, TIMEOUT),
            model_version=0,
            rollout_worker=None,
            _adapter_name="default",
            _lora_name=name,
            _lora_dir=str(folder),
        )
        self.policies = {}

    @torch.no_grad()
    def step(self):
        """Changes the adapter, and publishes it."""
        torch.manual_seed(self.model_version)
        for name, parameter in self.model.named_parameters():
            if "lora_B" in name:
                parameter.normal_(0, 0.1)
        self.policies[self.model_version + 1] = copy.deepcopy(self.model)
        self.sync(time.time())


def test_probes_and_adapter_sync(tiny_model, server, folder):
    trainer = Trainer(tiny_model, server, folder, "synced")
    assert trainer.probe(trainer.model)
    assert trainer.vllm_client.get_dtype() == "torch.float32"
    assert trainer.vllm_client.get_max_model_len() == 2048
    for _ in range(7):
        trainer.step()
    served = [model["id"] for model in call(server, "/v1/models")["data"][1:]]
    assert sorted(served) == [f"synced-v{version}" for version in range(3, 8)]
    for name in served:
        trainer.vllm_client.unload_lora_adapter(name)


def test_without_an_updates_dir_trl_finds_no_adapter_sync(tiny_model, tiny_server, folder):
    trainer = Trainer(tiny_model, tiny_server, folder, "refused")
    assert not trainer.probe(trainer.model)
    assert trainer.vllm_client.get_dtype() == "torch.bfloat16"


def rollout_loop(trainer, model):
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(model / "tokenizer.json"), chat_template=tiny.TEMPLATE
    )

    def count_letters(completions, **_):
        return [sum(map(str.isalpha, turns[0]["content"])) for turns in completions]

    version = SimpleNamespace(value=trainer.model_version)
    trainer.rollout_worker = SimpleNamespace(
        update_model_version=lambda new: setattr(version, "value", new)
    )
    return AsyncRolloutLoop(
        config=trainer.args,
        model_name=str(model),
        dataset=Dataset.from_dict({"prompt": [[{"role": "user", "content": "Hi"}]]}),
        reward_funcs=[count_letters],
        processing_class=tokenizer,
        eos_token_ids=[tiny.END],
        rollout_buffer=queue.Queue(),
        model_version_value=version,
        token_allowance=SimpleNamespace(value=10**9),
        heartbeat_value=SimpleNamespace(value=0),
        failed_event=threading.Event(),
        exception_info_queue=queue.Queue(),
        metrics_queue=queue.Queue(),
        lora_name=trainer._lora_name,
    )


@torch.no_grad()
def error_of(sample, policy, config):
    """How far the sampler's log probabilities lie from those that the trainer would compute."""
    logits = policy(torch.tensor(sample.input_ids[None])).logits[0] / config.temperature
    masks = np.split(sample.sampling_mask, np.cumsum(sample.sampling_mask_counts))
    errors = []
    for position in np.flatnonzero(sample.completion_mask):
        row = logits[position - 1]
        kept = torch.tensor(masks[position]) if config.top_k else torch.arange(len(row))
        assert 0 < len(kept) <= (config.top_k or len(row))
        row = row - row[kept].logsumexp(0)
        listed = sample.sampler_ids[position] >= 0
        assert listed.sum() >= min(len(kept), config.num_sampler_logprobs)
        ids = [sample.input_ids[position], *sample.sampler_ids[position][listed]]
        ours = [sample.old_log_probs[position], *sample.sampler_log_probs[position][listed]]
        errors += list(np.abs(row[ids].numpy() - ours))
    return max(errors)


@needs_aiohttp
@pytest.mark.parametrize("filters", [{}, {"top_k": 20, "top_p": 0.9}], ids=["whole", "filtered"])
def test_rollouts_go_on_through_adapter_syncs(tiny_model, server, folder, filters, caplog):
    settings = {"temperature": 0.8, "max_completion_length": 8, "max_concurrent_rollouts": 4}
    name = f"policy{len(filters)}"
    trainer = Trainer(tiny_model, server, folder, name, num_generations=4, **settings, **filters)
    trainer.step()
    loop = rollout_loop(trainer, tiny_model)
    loop._metrics_poll_s = 0.05
    random.seed(0)  # TRL draws each rollout's seed.
    thread = threading.Thread(target=loop._run)
    thread.start()
    samples = []
    try:
        for version in (1, 2, 3):
            while not samples or samples[-1].model_version < version:
                assert thread.is_alive(), loop._exception_info_queue.get_nowait()
                if loop.rollout_buffer.empty():
                    time.sleep(0.01)
                elif isinstance(sample := loop.rollout_buffer.get(), RolloutSample):
                    samples.append(sample)
            trainer.step()
        eventually(lambda: any(CACHE_USE in pushed for pushed in list(loop._metrics_queue.queue)))
    finally:
        loop._loop.call_soon_threadsafe(loop._stop_event.set)
        thread.join()
        for version in trainer.policies:
            trainer.vllm_client.unload_lora_adapter(f"{name}-v{version}")

    assert not loop._failed_event.is_set() and loop.sampling_replay == bool(filters)
    assert "/metrics" not in caplog.text and "KV capacity" not in caplog.text
    # A group has the version that it began with, and its later rollouts may name a newer one.
    matched = set()
    for sample in samples:
        versions = [
            version
            for version, policy in trainer.policies.items()
            if error_of(sample, policy, trainer.args) < oracle.TOLERANCE
        ]
        assert versions and max(versions) >= sample.model_version
        matched.add(max(versions))
    assert len(matched) > 1


@needs_aiohttp
def test_scoring_for_distillation(tiny_model, server):
    prompt, completion = oracle.random_prompt(5), oracle.random_prompt(7, 1)
    loop = object.__new__(distillation._AsyncRolloutLoop)
    loop.teacher_temperature, loop.teacher_top_k, loop.vllm_server_timeout = 1.0, 8, TIMEOUT

    async def score():
        async with distillation.aiohttp.ClientSession() as loop.session:
            return await loop._score_with_teacher(prompt, completion, server.url, str(tiny_model))

    rows = oracle.reference_logprobs(oracle.load_reference(tiny_model), prompt + completion)[4:]
    for ids, logprobs, row, token in zip(*asyncio.run(score()), rows, completion, strict=True):
        assert ids == list(dict.fromkeys([*np.argsort(-row)[:8], token]))
        assert logprobs == pytest.approx(row[ids], abs=oracle.TOLERANCE)
