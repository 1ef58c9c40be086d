"""Counts tokens for a model whose tokenizer we may not have. Counts err high; reported usage corrects them."""

import math
import string
from collections.abc import Callable
from dataclasses import dataclass

from .cache import BoundedCache
from .messages import Message, calls_of, media_of, reasoning_of, text_of

IMAGE_TOKENS = 1_200
MESSAGE_TOKENS = 6  # the role and separators that a chat template adds
CALL_TOKENS = 20
SLICE_CHARS = 8_192  # short slices free the GIL often, and keep tiktoken linear on text without spaces
MAX_TOKENISED_CHARS = 4_000_000

# One letter for each kind of UTF-8 byte, so that bytes.count can measure a text at C speed.
BYTE_KINDS = {
    "v": b"aeiouy",
    "c": b"bcdfghjklmnpqrstvwxz",
    "C": string.ascii_uppercase.encode(),
    "0": string.digits.encode(),
    " ": b" \t",
    "n": b"\r\n",
    "_": bytes(range(0x80, 0xC2)),  # continues a character
    "2": bytes(range(0xC2, 0xE0)),  # starts an accented, Greek, Cyrillic, Hebrew or Arabic letter
    "i": b"\xe0",  # Indic or Thai
    "3": bytes(range(0xE1, 0xF0)),  # Chinese, Japanese, Korean
    "4": bytes(range(0xF0, 0x100)),  # emoji
}
KIND_OF_BYTE = bytes(
    ord(next((kind for kind, members in BYTE_KINDS.items() if byte in members), ".")) for byte in range(256)
)
# Tokens for each run of kinds. They are upper bounds for SmolLM2's small vocabulary, the most wasteful that we
# have measured, over prose in 23 languages, code, JSON, logs and base64.
PRICES_ALONE = {"v": 0.24, "c": 0.24, "C": 0.56, "0": 1.05, ".": 0.5, " ": 0.07, "n": 0.5, "ccc": 1.3}
PRICES_ALONE |= {"2": 1.15, "i": 2.0, "3": 2.9, "4": 3.1, "0v": 1.5, "0c": 1.5, "0C": 1.5, " 0": 1.5}
PRICES_OVER_TIKTOKEN = {"00": 1.2, ".": 0.07, "2": 0.38, "i": 0.9, "3": 1.0, "4": 0.65}
ENGLISH_MARKS = (b"th", b"wh", b"ing", b" you", b" and ", b" of ", b" to ")
LETTERS_PER_ENGLISH_MARK = 28

_counts: BoundedCache[int] = BoundedCache(60_000)


@dataclass(frozen=True)
class TokenCounter:
    name: str = "estimate"
    tokenise: Callable[[str], int] | None = None
    is_exact: bool = False
    """Whether `tokenise` is the model's own tokenizer."""

    def text(self, text: str) -> int:
        key = hash((self.name, self.is_exact, text))
        if (count := _counts.get(key)) is None:
            starts = range(0, len(text), SLICE_CHARS)
            count = math.ceil(sum(self._slice(text[at : at + SLICE_CHARS], at) for at in starts))
            _counts.put(key, count)
        return count

    def message(self, message: Message) -> int:
        count = MESSAGE_TOKENS + self.text(text_of(message)) + IMAGE_TOKENS * len(media_of(message))
        if message.get("role") == "tool":
            count += CALL_TOKENS
        elif message.get("role") == "assistant":
            count += self.text(reasoning_of(message))
            count += sum(CALL_TOKENS + self.text(" ".join(call)) for call in calls_of(message))
        return count

    def _slice(self, text: str, offset: int) -> float:
        if self.tokenise is None or offset > MAX_TOKENISED_CHARS:
            return _priced(text, PRICES_ALONE, foreign_letter=0.24)
        if self.is_exact:
            return self.tokenise(text)
        return 1.1 * self.tokenise(text) + _priced(text, PRICES_OVER_TIKTOKEN, foreign_letter=0.11)


# Sizes what we write into a prompt, which must not change when a vocabulary finishes loading.
ESTIMATE = TokenCounter()


def _priced(text: str, prices: dict[str, float], *, foreign_letter: float) -> float:
    data = text.encode(errors="replace")
    kinds = data.translate(KIND_OF_BYTE)
    english_letters = LETTERS_PER_ENGLISH_MARK * sum(map(data.count, ENGLISH_MARKS))
    foreign_letters = max(0, kinds.count(b"v") + kinds.count(b"c") - english_letters)
    return foreign_letter * foreign_letters + sum(kinds.count(run.encode()) * price for run, price in prices.items())
