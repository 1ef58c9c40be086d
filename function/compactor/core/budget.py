"""Shares out the window: trigger = window - reply - growth - margin."""

from dataclasses import dataclass
from itertools import pairwise

from ..settings.parsers import Amount
from ..settings.resolve import Settings
from .log import Log

TURNS_THAT_PREDICT_GROWTH = 4


@dataclass(frozen=True)
class Budget:
    window: int
    reply: int
    growth: int
    margin: int
    trigger: int
    recall: int
    notes: int

    @property
    def ceiling(self) -> int:
        """No request goes past this, whatever the valves say."""
        return self.window - self.reply - self.margin

    def reply_room(self, request: int) -> int:
        return self.window - self.margin - request


def make_budget(window: int, settings: Settings, log: Log, max_tokens: int | None) -> Budget:
    def within(amount: Amount | None, *, auto: int, most: int) -> int:
        return min(auto if amount is None else amount.of(window), most)

    # A long chat keeps half the window however large a reply is asked for; the reply then gets what is left.
    reply = within(settings.reserve_output, auto=max_tokens or min(window // 8, 16_000), most=window // 2)
    margin = within(settings.reserve_margin, auto=window * 3 // 100, most=window // 5)
    ceiling = window - reply - margin
    recall = within(settings.recall_budget, auto=min(window // 7, max(1_200, window // 32), 4_000), most=ceiling // 4)
    # Passages take what room there is, and near the trigger more of the chat is in the prompt anyway.
    expected_growth = min(max(recall * 2 // 5, _largest_recent_turn(log)), ceiling // 6)
    growth = within(settings.reserve_growth, auto=expected_growth, most=ceiling // 2)
    trigger = within(settings.compact_at, auto=ceiling - growth, most=ceiling)
    notes = within(settings.summary_budget, auto=min(window // 8, 4_000, trigger // 5), most=ceiling // 3)
    return Budget(window, reply, growth, margin, trigger, recall, notes)


def _largest_recent_turn(log: Log) -> int:
    starts = log.turn_starts[-TURNS_THAT_PREDICT_GROWTH - 1 :]
    return max((sum(entry.tokens for entry in log.entries[a:b]) for a, b in pairwise(starts)), default=0)
