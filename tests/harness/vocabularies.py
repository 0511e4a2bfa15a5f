"""Vocabularies in the files that Kimi's checkpoints have."""

import base64
import json

KIMI_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
        r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
        r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


def save_tiktoken(folder, tokens, names, ordinary=(), **config):
    """`names` fill the first of the 256 special slots. Returns the ids of all of those.

    The config calls each of them special, unless it is in `ordinary`.
    """
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_text("".join(lines))
    slots = range(len(tokens), len(tokens) + 256)
    named = dict(zip(slots, names, strict=False))
    added = {
        slot: {"content": name, "special": name not in ordinary} for slot, name in named.items()
    }
    config |= {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return {named.get(slot, f"<|reserved_token_{slot}|>"): slot for slot in slots}
