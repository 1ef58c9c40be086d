"""Keeps background model calls few, and out of the way of users' turns."""

import asyncio
import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple, TypeVar

MAX_BACKGROUND_CALLS = 16

Result = TypeVar("Result")


class Slot(NamedTuple):
    """A runtime on which a background call would hold up or break a user's turn."""

    runtime: str
    hang_up_seconds: float
    """How long it may take to notice that we have hung up on a call."""


class Traffic:
    def __init__(self) -> None:
        self._calls = asyncio.Semaphore(MAX_BACKGROUND_CALLS)
        self._turns: Counter[Slot] = Counter()
        self._queues: defaultdict[Slot, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._idle: defaultdict[Slot, asyncio.Event] = defaultdict(asyncio.Event)
        self._running: dict[Slot, asyncio.Task[Any]] = {}
        self._free_at: dict[Slot, float] = {}

    async def begin_turn(self, slot: Slot) -> None:
        self._turns[slot] += 1
        self._idle[slot].clear()
        if call := self._running.get(slot):
            self._hang_up(slot, call)
            await asyncio.wait([call])
        await self._until_free(slot)

    def end_turn(self, slot: Slot) -> None:
        self._turns[slot] -= 1
        if not self._turns[slot]:
            self._idle[slot].set()

    async def in_background(self, slot: Slot | None, make_call: Callable[[], Coroutine[Any, Any, Result]]) -> Result:
        if slot is None:
            async with self._calls:
                return await make_call()
        async with self._queues[slot]:
            while True:
                await self._until_free(slot)
                while self._turns[slot]:
                    await self._idle[slot].wait()
                call: asyncio.Task[Result] = asyncio.create_task(make_call())
                self._running[slot] = call
                try:
                    await asyncio.wait([call])
                finally:
                    self._hang_up(slot, call)
                    del self._running[slot]
                with contextlib.suppress(asyncio.CancelledError):  # a turn came: try again after it
                    return call.result()

    def _hang_up(self, slot: Slot, call: asyncio.Task[Any]) -> None:
        if call.cancel():
            self._free_at[slot] = time.monotonic() + slot.hang_up_seconds

    async def _until_free(self, slot: Slot) -> None:
        await asyncio.sleep(max(0, self._free_at.get(slot, 0) - time.monotonic()))


TRAFFIC = Traffic()
