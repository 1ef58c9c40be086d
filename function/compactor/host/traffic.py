"""Keeps background model calls few, and out of the way of users' turns."""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

MAX_BACKGROUND_CALLS = 16

Result = TypeVar("Result")


class Traffic:
    """A slot is a runtime that serves one prompt well at a time. Without one, a call only counts towards the limit."""

    def __init__(self) -> None:
        self._calls = asyncio.Semaphore(MAX_BACKGROUND_CALLS)
        self._turns: Counter[str] = Counter()
        self._queues: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._idle: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._running: dict[str, asyncio.Task[Any]] = {}

    async def begin_turn(self, slot: str) -> None:
        self._turns[slot] += 1
        self._idle[slot].clear()
        if call := self._running.get(slot):
            call.cancel()
            await asyncio.wait([call])

    def end_turn(self, slot: str) -> None:
        self._turns[slot] -= 1
        if not self._turns[slot]:
            self._idle[slot].set()

    async def in_background(self, slot: str | None, make_call: Callable[[], Coroutine[Any, Any, Result]]) -> Result:
        if slot is None:
            async with self._calls:
                return await make_call()
        async with self._queues[slot]:
            while True:
                while self._turns[slot]:
                    await self._idle[slot].wait()
                call: asyncio.Task[Result] = asyncio.create_task(make_call())
                self._running[slot] = call
                try:
                    await asyncio.wait([call])
                finally:
                    call.cancel()
                    del self._running[slot]
                with contextlib.suppress(asyncio.CancelledError):  # a turn came: try again after it
                    return call.result()


TRAFFIC = Traffic()
