"""The benchmark's arithmetic, and the provider's rules that it rests on."""

import pytest

from chats import assistant, tool_round, user, words
from compactor_tools.bench.arena import Played
from compactor_tools.bench.clock import score
from compactor_tools.sample import Exchange
from compactor_tools.scripted.model import Call, ScriptedModel
from compactor_tools.scripted.prompt import history_faults, tokens_of


def played(*calls):
    return Played(Exchange("Q", "A"), [Call({"messages": [user("Q A")]}, *call) for call in calls], "")


def test_waits_include_foreground_summaries_and_background_work_that_outlasts_the_pause():
    turns = [
        played(("summary", 6_000, 0, 1_000), ("chat", 3_000, 0, 50)),
        played(("chat", 3_100, 3_000, 50), ("summary", 2_000, 2_000, 1_000), ("warm", 15_000, 0, 0)),
        played(("chat", 1_000, 0, 50)),
    ]
    found = score(turns, 8_000)
    assert found.waits == pytest.approx([29, 0.1, 6])
    assert found.added_seconds == pytest.approx(65.1, abs=0.05)
    assert found.billed_tokens == 25_100 + 500 + 4 * 2_150


@pytest.mark.parametrize("has_one_slot", [False, True])
def test_the_cache_matches_prefixes_and_one_slot_keeps_only_the_last(has_one_slot):
    model = ScriptedModel("m", 8_000, has_one_slot=has_one_slot)
    first = [user(words(1_000))]
    for messages in (first, [user("Other")], [*first, assistant("Noted."), user("Next")]):
        call, _ = model.answer({"messages": messages, "stream": True})
    assert call.cached == 0 if has_one_slot else call.prompt - call.cached < 32


@pytest.mark.parametrize(("allowance", "written"), [(200, 200), (5_000, 1_000), (None, 1_000)])
def test_the_stand_in_summariser_fills_its_allowance(allowance, written):
    _, say = ScriptedModel("m", 8_000).answer({"messages": [user("Summarise")], "max_tokens": allowance})
    assert len(tokens_of(say.text)) == written


@pytest.mark.parametrize(
    "messages",
    [
        [assistant("Hi")],
        [user("A"), user("B")],
        [user("A"), {"role": "system", "content": "Late"}],
        [user(" ")],
        [{**user("A"), "id": "1"}],
        [user("A"), *tool_round("x")[:1]],
        [user("A"), *tool_round("x")[1:]],
        [user("A"), *tool_round("x", arguments='{"cut": ')],
    ],
)
def test_the_provider_refuses_invalid_histories(messages):
    assert list(history_faults({"messages": messages}))
