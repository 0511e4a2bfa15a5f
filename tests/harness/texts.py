"""Texts that try a tokenizer."""

import random

PROSE = (
    "The quick brown fox isn't here; they've gone, I'M told, and we'll say it'S 3.14159 or 1,024.",
    "Größe naïve café déjà Ångström İstanbul ǅ ſ 'ſ ﬁne Tiếng Việt e\u0301 a\u0323\u0307\u0323",
    "Съешь ещё этих булок Ελληνικά κείμενο שלום עולם مرحبا بالعالم ٣٤٥",
    "你好，世界。 今天天气很好 こんにちは カタカナ ｶﾞ 한글 안녕하세요 \u1112\u1161\u11ab",
    "नमस्ते दुनिया क़ \u0958 สวัสดีครับ தமிழ் ½ ² Ⅷ ① １２３ ™ \u212b \ufdfa",
    "🙂 👩‍👩‍👧‍👦 🇩🇪 👍🏽 ❤️ 𝔘𝔫𝔦 ▁ ▁▁ Ġ \U0010ffff \ufffd \ufeff <0x41>",
    'def f(x): return {"a": [1, 22, 333333]} // i++; x->y != z && #include <map> https://a.b/?q=1',
)
WORDS = [word for line in PROSE for word in line.split(" ")]
SPACES = [*"\t\n\r\v\f\x00\x1c\x85\xa0\u1680\u180e\u2003\u200b\u2028\u202f\u3000", "\r\n", "\n\n"]
# Blocks that Unicode 9 had settled: the reference normalizes by that version.
BLOCKS = [
    (0x20, 0x7F),
    (0x80, 0x530),
    (0x900, 0x980),
    (0x1100, 0x1200),
    (0x1E00, 0x20C0),
    (0x3000, 0x3100),
    (0x4E00, 0x9FD0),
    (0xAC00, 0xD7A4),
    (0xFF00, 0xFFF0),
    (0x1F300, 0x1F650),
]
# Where Kimi's pattern cuts: at changes of case, and around Han but not the signs that go with it.
CASES = ["HTTPServer", "camelCase'LL", "ǅʰA", "々〆〇", "漢\u0301字a", "ー、。", "𠀀⺀"]
LONG_RUNS = [unit * 100_000 for unit in ("A", " ", "\n")] + [" " * 100_000 + "x"]


def varied_texts(count, markers, seed=0):
    rng = random.Random(seed)
    makers = [
        lambda: " ".join(rng.choices(WORDS, k=rng.randint(1, 4))),
        lambda: rng.choice(WORDS),
        lambda: " " * rng.randint(1, 5),
        lambda: rng.choice(SPACES) * rng.randint(1, 2),
        lambda: str(rng.randrange(10 ** rng.randint(1, 9))),
        lambda: "".join(map(chr, rng.choices(range(*rng.choice(BLOCKS)), k=rng.randint(1, 4)))),
        lambda: rng.choice(markers)[: rng.choice([None, None, None, -1])],
    ]
    return ["".join(rng.choice(makers)() for _ in range(rng.randrange(8))) for _ in range(count)]
