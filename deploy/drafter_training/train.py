"""Trains a dense DSpark drafter for a small Llama or Qwen3 model, on the CPU."""

import argparse
import math
import random
import time
from pathlib import Path
from typing import Any

import torch
from deploy.drafter_training import corpus
from deploy.drafter_training.drafter import Drafter, configure
from deploy.drafter_training.prompts import draw_prompts
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXTS_PER_STEP = 4
ANCHORS_PER_TEXT = 32
LEARNING_RATE = 1.5e-3


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="deploy/train-drafter", description=__doc__)
    parser.add_argument("model", help="the target: a folder or a hub name")
    parser.add_argument("output", type=Path, help="the folder to write the drafter to")
    for flag, default, meaning in [
        ("--prompts", 1408, "prompts that the target answers"),
        ("--answer-tokens", 144, "the longest answer"),
        ("--steps", 3200, "training steps"),
        ("--layers", 2, "draft layers"),
        ("--block-size", 4, "tokens drafted in a round"),
        ("--vocabulary", 8192, "tokens that the drafter can propose"),
        ("--markov-rank", 192, "width of the Markov head"),
        ("--seed", 0, "seeds the prompts, the answers and the training"),
    ]:
        parser.add_argument(flag, type=int, default=default, help=f"{meaning} ({default})")
    parser.add_argument("--corpus", type=Path, help="keeps the answers here, for another run")
    return parser.parse_args()


def report(message: str) -> None:
    print(f"[{time.process_time() / 60:5.1f} CPU minutes] {message}", flush=True)


def make_corpus(options: argparse.Namespace, target: Any, taps: list[int]) -> dict[str, Any]:
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    chats = [[{"role": "user", "content": p}] for p in draw_prompts(options.prompts, options.seed)]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    prompts.sort(key=len)
    mass = torch.zeros(target.config.vocab_size)
    answers: list[corpus.Answer] = []
    for first in range(0, len(prompts), corpus.BATCH):
        some = prompts[first : first + corpus.BATCH]
        answers += corpus.answer_batch(target, taps, some, options.answer_tokens, mass)
        tokens = sum(len(answer.tokens) - answer.prompt_length for answer in answers)
        report(f"{len(answers)} answers, {tokens} tokens")
    likeliest = mass.argsort(descending=True)[: 2 * options.vocabulary]
    alone = corpus.states_after_each_token(target, tokenizer("Well, and").input_ids, likeliest)
    return {"answers": [vars(a) for a in answers], "likeliest": likeliest, "alone": alone}


def start_from_target(drafter: Drafter, head: Any, likeliest: Any, alone: Any) -> None:
    """Gives the drafter the target's head, and a Markov head that knows which token follows which.

    So little text teaches nothing about most tokens. The Markov head is therefore the best fit of
    its rank to the target's logits after each token alone, and its first half is not trained.
    """
    rank = drafter.config.markov_rank
    centred = head - head.mean(0)
    _, strengths, directions = torch.linalg.svd(centred, full_matrices=False)
    scaled = (alone - alone.mean(0)) @ directions.T * strengths
    features = torch.linalg.svd(scaled, full_matrices=False).U[:, :rank] * math.sqrt(len(alone))
    features *= rank**-0.25
    fit = torch.linalg.lstsq(features, alone - alone.mean(0)).solution
    first, second = (drafter.markov_head[name].weight for name in ("markov_w1", "markov_w2"))
    first.requires_grad_(False).zero_()[likeliest] = features
    second.data = 0.7 * centred @ fit.T
    drafter.lm_head.weight.requires_grad_(False).copy_(centred)
    drafter.norm.weight.data.fill_(0.5)


class Objective:
    """Draws blocks from the answers and scores the drafter on them."""

    def __init__(self, target: Any, answers: list[corpus.Answer], vocabulary: Any) -> None:
        self.embed = target.model.embed_tokens
        self.head = target.lm_head.weight[vocabulary]
        self.known = torch.zeros(target.config.vocab_size, dtype=torch.bool)
        self.known[vocabulary] = True
        # A few channels of a residual stream are hundreds of times the rest.
        sample = torch.cat([a.taps[a.prompt_length - 1 :].float() for a in answers[::8]])
        self.tap_scale = sample.square().mean(0).rsqrt()

    def loss(self, drafter: Drafter, texts: list[corpus.Answer]) -> tuple[Any, Any]:
        """Returns the loss, and the share of right first choices at each place in the block."""
        size, pad = drafter.config.block_size, torch.nn.utils.rnn.pad_sequence
        anchors = torch.stack(
            [
                torch.randint(text.prompt_length, len(text.final), (ANCHORS_PER_TEXT,))
                for text in texts
            ]
        )
        places = (anchors[..., None] + torch.arange(size)).flatten(1)
        last = torch.tensor([[len(text.final) - 1] for text in texts])
        taught, places = places <= last, places.minimum(last)
        tokens = pad([text.tokens for text in texts], batch_first=True)
        previous, place = tokens.gather(1, places), torch.arange(places.shape[1]) % size
        blocks = self.embed(previous.masked_fill(place > 0, drafter.config.mask_token_id))
        taps = pad([text.taps for text in texts], batch_first=True).float() * self.tap_scale
        logits, confidence = drafter(taps, blocks, anchors, previous)

        final = torch.stack([text.final[at] for text, at in zip(texts, places, strict=True)])
        wanted = (final.float() / corpus.TEMPERATURE @ self.head.T).softmax(-1)
        drafted = (logits / corpus.TEMPERATURE).log_softmax(-1)
        known = self.known[tokens.gather(1, places + 1)]
        with torch.no_grad():
            overlap = wanted.minimum(drafted.exp()).sum(-1) * known
            right = (wanted.argmax(-1) == drafted.argmax(-1)) & known & taught
        losses = -(wanted * drafted).sum(-1) * known
        losses = losses + torch.nn.functional.binary_cross_entropy_with_logits(
            confidence, overlap, reduction="none"
        )
        weights = taught * torch.exp(-place / 2)
        shares = right.view(-1, size).sum(0) / taught.view(-1, size).sum(0).clamp(min=1)
        return (losses * weights).sum() / weights.sum(), shares


def train(drafter: Drafter, objective: Objective, answers: list[corpus.Answer], steps: int) -> None:
    learned = [parameter for parameter in drafter.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(
        [
            {"params": [p for p in learned if p.dim() > 1], "weight_decay": 0.05},
            {"params": [p for p in learned if p.dim() == 1], "weight_decay": 0},
        ],
        LEARNING_RATE,
        betas=(0.9, 0.98),
        fused=True,
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (0.03 * steps), 1 - step / steps)
    )
    lengths = [len(answer.final) - answer.prompt_length for answer in answers]
    recent = []
    for step in range(1, steps + 1):
        loss, shares = objective.loss(drafter, random.choices(answers, lengths, k=TEXTS_PER_STEP))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(learned, 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        recent.append(shares)
        if step % 100 == 0 or step == steps:
            right = " ".join(f"{share:.2f}" for share in torch.stack(recent).mean(0))
            report(f"step {step}: loss {loss.item():.2f}, right by place {right}")
            recent = []


def main() -> None:
    options = parse_arguments()
    random.seed(options.seed)
    torch.manual_seed(options.seed)
    target = AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.float32, attn_implementation="grouped"
    ).requires_grad_(False)
    depth = target.config.num_hidden_layers
    taps = sorted({depth // 3, depth * 3 // 4, depth - 2})
    if options.corpus and options.corpus.exists():
        made = torch.load(options.corpus)
    else:
        made = make_corpus(options, target, taps)
        if options.corpus:
            torch.save(made, options.corpus)
    answers = [corpus.Answer(**answer) for answer in made["answers"]]
    vocabulary = made["likeliest"][: options.vocabulary].sort().values
    objective = Objective(target, answers, vocabulary)
    drafter = Drafter(
        configure(
            target.config,
            taps,
            num_hidden_layers=options.layers,
            intermediate_size=target.config.intermediate_size // 2,
            block_size=options.block_size,
            draft_vocab_size=len(vocabulary),
            markov_rank=options.markov_rank,
            # It starts the chat's turns, so it is never an anchor.
            mask_token_id=int(answers[0].tokens[0]),
        )
    )
    start_from_target(drafter, objective.head, made["likeliest"], made["alone"])
    train(drafter, objective, answers, options.steps)
    drafter.save(options.output, vocabulary, objective.tap_scale)
    report(f"wrote {options.output}")


if __name__ == "__main__":
    main()
