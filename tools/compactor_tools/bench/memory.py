"""Measures what is still there after compaction: in the prompt, and in a real model's answers."""

from dataclasses import dataclass
from statistics import mean

from ..facts import RULE, make_facts
from ..page import Chat
from ..scripted.prompt import passages_in
from ..scripted.relay import Relay
from .arena import QUIET_SECONDS, Arena, Contender, share_with_passages
from .workloads import FACT_DISTANCE, Conversation, Workload, chat_with_facts

ANSWER_WINDOW = 4_096
ANSWER_TOKENS = 40
ANSWER_PROMPT = {"role": "system", "content": "Answer in one short sentence."}
NEW_TOPICS = (
    "What is the boiling point of ethanol?",
    "Write a limerick about a tortoise.",
    "How do vaccines train the immune system?",
    "Which river runs through Vienna?",
    "Explain recursion to a child.",
    "Is a tomato a fruit?",
    "How long should I boil an egg?",
    "Draft a birthday message for a colleague.",
    "What causes the tides?",
    "Who composed the Goldberg Variations?",
    "Perfect, cheers.",
    "How do I remove a wine stain?",
    "List the planets by size.",
    "What does a mortgage broker do?",
    "Teach me to count in Japanese.",
    "Why do leaves change colour?",
    "Compare cricket and baseball.",
    "What is the square root of 1764?",
    "Recommend a film for a rainy evening.",
    "How does a heat pump work?",
)


@dataclass(frozen=True)
class Recalled:
    share: float
    asked: int
    needless: float
    """The share of ordinary turns, after the first summary, that had passages added."""
    summaries: int
    has_rule: bool | None = None
    off_topic: float | None = None
    """The share of short messages on a new topic that had passages added."""


def locomo_evidence(arena: Arena, contender: Contender, conversation: Conversation) -> Recalled:
    chat, model = arena.enter(contender, Workload(conversation.name, "", 8_192, conversation.exchanges))
    turns = [arena.play(chat, exchange) for exchange in conversation.exchanges]
    shares = []
    for question in conversation.questions:
        request, _ = arena.ask_aside(chat, question.text)
        shares.append(mean(not request.refusal and line in request.text for line in question.evidence))
    summaries = len(model.of_kind("summary"))
    return Recalled(mean(shares), len(shares), share_with_passages(turns), summaries, off_topic=_off_topic(arena, chat))


def exact_values(arena: Arena, contender: Contender, seed: int) -> Recalled:
    exchanges, facts = chat_with_facts(seed), make_facts(seed)
    chat, model = arena.enter(contender, Workload("values", "", 8_192, exchanges))
    turns, found = [], []
    for number, exchange in enumerate(exchanges):
        turns.append(arena.play(chat, exchange))
        if number > FACT_DISTANCE:
            fact = facts[number - FACT_DISTANCE - 1]
            request, _ = arena.ask_aside(chat, fact.request)
            found.append(not request.refusal and fact.mention in request.text)
    has_rule = RULE in turns[-1].requests[0].text and not turns[-1].error
    summaries = len(model.of_kind("summary"))
    return Recalled(mean(found), len(found), share_with_passages(turns), summaries, has_rule, _off_topic(arena, chat))


def real_answers(arena: Arena, contender: Contender, seed: int, model_url: str) -> Recalled:
    """The chat's own replies stay scripted, so that both contenders have one history. All else is the real model."""
    exchanges, facts = chat_with_facts(seed, tokens_out=70, distance=10), make_facts(seed)
    chat, model = arena.enter(contender, Workload("answers", "", ANSWER_WINDOW, exchanges))
    model.chat = model.summarise = Relay(model_url, answer_tokens=ANSWER_TOKENS)
    model.window *= 2  # the real runtime is the judge; ours would refuse the built-in's summaries for their max_tokens
    chat.extras["messages"] = [ANSWER_PROMPT]
    turns = [arena.play(chat, exchange) for exchange in exchanges]
    right = []
    for fact in facts:
        right.append(fact.value.casefold() in arena.ask_aside(chat, fact.request)[1].casefold())
        arena.provider.wait_until_quiet(QUIET_SECONDS)
    return Recalled(mean(right), len(right), share_with_passages(turns), len(model.of_kind("summary")))


def _off_topic(arena: Arena, chat: Chat) -> float:
    return mean(bool(passages_in(arena.ask_aside(chat, text)[0].text)) for text in NEW_TOPICS)
