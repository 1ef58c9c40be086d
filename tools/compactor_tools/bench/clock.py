"""Turns the provider's record of calls into modelled time and cost, on one accelerator that does a call at a time."""

from dataclasses import dataclass
from itertools import pairwise
from statistics import mean

from ..scripted.model import Call
from ..scripted.prompt import message_tokens
from .arena import Played, share_with_passages

PREFILL_PER_SECOND = 1_000
DECODE_PER_SECOND = 50
LONGEST_PAUSE_SECONDS = 30
CACHED_PRICE, OUTPUT_PRICE = 0.1, 4


@dataclass(frozen=True)
class Score:
    failed_turns: int
    added_seconds: float
    billed_tokens: float
    waits: list[float]
    """By turn: the longest wait for a first token, in any of its tool rounds."""
    prompts: list[int]
    """By turn: its largest request."""
    window_share: float
    last_exchange_kept: float
    with_passages: float


def seconds_of(call: Call) -> float:
    return _prefill_seconds(call) + (0 if call.refusal else call.output / DECODE_PER_SECOND)


def score(turns: list[Played], window: int) -> Score:
    calls = [call for turn in turns for call in turn.calls if not call.refusal]
    replies = [call for call in calls if call.kind == "chat"]
    # What any chat must pay: reading each user and tool message once, and writing the replies.
    unavoidable = sum(_new_tokens(turn) for turn in turns) / PREFILL_PER_SECOND
    unavoidable += sum(call.output for call in replies) / DECODE_PER_SECOND
    pairs = [(before, turn) for before, turn in pairwise(turns) if not before.error and not turn.error]
    return Score(
        failed_turns=sum(bool(turn.error) for turn in turns),
        added_seconds=sum(map(seconds_of, calls)) - unavoidable,
        billed_tokens=sum(c.prompt - c.cached + CACHED_PRICE * c.cached + OUTPUT_PRICE * c.output for c in calls),
        waits=_waits(turns),
        prompts=[max((call.prompt for call in turn.requests), default=0) for turn in turns],
        window_share=mean(call.prompt for call in replies) / window,
        last_exchange_kept=mean(_holds(turn.requests[0], before) for before, turn in pairs),
        with_passages=share_with_passages(turns),
    )


def _prefill_seconds(call: Call) -> float:
    return 0 if call.refusal else (call.prompt - call.cached) / PREFILL_PER_SECOND


def _waits(turns: list[Played]) -> list[float]:
    """Background work that outlasts the user's pause delays the next turn in full: giving way earns nothing here."""
    waits = []
    ahead = 0.0
    for turn in turns:
        longest = 0.0
        for call in turn.calls:
            if call.kind == "chat":
                longest, ahead = max(longest, ahead + _prefill_seconds(call)), 0
            else:
                ahead += seconds_of(call)
        waits.append(longest)
        ahead = max(0, ahead - LONGEST_PAUSE_SECONDS)
    return waits


def _new_tokens(turn: Played) -> int:
    texts = [("user", turn.exchange.question), *(("tool", text) for _, text in turn.exchange.reads)]
    answered = sum(not call.refusal for call in turn.requests)
    return sum(len(message_tokens({"role": role, "content": text})) for role, text in texts[:answered])


def _holds(request: Call, earlier: Played) -> bool:
    return earlier.exchange.question.strip() in request.text and earlier.exchange.answer.strip() in request.text
