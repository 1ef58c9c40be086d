"""Lets us cancel our own work without harming the host's database connections.

A task cancelled in the middle of a statement returns its SQLite connection to the host's pool with a read still open.
Whoever gets that connection next sees old data, and can't write.
"""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

RECHECK_SECONDS = 0.005

Arguments = ParamSpec("Arguments")
Outcome = TypeVar("Outcome")


def spares_the_database(
    function: Callable[Arguments, Coroutine[Any, Any, Outcome]],
) -> Callable[Arguments, Coroutine[Any, Any, Outcome]]:
    """The caller is cancelled at once, and the function as soon as it is between statements."""

    @functools.wraps(function)
    async def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Outcome:
        task = asyncio.create_task(function(*args, **kwargs))
        try:
            return await asyncio.shield(task)
        finally:
            _cancel_between_statements(task)

    return guarded


def _cancel_between_statements(task: asyncio.Task[Any]) -> None:
    awaited: Any = task.get_coro()
    while frame := getattr(awaited, "cr_frame", None):
        if frame.f_globals.get("__name__", "").startswith("sqlalchemy."):
            task.get_loop().call_later(RECHECK_SECONDS, _cancel_between_statements, task)
            return
        awaited = awaited.cr_await
    task.cancel()
