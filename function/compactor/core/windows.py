"""Chooses the window from what is known about a model, and reads the limit out of an overflow error."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from .state import Limit

OLLAMA_GUESS = 4_096
HOSTED_GUESS = 128_000
SMALLEST_HOSTED_WINDOW = 8_000
SMALLEST_WINDOW = 512

LISTING_FIELDS = (
    ("meta", "n_ctx"),  # llama.cpp
    ("max_model_len",),  # vLLM, SGLang
    ("top_provider", "context_length"),  # OpenRouter
    ("context_length",),  # OpenRouter, Together, xAI
    ("max_input_tokens",),  # LiteLLM
    ("context_window",),  # Groq
    ("max_context_length",),  # Mistral
)
# Input limits of hosted families whose listings give none. The first match wins.
FAMILIES = (
    (r"gpt-5[\w.]*-chat|gpt-4o|gpt-4-turbo", 128_000),
    (r"gpt-5\.4-(mini|nano)", 272_000),
    (r"gpt-(5\.[4-9]|6)", 922_000),
    (r"gpt-5", 272_000),
    (r"gpt-4\.1", 1_047_576),
    (r"(^|[/.])o[34]\b", 200_000),
    (r"claude-(opus|sonnet)-(4[.-][6-9]\b|[5-9])", 1_000_000),
    (r"claude", 200_000),
    (r"gemini-(2\.5|[34])", 1_048_576),
    (r"grok-4\.[5-7]", 500_000),
    (r"grok-4\.3|deepseek-v4|glm-5\.[2-9]|minimax-m3|kimi-k3", 1_000_000),
    (r"qwen3\.[5-9]-plus|qwen3\.[7-9]-max", 991_808),
    (r"kimi-k2\.[5-9]", 262_144),
    (r"glm-(4\.7|5)|minimax-m2", 200_000),
)
# Each has the limit as its one group.
STATED_LIMITS = (
    r"maximum (?:context|prompt) length is #",  # OpenAI, OpenRouter, vLLM, DeepSeek, xAI
    r"maximum (?:allowed |context )length (?:of |\()#",  # SGLang
    r"context (?:size|length) \(#",  # llama.cpp, older SGLang
    r"n_ctx\W{1,4}#",  # llama.cpp, LM Studio
    r"configured limit of #",  # OpenAI
    r"prompt is too long: [\d,]+ tokens > #",  # Anthropic
    r"exceed context limit: [\d,]+ \+ [\d,]+ > #",  # Anthropic
    r"maximum number of tokens allowed \(?#",  # Gemini
    r"context length of only #",  # LM Studio
    r"model with # maximum context length",  # Mistral
    r"max_new_tokens`? must be <= #",  # Together
    r"request too large.{0,300}?\(tpm\): limit #",  # Groq's plan cap; its plain rate limit is worded otherwise
)
UNSTATED_LIMIT = re.compile(
    r"context_length_exceeded|contextwindowexceeded|exceeds? the (available )?context|exceed_context_size"
    r"|reduce the length of the messages|input is too long|prompt is too long"
)


@dataclass(frozen=True)
class Window:
    tokens: int
    source: str
    is_guess: bool = False


def listed_window(listing: Mapping[str, Any]) -> int | None:
    for path in LISTING_FIELDS:
        value: Any = listing
        for key in path:
            value = value.get(key) if isinstance(value, Mapping) else None
        if tokens := as_tokens(value):
            return tokens
    return None


def window_by_name(model_id: str) -> Window:
    for pattern, tokens in FAMILIES:
        if re.search(pattern, model_id.casefold()):
            return Window(tokens, "a table of hosted model families")
    return Window(HOSTED_GUESS, "a guess: nothing reports this model's window", is_guess=True)


def corrected(window: Window, limits: Iterable[Limit | None]) -> Window:
    in_force = [limit for limit in limits if limit and limit.instead_of == window.tokens]
    if not in_force:
        return window
    limit = min(in_force, key=lambda limit: limit.tokens)
    if limit.is_stated:
        return Window(limit.tokens, "the provider's overflow error")
    return Window(limit.tokens, "a cautious guess after an overflow error", is_guess=True)


def learn_limit(error: str, *, found: int, used: int, sent: int, accepted: int) -> Limit | None:
    """`found` is the window before any lesson, and `used` the one in force when a request of size `sent` failed.

    `accepted` is the size of the last request that went through, or 0.
    """
    error = error[:4_000].casefold()
    matches = (re.search(pattern.replace("#", r"(\d[\d,]{2,12})"), error) for pattern in STATED_LIMITS)
    stated = next((int(match[1].replace(",", "")) for match in matches if match), None)
    if stated is None and not UNSTATED_LIMIT.search(error):
        return None
    if stated is not None and stated < used:
        return Limit(tokens=max(stated, SMALLEST_WINDOW), instead_of=found, is_stated=True)
    if stated is not None:  # the window was right, so our count was wrong
        tokens = min(used, sent) * 2 // 3
    else:
        tokens = max(accepted, SMALLEST_HOSTED_WINDOW)
        tokens = tokens if tokens < sent else sent // 2
    return Limit(tokens=max(min(tokens, used), SMALLEST_WINDOW), instead_of=found, is_stated=False)


def as_tokens(value: Any) -> int | None:
    """A positive whole number from a field that others fill, where -1, null and text all occur."""
    text = str(value).removesuffix(".0")
    return int(text) or None if text.isascii() and text.isdigit() and len(text) < 12 else None
