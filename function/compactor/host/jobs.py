"""The work that goes on between a chat's turns, with a pause after failures."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from ..core.cache import BoundedCache
from ..core.log import Log
from ..core.state import Anchor
from .logs import log_fault

MAX_CHATS = 64  # a job holds its chat in memory; a chat that finds no place tries again after its next turn
PAUSE_SECONDS = (30, 120, 600, 3_600)  # after one failure in a row, two, ...


@dataclass(frozen=True, eq=False)
class Job:
    chat: str
    model: str
    reads: Anchor
    """The history that it may show to a summariser."""


@dataclass(frozen=True)
class Failures:
    count: int = 0
    cause: str = ""
    paused_until: float = 0


class Jobs:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()
        self._jobs: dict[Job, asyncio.Task[None]] = {}
        self._failures: BoundedCache[Failures] = BoundedCache(10_000)

    def spawn(self, work: Coroutine[Any, Any, None], *, debug: bool) -> asyncio.Task[None]:
        def finished(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                log_fault("working in the background", error, with_message=debug)

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(finished)
        return task

    def start(self, job: Job, work: Callable[[], Coroutine[Any, Any, None]], *, debug: bool) -> None:
        """Behind a job that is running, only the newest one waits."""
        for waiting in [other for other in self._jobs if (other.chat, other.model) == (job.chat, job.model)][1:]:
            self._jobs.pop(waiting).cancel()
        if len({job.chat, *(other.chat for other in self._jobs)}) <= MAX_CHATS:
            self._jobs[job] = self.spawn(work(), debug=debug)
            self._jobs[job].add_done_callback(lambda _: self._jobs.pop(job, None))

    def cancel(self, chat: str, *, unless_reading: Log | None = None) -> None:
        """Finished chunks are already stored. With a log, spares the jobs whose history is still on that branch."""
        for job in [job for job in self._jobs if job.chat == chat]:
            if unless_reading is None or not job.reads.holds(unless_reading):
                self._jobs.pop(job).cancel()

    def is_paused(self, chat: str, summariser: str) -> bool:
        failures = self._failures.get((chat, summariser))
        return failures is not None and time.monotonic() < failures.paused_until

    def last_failure(self, chat: str, summariser: str) -> str:
        return (self._failures.get((chat, summariser)) or Failures()).cause

    def note_outcome(self, chat: str, summariser: str, *, failure: str | None) -> None:
        count = (self._failures.get((chat, summariser)) or Failures()).count
        paused_until = time.monotonic() + PAUSE_SECONDS[min(count, len(PAUSE_SECONDS) - 1)]
        self._failures.put((chat, summariser), Failures(count + 1, failure, paused_until) if failure else Failures())


JOBS = Jobs()
