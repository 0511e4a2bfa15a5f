"""Teaches a model to write digits, by policy gradient on a LoRA adapter.

Tandem samples the rollouts and peft takes the gradient steps. Each step's adapter is loaded into
the running server under a name of its own.
"""

import argparse
import json
import shutil
import urllib.error
import urllib.request
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

PROMPTS = ["The answer is", "It happened in"]
ROLLOUTS_PER_PROMPT = 8
ROLLOUT_TOKENS = 6
LEARNING_RATE = 3e-3


@dataclass
class Rollout:
    prompt_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]
    text: str

    def reward(self) -> float:
        return sum(map(str.isdigit, self.text)) / max(len(self.text), 1)


def post(url: str, body: dict[str, Any]) -> bytes:
    message = urllib.request.Request(
        url, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    try:
        with urllib.request.urlopen(message) as response:
            return bytes(response.read())
    except urllib.error.HTTPError as error:
        raise SystemExit(f"{url} answered {error.code}: {error.read().decode()}") from error
    except urllib.error.URLError as error:
        raise SystemExit(f"cannot reach {url}: {error.reason}; see --server") from error


def sample(server: str, adapter: str, prompt: str, seed: int) -> list[Rollout]:
    body = {
        "model": adapter,
        "prompt": prompt,
        "n": ROLLOUTS_PER_PROMPT,
        "seed": seed,
        "max_tokens": ROLLOUT_TOKENS,
        "ignore_eos": True,  # So that a group's rollouts have one length.
        "checkpoint_defaults": False,  # So that they follow the model's own distribution.
        "logprobs": 0,
        "return_token_ids": True,
    }
    choices = json.loads(post(f"{server}/v1/completions", body))["choices"]
    return [
        Rollout(c["prompt_token_ids"], c["token_ids"], c["logprobs"]["token_logprobs"], c["text"])
        for c in choices
    ]


def add_gradient(policy: Any, group: list[Rollout]) -> float:
    """Favours the rollouts that beat their group's mean.

    Returns the largest difference between the policy's log probabilities and the server's.
    """
    tokens = torch.tensor([rollout.prompt_ids + rollout.token_ids for rollout in group])
    logits = policy(tokens[:, :-1], logits_to_keep=ROLLOUT_TOKENS).logits
    logprobs = logits.log_softmax(-1).gather(-1, tokens[:, -ROLLOUT_TOKENS:, None]).squeeze(-1)
    rewards = torch.tensor([rollout.reward() for rollout in group])
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    (-advantages[:, None] * logprobs).mean().backward()
    served = torch.tensor([rollout.logprobs for rollout in group])
    return float((logprobs.detach() - served).abs().max())


@dataclass
class Step:
    rollouts: list[Rollout]
    logprob_error: float

    def reward(self) -> float:
        return sum(rollout.reward() for rollout in self.rollouts) / len(self.rollouts)


def train(model: str, server: str, folder: Path, steps: int, seed: int) -> Iterator[Step]:
    """`folder` must lie inside the server's --updates-dir. It ends with the trained adapter."""
    torch.manual_seed(seed)
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    policy = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.Adam([p for p in policy.parameters() if p.requires_grad], LEARNING_RATE)
    for step in range(steps):
        name = f"digits-v{step}"
        path = folder.resolve() / name
        policy.save_pretrained(path, save_embedding_layers=False)
        post(f"{server}/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(path)})
        try:
            groups = [sample(server, name, prompt, seed * steps + step) for prompt in PROMPTS]
        finally:
            post(f"{server}/v1/unload_lora_adapter", {"lora_name": name})
        shutil.rmtree(path)

        optimizer.zero_grad()
        errors = [add_gradient(policy, group) for group in groups]
        optimizer.step()
        yield Step([rollout for group in groups for rollout in group], max(errors))
    policy.save_pretrained(folder / "digits", save_embedding_layers=False)


def main() -> None:
    parser = argparse.ArgumentParser(prog="deploy/train-adapter", description=__doc__)
    parser.add_argument("model", help="the model that the server has: a folder or a hub name")
    parser.add_argument("folder", type=Path, help="the server's --updates-dir")
    parser.add_argument("--server", default="http://127.0.0.1:8000", help="its HTTP address")
    parser.add_argument("--steps", type=int, default=6, help="gradient steps (6)")
    parser.add_argument("--seed", type=int, default=0, help="seeds the adapter and rollouts (0)")
    options = parser.parse_args()
    if not options.folder.is_dir():
        parser.error(f"{options.folder} is not a folder; give the server's --updates-dir")
    steps = train(options.model, options.server, options.folder, options.steps, options.seed)
    with (options.folder / "rollouts.jsonl").open("w") as log:
        for number, step in enumerate(steps):
            print(json.dumps(asdict(step)), file=log)
            print(
                f"step {number}: reward {step.reward():.2f}, log probabilities within "
                f"{step.logprob_error:.0e} of peft's, such as {step.rollouts[0].text!r}",
                flush=True,
            )


if __name__ == "__main__":
    main()
