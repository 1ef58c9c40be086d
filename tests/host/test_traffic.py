"""A turn must not reach llama-server before it has noticed that we hung up on a background call."""

import asyncio

from compactor.host.traffic import Slot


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
