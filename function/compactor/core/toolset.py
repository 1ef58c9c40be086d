"""Caps tool schemas that crowd the window, the same way at every turn so that the prompt cache survives."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from .messages import as_text
from .quoting import SENTENCE_END
from .tokens import ESTIMATE, TokenCounter

Tool = dict[str, Any]

CROWDING_SHARE = 0.7  # of the ceiling: schemas past this are capped...
CAPPED_SHARE = 0.3  # ...down to this
OVERFLOWING_SHARE = 0.8  # past this, even tools that someone chose must give way
TOOL_PREAMBLE_TOKENS = 120  # chat templates explain how to call tools


@dataclass(frozen=True)
class Toolset:
    tools: tuple[Tool, ...] = ()
    is_shortened: bool = False
    withheld: tuple[str, ...] = ()


def tool_name(tool: Tool) -> str:
    function = tool.get("function")
    return as_text((function if isinstance(function, dict) else tool).get("name"))


def tool_tokens(tools: Collection[Tool], counter: TokenCounter = ESTIMATE) -> int:
    return sum(counter.text(as_text(tool)) + 4 for tool in tools) + (TOOL_PREAMBLE_TOKENS if tools else 0)


def cap_tools(
    tools: list[Tool], ceiling: int, *, built_in: Collection[str], used: Collection[str], are_callers_own: bool
) -> Toolset:
    if tool_tokens(tools) <= ceiling * (OVERFLOWING_SHARE if are_callers_own else CROWDING_SHARE):
        return Toolset(tuple(tools))
    short = [_with_short_descriptions(tool) for tool in tools]

    def is_spare(tool: Tool) -> bool:
        return tool_name(tool) in built_in and tool_name(tool) not in used

    kept: set[str] = set()
    total = TOOL_PREAMBLE_TOKENS
    for tool in sorted(short, key=lambda tool: (tool_name(tool) not in used, is_spare(tool))):
        total += tool_tokens([tool]) - TOOL_PREAMBLE_TOKENS
        if total > ceiling * (CAPPED_SHARE if is_spare(tool) else OVERFLOWING_SHARE):
            break
        kept.add(tool_name(tool))
    return Toolset(
        tuple(tool for tool in short if tool_name(tool) in kept),
        is_shortened=True,
        withheld=tuple(name for name in map(tool_name, tools) if name not in kept),
    )


def with_tools(body: dict[str, Any], tools: list[Tool]) -> dict[str, Any]:
    """Providers refuse an empty list of tools, and a tool choice without one."""
    rest = {key: value for key, value in body.items() if tools or key not in ("tools", "tool_choice")}
    return {**rest, "tools": tools} if tools else rest


def _with_short_descriptions(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    return {
        key: SENTENCE_END.split(value.strip()[:160])[0]
        if key == "description" and isinstance(value, str)
        else _with_short_descriptions(value)
        for key, value in schema.items()
    }
