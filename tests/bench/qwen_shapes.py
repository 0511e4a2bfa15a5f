"""Saves random weights in Qwen3-0.6B's shapes, with another model's tokenizer, for benchmarks."""

import argparse
import shutil
from pathlib import Path

import torch
import transformers

from bench.measure import DEFAULT_MODEL, model_folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    config = transformers.Qwen3Config(
        vocab_size=151936,
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=40960,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    for file in model_folder(DEFAULT_MODEL).glob("tokenizer*"):
        shutil.copy(file, folder)


if __name__ == "__main__":
    main()
