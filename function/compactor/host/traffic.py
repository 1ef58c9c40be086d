"""Keeps background model calls few, and out of the way of users' turns."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

MAX_BACKGROUND_CALLS = 16
PLACE_SECONDS = 30  # a slower call goes on, but gives up its place: a few that hang must not stall every chat
FIRST_PATIENCE_SECONDS = 2
LONGEST_PATIENCE_SECONDS = 240

Result = TypeVar("Result")


class Slot:
    """A runtime on which a background call would hold up or break a user's turn."""

    def __init__(self, hang_up_seconds: float) -> None:
        self._hang_up_seconds = hang_up_seconds  # how long it may take to notice that we have hung up
        self._queue = asyncio.Lock()
        self._idle = asyncio.Event()
        self._turns = 0
        self._running: asyncio.Task[Any] | None = None
        self._free_at = self._last_turn_at = self._patience = 0.0

    async def begin_turn(self) -> None:
        self._turns += 1
        self._idle.clear()
        if call := self._running:
            self._hang_up(call)
            await asyncio.wait([call])
        await asyncio.sleep(max(0, self._free_at - time.monotonic()))

    def end_turn(self) -> None:
        self._turns -= 1
        self._last_turn_at = time.monotonic()
        if not self._turns:
            self._idle.set()

    async def between_turns(self, make_call: Callable[[], Coroutine[Any, Any, Result]]) -> Result:
        async with self._queue:
            while True:
                await self._until_quiet()
                call: asyncio.Task[Result] = asyncio.create_task(make_call())
                self._running = call
                try:
                    await asyncio.wait([call])
                finally:
                    self._hang_up(call)
                    self._running = None
                with contextlib.suppress(asyncio.CancelledError):  # a turn came: try again after it
                    result = call.result()
                    self._patience = 0
                    return result

    def _hang_up(self, call: asyncio.Task[Any]) -> None:
        if not call.cancelling() and call.cancel():
            self._free_at = time.monotonic() + self._hang_up_seconds
            # A broken-off call still costs the turn some cache, so the next one waits for a longer lull.
            self._patience = min(max(FIRST_PATIENCE_SECONDS, self._patience * 3), LONGEST_PATIENCE_SECONDS)

    async def _until_quiet(self) -> None:
        while True:
            left = max(self._free_at, self._last_turn_at + self._patience) - time.monotonic()
            if not self._turns and left <= 0:
                return
            await (self._idle.wait() if self._turns else asyncio.sleep(left))


_background_calls = asyncio.Semaphore(MAX_BACKGROUND_CALLS)


@functools.cache
def slot_of(runtime: str, hang_up_seconds: float) -> Slot:
    return Slot(hang_up_seconds)


async def call_in_background(slot: Slot | None, make_call: Callable[[], Coroutine[Any, Any, Result]]) -> Result:
    if slot:
        return await slot.between_turns(make_call)
    async with contextlib.AsyncExitStack() as stack:
        async with _background_calls:
            call = asyncio.create_task(make_call())
            stack.callback(call.cancel)
            await asyncio.wait([call], timeout=PLACE_SECONDS)
        return await call
