"""What we store with a chat. All of it is a cache: without it, the same chat still gives a request that fits."""

import hmac
import json
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from .log import CompactOrder, Log

MAX_STATE_CHARS = 1_000_000
MAX_CHECKPOINTS = 48
MAX_MODELS = 16
MAX_NOTICES = 32


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True)


class Anchor(Stored):
    """A claim about the first `at` entries, which holds only while none of them is edited or deleted."""

    at: NonNegativeInt = 0
    address: str = ""

    @classmethod
    def of(cls, log: Log, at: int) -> Self:
        return cls(at=at, address=address_of(log, at, "anchor"))

    def holds(self, log: Log) -> bool:
        return self.at <= len(log) and self.address == address_of(log, self.at, "anchor")


class Clip(Stored):
    """What stays of one oversized message."""

    chars: NonNegativeInt
    images: NonNegativeInt


class Layout(Stored):
    """Which parts of the log a request shows. The default shows all of it."""

    head: NonNegativeInt = 0
    """Entries before this stay, ahead of the record."""
    cut: NonNegativeInt = 0
    """Entries from `head` up to this give way to the record."""
    masked: NonNegativeInt = 0
    """Tool output and reasoning before this are masked."""
    images: NonNegativeInt = 0
    """Images before this are masked."""
    blobs: NonNegativeInt = 0
    """Images that were pasted as base64 text before this are masked."""
    unsigned: NonNegativeInt = 0
    """Signed thinking before this predates an edit."""
    clips: dict[NonNegativeInt, Clip] = {}
    system_chars: NonNegativeInt | None = None
    """Set only when the system prompt itself can't fit."""
    is_bare: bool = False
    """Whether the record had to go too."""
    notes: tuple[str, ...] = ()
    """The addresses of the notes in the record."""

    @property
    def anything_hidden(self) -> bool:
        return bool(self.cut or self.masked or self.images or self.blobs or self.clips)

    @property
    def reach(self) -> int:
        """How many entries this layout says anything about."""
        return max(self.cut, self.masked, self.images, self.blobs, self.unsigned, *(at + 1 for at in self.clips))

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Checkpoint(Stored):
    """A compaction's choice, which stands until the next one and so keeps the provider's prompt cache."""

    model: str
    window: PositiveInt
    layout: Layout
    anchor: Anchor
    order: str = ""
    """The address of the last /compact that it honours."""
    turn: NonNegativeInt
    before: NonNegativeInt
    after: NonNegativeInt

    def holds(self, log: Log) -> bool:
        layout = self.layout
        return (
            self.anchor.holds(log)
            and self.order in ("", *(order_address(log, order) for order in log.orders))
            and layout.reach <= self.anchor.at
            and layout.head <= layout.cut
            and log.can_cut_at(layout.cut)
            and log.can_cut_at(layout.head)
        )


class SealedNote(Stored):
    start: NonNegativeInt
    end: PositiveInt
    address: str
    sealed: str


class Gauge(Stored):
    """The provider's count of a request, over ours."""

    counter: str
    tokens: PositiveInt
    ratio: float = Field(ge=0.1, le=8)
    start: NonNegativeInt
    ends: tuple[Anchor, ...]
    """How far the measured request reached: with its last turn, and without it for when that is regenerated."""


class Limit(Stored):
    """A window learned from an overflow error."""

    tokens: PositiveInt
    instead_of: PositiveInt
    """What the other sources said at the time. When that changes, the lesson lapses."""
    is_stated: bool


class ModelFacts(Stored):
    gauge: Gauge | None = None
    limit: Limit | None = None
    allocated: PositiveInt | None = None
    """The window that Ollama gave this model, which it reports only while the model is loaded."""


class State(Stored):
    version: Literal[1] = 1
    notes: tuple[SealedNote, ...] = ()
    checkpoints: tuple[Checkpoint, ...] = ()
    models: dict[str, ModelFacts] = {}
    told: tuple[str, ...] = ()
    """Keys of the notices that are shown once in a chat."""

    @classmethod
    def read(cls, stored: Any) -> "State":
        """Missing, damaged, oversized and newer state all read as empty."""
        try:
            return cls.model_validate(stored) if len(json.dumps(stored)) <= MAX_STATE_CHARS else cls()
        except ValidationError:
            return cls()

    def facts(self, model: str) -> ModelFacts:
        return self.models.get(model) or ModelFacts()

    def with_facts(self, model: str, facts: dict[str, Any]) -> "State":
        others = [(name, known) for name, known in self.models.items() if name != model][1 - MAX_MODELS :]
        updated = self.facts(model).model_copy(update=facts)
        return self.model_copy(update={"models": {**dict(others), model: updated}})

    def with_checkpoint(self, checkpoint: Checkpoint) -> "State":
        # Tool rounds can compact many times in one turn; only the last of those is of further use.
        others = [
            other
            for other in self.checkpoints
            if (other.model, other.turn, other.order) != (checkpoint.model, checkpoint.turn, checkpoint.order)
            or other.anchor.at < checkpoint.anchor.at
        ]
        return self.model_copy(update={"checkpoints": (*others, checkpoint)[-MAX_CHECKPOINTS:]})

    def with_told(self, keys: list[str]) -> "State":
        return self.model_copy(update={"told": (*self.told, *keys)[-MAX_NOTICES:]})


def derived_key(log: Log, end: int, purpose: str) -> bytes:
    return hmac.digest(log.digest(end), purpose.encode(errors="surrogatepass"), "sha256")


def address_of(log: Log, end: int, purpose: str) -> str:
    return derived_key(log, end, f"address:{purpose}")[:12].hex()


def order_address(log: Log, order: CompactOrder) -> str:
    return address_of(log, order.at, f"order:{order.focus}")
