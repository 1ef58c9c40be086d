"""Cancelling our work must never break off a database statement."""

import asyncio
import threading

import pytest
from sqlalchemy import event, text
from sqlalchemy.ext.asyncio import create_async_engine

from compactor.host.cancelling import spares_the_database


async def test_a_statement_finishes_and_what_follows_it_is_cancelled():
    engine, has_begun, may_end = create_async_engine("sqlite+aiosqlite://"), threading.Event(), threading.Event()
    steps, is_over = [], asyncio.Event()

    @event.listens_for(engine.sync_engine, "connect")
    def add_slow_function(connection, _):
        connection.create_function("slow", 0, lambda: has_begun.set() or may_end.wait())

    @spares_the_database
    async def query_then_call_a_model():
        try:
            async with engine.connect() as connection:
                steps.append(await connection.scalar(text("SELECT slow()")))
                await asyncio.Event().wait()
        finally:
            is_over.set()

    caller = asyncio.create_task(query_then_call_a_model())
    await asyncio.to_thread(has_begun.wait)
    caller.cancel()
    with pytest.raises(asyncio.CancelledError):
        await caller
    may_end.set()
    await asyncio.wait_for(is_over.wait(), 30)
    await engine.dispose()
    assert steps == [1]
