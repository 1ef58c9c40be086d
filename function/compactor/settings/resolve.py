"""Layers the admin's valves, a model's overrides and the user's valves into typed settings."""

import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from .parsers import (
    Amount,
    ModelChoice,
    parse_amount,
    parse_count,
    parse_duration,
    parse_mode,
    parse_model_choice,
    parse_names,
    parse_override,
    parse_positive_amount,
    parse_switch,
    parse_tokenizer_mapping,
    parse_window,
)

MAX_INSTRUCTION_CHARS = 1_000


@dataclass(frozen=True)
class Problem:
    """A valve whose value was set aside."""

    valve: str
    value: str
    cause: str
    is_personal: bool = False

    @property
    def key(self) -> str:
        """Changes with the value, so that each wrong value is reported once."""
        return f"valve:{self.valve}:{zlib.crc32(str(self).encode(errors='replace'))}"

    def __str__(self) -> str:
        owner = "Your valve" if self.is_personal else "The admin valve"
        return f"{owner} {self.valve} is ignored: “{self.value[:60]}”: {self.cause}"


@dataclass(frozen=True)
class Settings:
    """The valves of the same names. None means auto."""

    mode: str = "auto"
    show_status: bool = True
    context_window: int | None = None
    compact_at: Amount | None = None
    reserve_output: Amount | None = None
    reserve_growth: Amount | None = None
    reserve_margin: Amount | None = None
    tokenizer_mapping: tuple[tuple[str, str], ...] = ()
    grow_by: Amount | None = None
    max_turns: int = 0
    max_messages: int = 0
    min_gain: Amount | None = None
    min_turns: int = 1
    keep_first: int = 0
    keep_recent: Amount | None = None
    keep_images: int = 2
    tool_output_budget: Amount | None = None
    protected_tools: tuple[str, ...] = ()
    file_references: int = 8
    enable_llm_summary: bool = True
    summarizer_model: ModelChoice = field(default_factory=ModelChoice)
    summary_budget: Amount | None = None
    summary_instructions: str = ""
    summarizer_chunk: Amount | None = None
    summarizer_concurrency: int = 3
    summarizer_timeout: float = 600
    warm_cache: bool | None = None
    recall_budget: Amount | None = None
    problems: tuple[Problem, ...] = ()


def _parse_instructions(text: str) -> str:
    if len(text) > MAX_INSTRUCTION_CHARS:
        raise ValueError(f"it is longer than {MAX_INSTRUCTION_CHARS:,} characters")
    return text


def _parse_optional_limit(text: str) -> Amount | None:
    amount = parse_amount(text)
    return amount if amount.value else None


PARSERS: dict[str, Callable[[str], Any]] = {
    "mode": parse_mode,
    "context_window": parse_window,
    "tokenizer_mapping": parse_tokenizer_mapping,
    "protected_tools": parse_names,
    "summarizer_model": parse_model_choice,
    "summary_instructions": _parse_instructions,
    "summarizer_timeout": parse_duration,
    **dict.fromkeys(("show_status", "enable_llm_summary", "warm_cache"), parse_switch),
    **dict.fromkeys(("compact_at", "summary_budget", "summarizer_chunk"), parse_positive_amount),
    **dict.fromkeys(("grow_by", "tool_output_budget"), _parse_optional_limit),
    **dict.fromkeys(("reserve_output", "reserve_growth", "reserve_margin"), parse_amount),
    **dict.fromkeys(("min_gain", "keep_recent", "recall_budget"), parse_amount),
    **dict.fromkeys(("max_turns", "max_messages", "min_turns", "summarizer_concurrency"), parse_count),
    **dict.fromkeys(("keep_first", "keep_images", "file_references"), parse_count),
}


def matches_any(names: Iterable[str], pattern: str) -> bool:
    """An Ollama id also matches without its `:latest`."""
    folded = [name.casefold() for name in names]
    return any(fnmatchcase(name, pattern) or fnmatchcase(name.removesuffix(":latest"), pattern) for name in folded)


def resolve_settings(admin: Mapping[str, Any], personal: Mapping[str, Any], model_ids: Iterable[str]) -> Settings:
    """A wrong value never raises: the layer below it stands, and the settings carry the problem."""
    overrides, problems = _overrides_for(admin.get("model_overrides", ""), tuple(model_ids))
    values: dict[str, Any] = {}
    for layer in (admin, overrides, personal):
        for name in filter(PARSERS.__contains__, layer):
            text = str(layer[name]).strip()
            if text.casefold() == "auto":
                values.pop(name, None)
            elif text.casefold() not in ("", "default"):
                try:
                    values[name] = PARSERS[name](text)
                except ValueError as cause:
                    problems.append(Problem(name, text, str(cause), is_personal=layer is personal))
    return Settings(**values, problems=tuple(problems))


def _overrides_for(text: str, model_ids: tuple[str, ...]) -> tuple[dict[str, str], list[Problem]]:
    overrides: dict[str, str] = {}
    problems = []
    for line in filter(str.strip, re.split(r"[;\n]", text)):
        try:
            pattern, values = parse_override(line)
        except ValueError as cause:
            problems.append(Problem("model_overrides", line.strip(), str(cause)))
            continue
        unknown = [name for name in values if name not in PARSERS]
        problems += [Problem("model_overrides", name, "no such valve can be set for a model") for name in unknown]
        if matches_any(model_ids, pattern):
            overrides |= values
    return overrides, problems
