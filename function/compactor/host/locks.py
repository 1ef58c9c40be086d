"""One summary pass at a time for a chat, across all workers. Without the lock, a span is at worst summarised twice."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any
from weakref import WeakValueDictionary

from redis.exceptions import RedisError

from .jobs import JOBS
from .webui import LOCK_PREFIX

LOCK_SECONDS = 10  # renewed while we live, so this is how long a dead worker holds up a chat's summary
MAX_RENEWALS = 2  # the host's pool has 100 connections, and a turn that finds none free fails

_worker_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
_renewals = asyncio.Semaphore(MAX_RENEWALS)


@contextlib.asynccontextmanager
async def alone_on(chat: str, redis: Any) -> AsyncIterator[None]:
    async with _worker_locks.setdefault(chat, asyncio.Lock()), contextlib.AsyncExitStack() as stack:
        if redis is not None:
            lock = redis.lock(f"{LOCK_PREFIX}:{chat}", timeout=LOCK_SECONDS)
            with contextlib.suppress(RedisError):
                await lock.acquire()
                stack.push_async_callback(_release, lock, JOBS.spawn(_keep_renewed(lock), debug=False))
        yield


async def _keep_renewed(lock: Any) -> None:
    while True:
        await asyncio.sleep(LOCK_SECONDS / 3)
        with contextlib.suppress(RedisError):
            async with _renewals:
                await lock.reacquire()


async def _release(lock: Any, renewing: asyncio.Task[None]) -> None:
    renewing.cancel()
    with contextlib.suppress(RedisError):
        await lock.release()
