"""Reads and lowers the reply allowance, wherever a request keeps it."""

from typing import Any

from .windows import as_tokens

REPLY_LIMITS = ("max_tokens", "max_completion_tokens", "num_predict")


def reply_limit(body: dict[str, Any]) -> int | None:
    limits = (as_tokens(params.get(key)) for params in (body, options_of(body)) for key in REPLY_LIMITS)
    return max(filter(None, limits), default=None)


def with_reply_limit(body: dict[str, Any], tokens: int) -> dict[str, Any]:
    def lowered(params: dict[str, Any]) -> dict[str, Any]:
        return params | {key: tokens for key in REPLY_LIMITS if (as_tokens(params.get(key)) or 0) > tokens}

    return lowered(body) | ({"options": lowered(options_of(body))} if options_of(body) else {})


def options_of(body: dict[str, Any]) -> dict[str, Any]:
    """Where the host keeps an Ollama request's parameters."""
    options = body.get("options")
    return options if isinstance(options, dict) else {}
