"""Tries a real set-up in a throwaway chat: plants details, compacts twice, and asks for them back."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from .api import HostError
from .bundle import FUNCTION_ID
from .page import Chat, Reply
from .sample import as_messages, work_chat

TURN_TOKENS = 260
TURNS_PER_HALF = 4
REPLY_TOKENS = 400


@dataclass(frozen=True)
class Detail:
    kind: str
    planted: str
    question: str
    answer: str

    def is_in(self, text: str) -> bool:
        """Not as part of a longer number."""
        return bool(re.search(rf"(?<!\d){re.escape(self.answer)}(?!\d)", text, re.IGNORECASE))


DETAILS = (
    Detail("file name", "The importer is in stock_sync_v7.py.", "Which file holds the importer?", "stock_sync_v7"),
    Detail("constraint", "Uploads must never exceed 37 MB.", "What is the size limit for uploads?", "37"),
    Detail("open question", "Shipping to Norway is undecided.", "Where is shipping still undecided?", "Norway"),
    Detail("replaced decision", "We will host the shop in Frankfurt.", "Where will we host the shop?", "Dublin"),
)  # fmt: skip
REPLACEMENT = "Change of plan: we will host the shop in Dublin, not Frankfurt."


@dataclass
class Findings:
    steps: list[tuple[str, Reply]] = field(default_factory=list)
    in_summary: dict[str, bool] = field(default_factory=dict)
    in_answer: dict[str, bool] = field(default_factory=dict)


def ensure_filter_is_on(chat: Chat) -> None:
    """Without it, a command would go to the model as a question."""
    api = chat.tab.api
    function = api.function(FUNCTION_ID)
    attached = ((api.models()[chat.model].get("info") or {}).get("meta") or {}).get("filterIds") or []
    if not function or not function["is_active"] or not (function["is_global"] or FUNCTION_ID in attached):
        raise HostError(f"Context Compactor is not on for {chat.model}. Run `compactor install` first.")


def plant_details(chat: Chat) -> None:
    exchanges = work_chat(TURNS_PER_HALF + 1, seed=7, tokens_in=60, tokens_out=TURN_TOKENS - 60)
    # Not in the first message, which is always quoted.
    for exchange, detail in zip(exchanges[1:], reversed(DETAILS), strict=True):
        exchange.question += f" {detail.planted}"
    chat.load(as_messages(exchanges), "Context Compactor check")


def estimated_cost(context: str) -> int:
    """An upper bound in tokens: every call reading the chat as it is now, plus its own growth."""
    calls = TURNS_PER_HALF + len(DETAILS) + 3
    return calls * (figure(context, "In use") + TURNS_PER_HALF * TURN_TOKENS + REPLY_TOKENS)


def figure(context: str, name: str) -> int:
    if not (match := re.search(rf"\*\*{name}:\*\* ([\d,]+)", context)):
        raise HostError(f"/context gave no figure for “{name}”. It said: {context[:200]}")
    return int(match[1].replace(",", ""))


def run_check(chat: Chat, announce: Callable[[str], None]) -> Findings:
    findings = Findings()

    def step(name: str, text: str) -> Reply:
        announce(name)
        findings.steps.append((name, chat.send(text, params={"max_tokens": REPLY_TOKENS})))
        return findings.steps[-1][1]

    step("first compaction", "/compact now")
    for number, exchange in enumerate(work_chat(TURNS_PER_HALF, seed=8, tokens_in=200), start=1):
        step(f"turn {number}", f"{REPLACEMENT * (number == 1)} {exchange.question} Reply in one sentence.".strip())
    step("second compaction", "/compact now")
    summary = chat.send("/context show").text.partition("**Summary**")[2]
    leaf = chat.leaf
    for detail in DETAILS:
        chat.leaf = leaf  # each on its own branch, so that no answer helps the next
        answer = step(f"ask for the {detail.kind}", f"{detail.question} Reply in one sentence.").text
        findings.in_summary[detail.kind] = detail.is_in(summary)
        findings.in_answer[detail.kind] = detail.is_in(answer)
    return findings
