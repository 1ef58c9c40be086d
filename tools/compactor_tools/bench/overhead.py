"""The filter's own cost in real time and memory, beside a filter whose hooks do nothing."""

import copy
import random
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import NamedTuple

import psutil

from ..api import Api
from ..launcher import Host
from ..page import Chat, Tab
from ..sample import as_messages, work_chat
from ..scripted.model import Call, Say, stand_in_summary
from .arena import Arena, Contender
from .workloads import Workload

IDLE_FILTER = """
class Filter:
    async def inlet(self, body): return body
    async def request(self, body): return body
    async def outlet(self, body): return body
"""
# Filters of low and high priority, between which ours runs. They time the event loop's longest pause meanwhile.
WATCH_START = """
import asyncio, time
from pydantic import BaseModel

class Filter:
    class Valves(BaseModel):
        priority: int = -1_000

    async def request(self, body, __request__):
        watch = __request__.app.state.loop_watch = {"longest": 0, "on": True}

        async def tick():
            while watch["on"]:
                before = time.perf_counter()
                await asyncio.sleep(0.001)
                watch["longest"] = max(watch["longest"], time.perf_counter() - before)

        watch["task"] = asyncio.create_task(tick())
        await asyncio.sleep(0)
        return body
"""
WATCH_END = """
from pydantic import BaseModel

class Filter:
    class Valves(BaseModel):
        priority: int = 1_000

    async def request(self, body, __request__):
        watch = __request__.app.state.loop_watch
        watch["on"] = False
        await watch["task"]
        return {**body, "longest_pause": watch["longest"]}
"""
# Runs when it is saved. A process keeps memory that it has freed, which would hide what is really still held.
RELEASE_MEMORY = """
import ctypes, gc

gc.collect()
getattr(ctypes.CDLL(None), "malloc_trim", int)(0)

class Filter: pass
"""
# The host's own limits must not be what fails a turn. It holds one connection while it asks for a second, so it
# deadlocks when as many turns start at once as its pool has connections.
LOAD_SETTINGS = {"DATABASE_POOL_SIZE": "300", "DATABASE_POOL_TIMEOUT": "120", "WEBSOCKET_SERVER_PING_TIMEOUT": "600"}
LOAD_CHATS, LOAD_TURNS, LOAD_FAULT_RATE = 200, 10, 0.2
LOAD_WAVES = 2  # memory grows with the chats in flight, so only a second set of them can tell that from a leak


class LoadRound(NamedTuple):
    moment: str
    errors: list[str]
    summary_calls: int
    resident_bytes: int
    held_bytes: int
    """Once freed memory has been given back."""


def turn_seconds(arena: Arena, contenders: list[Contender], messages: int, rounds: int) -> list[float]:
    """The median turn under each contender, on a chat that fits. They alternate, so that drift hits all alike."""
    history = as_messages(work_chat(messages // 2, tokens_in=30, tokens_out=70))
    workload = Workload("overhead", "", 2_000_000, [])
    chats = [arena.enter(contender, workload)[0] for contender in contenders]
    for chat in chats:
        chat.model = chats[-1].model
        chat.load(history)
    seconds: list[list[float]] = [[] for _ in contenders]
    for exchange in work_chat(rounds + 1, seed=1, tokens_in=30):
        for contender, chat, times in zip(contenders, chats, seconds, strict=True):
            arena.switch_to(contender, workload.window)
            times.append(chat.send(exchange.question).seconds)
            arena.provider.wait_until_quiet(0.1 + messages / 20_000)
            arena.on_turn()
    return [median(times[1:]) for times in seconds]


def longest_pause(arena: Arena, contender: Contender) -> float:
    """While a 5 MB message is fitted, and then recalled from, in an 8k window."""
    chat, model = arena.enter(contender, Workload("overhead", "", 8_192, []))
    watchers = {"watch_start": WATCH_START, "watch_end": WATCH_END}
    for name, text in watchers.items():
        arena.admin.save_function(name, text)
        arena.admin.switch_function(name, is_active=True, is_global=True)
    paste = "\n".join(exchange.answer for exchange in work_chat(3_000))[:5_000_000]
    for text in ("Hello", paste, "What was said about the coupon engine?"):
        chat.send(text)
        arena.provider.wait_until_quiet(1)
    for name in watchers:
        arena.admin.switch_function(name, is_active=False, is_global=True)
    return max(float(call.body["longest_pause"]) for call in model.of_kind("chat")[1:])


def under_load(arena: Arena, contender: Contender, window: int, host: Host) -> Iterator[LoadRound]:
    """Reports after each turn of 200 concurrent chats, and again once the summaries that hung have ended."""
    host.stop()
    host.start()  # a process keeps the memory that an earlier load made it take
    assert host.process
    memory = psutil.Process(host.process.pid).memory_info
    first, model = arena.enter(contender, Workload("load", "", window, []))
    rng, over = random.Random(0), threading.Event()

    def unreliable(call: Call) -> Say:
        if (draw := rng.random()) < LOAD_FAULT_RATE / 2:
            over.wait()
        return Say(error=(500, {"error": "down"})) if draw < LOAD_FAULT_RATE else stand_in_summary(call)

    exchanges = work_chat(LOAD_WAVES * LOAD_CHATS * LOAD_TURNS, tokens_in=500, tokens_out=400)
    model.listing, model.summarise = None, unreliable  # as a hosted model, whose summaries run beside the turns
    model.chat = lambda call: Say(rng.choice(exchanges).answer)
    arena.admin.models()
    errors: list[str] = []

    def report(moment: str) -> LoadRound:
        resident = memory().rss
        arena.admin.save_function("release_memory", RELEASE_MEMORY)
        return LoadRound(moment, errors, len(model.of_kind("summary")), resident, memory().rss)

    with Tab(arena.admin) as tab, ThreadPoolExecutor(LOAD_CHATS) as pool:
        for done in range(LOAD_WAVES * LOAD_TURNS):
            if done % LOAD_TURNS == 0:
                chats = [Chat(copy.copy(tab), first.model) for _ in range(LOAD_CHATS)]
                for chat in chats:  # one socket, but an HTTP client each: httpx's pool fails under this many threads
                    chat.tab.api = Api(tab.api.url, tab.api.token)
            questions = [exchange.question for exchange in exchanges[done * LOAD_CHATS : (done + 1) * LOAD_CHATS]]
            errors += [reply.error for reply in pool.map(Chat.send, chats, questions) if reply.error]
            time.sleep(2)
            arena.on_turn()
            yield report(f"{(done + 1) * LOAD_CHATS:,} turns")
        over.set()
        arena.provider.wait_until_quiet(5)
        yield report("the last summary")
