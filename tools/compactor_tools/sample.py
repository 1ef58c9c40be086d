"""Generated chats: a small team building a web shop. Seeded, so that every run gets the same text."""

import random
from dataclasses import dataclass, field

THINGS = """checkout page, search index, image resizer, order queue, invoice template, login form, price cache, stock
importer, review widget, newsletter job, returns workflow, shipping calculator, admin dashboard, coupon engine, tax
table, basket service, product feed, address validator, payment callback, audit trail, sitemap builder, wish list,
gift card ledger, fraud filter, currency converter, label printer, support inbox, loyalty scheme"""
TROUBLES = """feels slow on phones, drops the odd request, is hard to test, logs far too much, confuses new customers,
breaks when a field is empty, retries too eagerly, holds a lock for too long, renders twice, ignores the locale, grows
without bound, shows stale data, has no owner, duplicates some logic, times out under load, hides its errors"""
REMEDIES = """split it into two smaller steps, add a test around the edge cases, measure before changing anything, move
the work into a background job, cache the result for a short while, validate the input at the boundary, batch the
writes, put it behind a feature flag, rename the confusing parts, return early on bad data, add a timeout, delete the
unused branch, make the operation idempotent, write down the contract, page through the results, alert on failures"""
REASONS = """that keeps the change easy to review, the rest of the system already works this way, it costs little and
can be undone, customers notice delays more than features, the failure would otherwise be silent, a smaller surface is
easier to reason about, the numbers will tell us whether it matters, it removes a whole class of mistakes"""
USER_LINES = (
    "I was looking at the {thing} this morning and it {trouble}.",
    "My first thought was to {remedy}, but I am not sure that is wise.",
    "It may be related to the {other}, which also {trouble}.",
    "Would it be better to {remedy}, given that {reason}?",
    "We have a release coming, so the {thing} should stay usable throughout.",
    "Please walk me through how you would approach the {thing}.",
)
ASSISTANT_LINES = (
    "When the {thing} {trouble}, the usual cure is to {remedy}, because {reason}.",
    "I would {remedy} first, and only then touch the {other}.",
    "Keep an eye on the {other} while you do this, since {reason}.",
    "If the {thing} still {trouble} afterwards, {remedy}.",
    "Another option is to {remedy}; {reason}.",
    "The {thing} and the {other} share a fair amount of code, so {remedy} in both.",
)
WORDS_PER_TOKEN = 0.85


@dataclass
class Exchange:
    question: str
    answer: str
    reads: list[tuple[str, str]] = field(default_factory=list)
    """Files that the model reads, one tool round each, before it answers."""


def _items(text: str) -> list[str]:
    return " ".join(text.split()).split(", ")


def prose(rng: random.Random, lines: tuple[str, ...], tokens: int, thing: str = "") -> str:
    thing = thing or rng.choice(_items(THINGS))
    sentences: list[str] = []
    words = 0
    while words < tokens * WORDS_PER_TOKEN - 7:
        slots = {"other": THINGS, "trouble": TROUBLES, "remedy": REMEDIES, "reason": REASONS}
        sentence = rng.choice(lines).format(thing=thing, **{key: rng.choice(_items(s)) for key, s in slots.items()})
        sentences.append(sentence + ("\n\n" if len(sentences) % 4 == 3 else " "))
        words += len(sentence.split())
    return "".join(sentences).strip()


def work_chat(turns: int, *, seed: int = 0, tokens_in: int = 90, tokens_out: int = 350) -> list[Exchange]:
    rng = random.Random(seed)
    things = [rng.choice(_items(THINGS)) for _ in range(turns)]
    return [
        Exchange(prose(rng, USER_LINES, tokens_in, thing), prose(rng, ASSISTANT_LINES, tokens_out, thing))
        for thing in things
    ]


def source_file(rng: random.Random, tokens: int) -> str:
    functions = []
    for _ in range(max(1, tokens // 85)):
        name = f"{rng.choice(_items(REMEDIES)).split()[0]}_{rng.choice(_items(THINGS)).replace(' ', '_')}"
        functions.append(
            f'def {name}(records, limit={rng.randint(2, 900)}):\n    """Needed because it '
            f'{rng.choice(_items(TROUBLES))}."""\n    kept = [record for record in records if record.size < limit]\n'
            f"    if not kept:\n        raise LookupError({name!r})\n"
            "    return sorted(kept, key=lambda record: record.size)\n"
        )
    return "\n\n".join(functions)


def as_messages(exchanges: list[Exchange]) -> list[dict[str, str]]:
    pairs = ((("user", exchange.question), ("assistant", exchange.answer)) for exchange in exchanges)
    return [{"role": role, "content": text} for pair in pairs for role, text in pair]
