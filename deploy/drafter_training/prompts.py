"""Training prompts, drawn from the patterns in prompts.toml."""

import random
import re
import tomllib
from pathlib import Path

# Chat is the hardest kind to draft, so it gets the most text.
SHARES = {"chat": 0.56, "code": 0.24, "maths": 0.2}


def draw_prompts(count: int, seed: int) -> list[str]:
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    rng = random.Random(seed)

    def fill(blank: re.Match[str]) -> str:
        if blank[1] == "n":
            return str(rng.randint(2, 12))
        if blank[1] == "big":
            return str(rng.randint(15, 400))
        return str(rng.choice(table["words"][blank[1]]))

    kinds = rng.choices(list(SHARES), list(SHARES.values()), k=count)
    return [re.sub(r"\{(\w+)\}", fill, rng.choice(table["patterns"][kind])) for kind in kinds]
