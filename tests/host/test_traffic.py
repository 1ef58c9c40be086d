"""Background calls hold up neither a turn nor each other for longer than they must."""

import asyncio
from functools import partial

from compactor.host import traffic
from compactor.host.traffic import MAX_BACKGROUND_CALLS, Slot, call_in_background


async def test_a_turn_is_held_back_only_after_a_hang_up():
    slot, started = Slot(hang_up_seconds=3_600), asyncio.Event()
    await asyncio.wait_for(slot.begin_turn(), 30)
    slot.end_turn()

    async def summarise():
        started.set()
        await asyncio.Event().wait()

    background = asyncio.create_task(slot.between_turns(summarise))
    await started.wait()
    turns = [asyncio.create_task(slot.begin_turn()) for _ in range(2)]
    done, _ = await asyncio.wait(turns, timeout=0.1)
    assert not done and not background.done()
    for task in (background, *turns):
        task.cancel()


async def test_calls_that_hang_give_up_their_places_and_can_still_be_cancelled(monkeypatch):
    monkeypatch.setattr(traffic, "PLACE_SECONDS", 0.01)
    hang_ups = [asyncio.get_running_loop().create_future() for _ in range(MAX_BACKGROUND_CALLS)]
    hanging = [asyncio.create_task(call_in_background(None, partial(asyncio.wait_for, one, None))) for one in hang_ups]
    await asyncio.sleep(0)
    assert await asyncio.wait_for(call_in_background(None, partial(asyncio.sleep, 0, "notes")), 30) == "notes"
    assert not any(task.done() for task in hanging)
    for task in hanging:
        task.cancel()
    await asyncio.wait(hanging)
    assert all(one.cancelled() for one in hang_ups)
