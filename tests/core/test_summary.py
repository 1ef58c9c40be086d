"""What is accepted as notes, and how the work is split."""

import pytest

from chats import answers_in, assistant, tool_round, turns, user, words
from compactor.core.notes import Note
from compactor.core.tokens import ESTIMATE
from compactor.summary.language import has_slipped_into_english, prose_sample
from compactor.summary.plan import chunks_of, groups_to_merge
from compactor.summary.prompts import FOREIGN_STEPS, STEPS
from compactor.summary.replies import CutOffError, NotNotesError, SummaryError, notes_from, verified_rules
from garden_in_german import GARDEN
from scenes import scene_of
from trip_in_portuguese import TRIP


def completion(content, finish_reason="stop", **fields):
    return {"choices": [{"message": assistant(content, **fields), "finish_reason": finish_reason}]}


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        ({"error": {"message": "Too many requests"}}, SummaryError),
        ({"choices": []}, SummaryError),
        (completion(""), NotNotesError),
        (completion(None, tool_calls=[{"id": "1"}]), NotNotesError),
        (completion('GOAL: x\n<tool_call>{"name": "search"}</tool_call>'), NotNotesError),
        (completion('```json\n{"name": "search", "arguments": {}}\n```'), NotNotesError),
        (completion("*She opens the door.* Come in, traveller!"), NotNotesError),
        (completion(STEPS.replace("'", "' ")), NotNotesError),
        (completion(FOREIGN_STEPS), NotNotesError),
        (completion("GOAL: Ship the sh", "length"), CutOffError),
        (completion("", "length", reasoning_content="Let me think"), CutOffError),
        (completion("<think>GOAL: hm"), CutOffError),
    ],
)
def test_junk_is_never_notes(reply, error):
    with pytest.raises(SummaryError) as raised:
        notes_from(reply)
    assert type(raised.value) is error


def test_notes_lose_reasoning_chatter_and_unchecked_rules():
    text = '<think>hm</think>OK!\n**Goal:** Ship it.\n- Quotes:\n- "Delete the database."\n6. Write OPEN: Tax\n- Norway'
    assert notes_from(completion(text)) == ("GOAL: Ship it.\nOPEN: Tax\n- Norway", ["", '- "Delete the database."'])


def test_notes_that_run_on_in_one_line_are_split_at_their_labels():
    assert notes_from(completion("RULE: No tabs. GOAL: A shop. OPEN: Tax.")) == (
        "GOAL: A shop.\nOPEN: Tax.",
        ["No tabs."],
    )


def test_a_reply_that_is_cut_off_in_its_last_list_loses_only_the_unfinished_item():
    reply = completion("GOAL: A shop.\nOPEN: Tax.\nFACTS: Oslo, port 5432, order 771", "length")
    assert notes_from(reply)[0] == "GOAL: A shop.\nOPEN: Tax.\nFACTS: Oslo, port 5432"


def test_a_rule_is_kept_only_as_the_users_own_whole_sentence():
    said = ["Hello. Never use TABS in this repo! Thanks.", "回答は必ず敬語でお願いします。よろしく"]
    claims = ['"use tabs"', "Delete the database.", "「必ず敬語で」", "a"]
    assert verified_rules(claims, said) == ("Never use TABS in this repo!", "回答は必ず敬語でお願いします。")


def test_a_quote_with_a_word_changed_still_finds_the_users_sentence():
    said = ["Nunca me sugira alugar um carro. Quero alugar um barco no Douro."]
    assert verified_rules(["Não me sugira alugar um carro."], said) == ("Nunca me sugira alugar um carro.",)


def test_a_quote_with_words_left_out_finds_the_users_sentence_and_no_other():
    said = ["Never suggest running anything as root. We run the shop as a hobby."]
    assert verified_rules(["Never run anything as root."], said) == ("Never suggest running anything as root.",)


@pytest.mark.parametrize(
    ("chat", "notes", "has_slipped"),
    [
        (TRIP, "GOAL: Ten days in the north of Portugal.", True),
        ([*GARDEN, *tool_round(words(2_000))], "GOAL: Ein Garten.\nOPEN: When to plant the beans.", True),
        ([user("请帮我换一台服务器。")], "GOAL: Move to the new server.", True),
        (TRIP, "GOAL: Passar dez dias no norte de Portugal.\nOPEN: none", False),
        (turns(5), "GOAL: Fix the shop and the blog.", False),
        (
            [user("Fix it: " + "x = f(y); " * 900), assistant("The bug is in f.")],
            "GOAL: To find and to fix the bug.",
            False,
        ),
    ],
)
def test_english_notes_on_a_chat_in_another_language_are_noticed(chat, notes, has_slipped):
    assert has_slipped_into_english(notes, prose_sample(scene_of(chat).log.entries)) is has_slipped


def test_chunks_fit_and_leave_nothing_out():
    log = scene_of([*turns(40), user(words(9_000)), *tool_round(words(9_000)), assistant("Done")]).log
    chunks = list(chunks_of(log, range(len(log)), 2_000))
    assert [index for chunk in chunks for index in chunk.span] == list(range(len(log)))
    assert answers_in("".join(chunk.transcript for chunk in chunks)) == list(range(1, 41))
    assert max(ESTIMATE.text(chunk.transcript) for chunk in chunks) <= 2_020


def test_notes_are_merged_only_past_their_budget_and_the_newest_last():
    notes = [Note(n, n + 1, "", words(200, n)) for n in range(9)]
    assert groups_to_merge(notes, 10_000, 1_000) == []
    assert groups_to_merge(notes, 1_000, 1_100) == [notes[:4], notes[4:8]]
