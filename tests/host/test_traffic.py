"""A turn must not reach llama-server before it has noticed that we hung up on a background call."""

import asyncio

from compactor.host.traffic import Slot, Traffic


async def test_a_turn_is_held_back_only_after_a_hang_up():
    traffic, slot, started = Traffic(), Slot("llama.cpp", hang_up_seconds=3_600), asyncio.Event()
    await asyncio.wait_for(traffic.begin_turn(slot), 30)
    traffic.end_turn(slot)

    async def summarise():
        started.set()
        await asyncio.Event().wait()

    background = asyncio.create_task(traffic.in_background(slot, summarise))
    await started.wait()
    turns = [asyncio.create_task(traffic.begin_turn(slot)) for _ in range(2)]
    done, _ = await asyncio.wait(turns, timeout=0.1)
    assert not done and not background.done()
    for task in (background, *turns):
        task.cancel()
