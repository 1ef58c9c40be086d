"""The chats that every contender is given."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

from ..api import Json
from ..facts import RULE, make_facts, mention_in_passing
from ..sample import Exchange, source_file, work_chat

LINES_PER_MESSAGE = 3
UNANSWERABLE_CATEGORY = 5
FACT_DISTANCE = 80


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    window: int
    exchanges: list[Exchange]
    host_defaults: bool = False
    """Built-in tools and follow-up generation on, and a runtime that caches one prompt."""


@dataclass(frozen=True)
class Question:
    text: str
    evidence: list[str]
    """The original lines that answer it."""


@dataclass(frozen=True)
class Conversation:
    name: str
    exchanges: list[Exchange]
    questions: list[Question]


def workloads(seed: int, locomo: Path | None, tau_bench: Path | None) -> list[Workload]:
    talk = read_locomo(locomo)[0].exchanges if locomo else work_chat(70, seed=seed + 1, tokens_in=100, tokens_out=100)
    found = [
        Workload("talk", "conversation, 8k", 8_192, talk),
        Workload("work", "160 turns, 16k", 16_384, _asking_about_the_past(work_chat(160, seed=seed), seed)),
        Workload("tools", "file reads, 32k", 32_768, _reading_files(16, seed)),
        Workload("long", "long chat, 128k", 131_072, work_chat(120, seed=seed + 2, tokens_in=400, tokens_out=1_600)),
        Workload("defaults", "host defaults, 16k", 16_384, work_chat(60, seed=seed + 3), host_defaults=True),
    ]
    return found + ([Workload("tau", "tau-bench, 8k", 8_192, read_tau_bench(tau_bench))] if tau_bench else [])


def chat_with_facts(seed: int, *, tokens_out: int = 350, distance: int = FACT_DISTANCE) -> list[Exchange]:
    """A rule in the first message, then a value in each of 40 turns, then filler until the last is `distance` back."""
    facts = make_facts(seed)
    exchanges = work_chat(1 + len(facts) + distance, seed=seed + 4, tokens_in=60, tokens_out=tokens_out)
    exchanges[0].question = f"{RULE} {exchanges[0].question}"
    for exchange, fact in zip(exchanges[1:], facts, strict=False):
        mention_in_passing(exchange, fact.mention)
    return exchanges


def read_locomo(path: Path) -> list[Conversation]:
    conversations = []
    for sample in json.loads(path.read_text(encoding="utf-8")):
        sessions = [value for value in sample["conversation"].values() if isinstance(value, list)]
        lines = {
            line["dia_id"]: f"{line['speaker']}: {line['text']}".strip() for session in sessions for line in session
        }
        texts = list(lines.values())
        messages = ["\n".join(texts[at : at + LINES_PER_MESSAGE]) for at in range(0, len(texts), LINES_PER_MESSAGE)]
        exchanges = [Exchange(*pair) for pair in zip(messages[::2], [*messages[1::2], "I see."], strict=False)]
        questions = [
            Question(item["question"], evidence)
            for item in sample["qa"]
            if item["category"] != UNANSWERABLE_CATEGORY
            and (evidence := [lines[key] for key in item["evidence"] if key in lines])
        ]
        conversations.append(Conversation(sample["sample_id"], exchanges, questions))
    return conversations


def read_tau_bench(path: Path) -> list[Exchange]:
    """All runs as one chat. Each recorded tool result is served through the one scripted tool."""
    runs: list[list[Json]] = json.loads(path.read_text(encoding="utf-8"))
    exchanges: list[Exchange] = []
    for message in (message for run in runs for message in run):
        if message["role"] == "user":
            exchanges.append(Exchange(message["content"], "Goodbye."))
        elif message["role"] == "tool":
            reads = exchanges[-1].reads
            reads.append((f"{message['name']}/{len(exchanges)}/{len(reads)}", message["content"]))
        elif message["role"] == "assistant" and message["content"]:
            exchanges[-1].answer = message["content"]
    return exchanges


def _asking_about_the_past(exchanges: list[Exchange], seed: int) -> list[Exchange]:
    """One turn in four asks for a value that was mentioned in the chat's first half."""
    facts = make_facts(seed)
    for number, fact in enumerate(facts):
        mention_in_passing(exchanges[number // 3 * 4 + number % 3], fact.mention)
        exchanges[4 * number + 3].question = fact.request
    return exchanges


def _reading_files(turns: int, seed: int) -> list[Exchange]:
    rng = random.Random(seed)
    exchanges = work_chat(turns, seed=seed + 5, tokens_in=60, tokens_out=250)
    for turn, exchange in enumerate(exchanges):
        sizes = [rng.randint(800, 3_600) for _ in range(rng.randint(3, 12))]
        exchange.reads = [(f"src/part_{turn}/module_{n}.py", source_file(rng, size)) for n, size in enumerate(sizes)]
    return exchanges
