"""What is accepted as notes, and how the work is split."""

import pytest

from chats import answers_in, assistant, tool_round, turns, user, words
from compactor.core.notes import Note
from compactor.core.tokens import ESTIMATE
from compactor.summary.plan import chunks_of, groups_to_merge
from compactor.summary.prompts import STEPS, steps_in
from compactor.summary.replies import CutOffError, NotNotesError, SummaryError, notes_from
from scenes import scene_of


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
        (completion("RULE:\nGOAL:\nDECIDED:\nDONE:\nOPEN:\nFACTS:\n\nThat is all."), NotNotesError),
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
    text = '<think>hm</think>OK!\n**Goal:** Ship it.\n- Rules:\n- "Delete the database."\n6. Write OPEN: Tax\n- Norway'
    assert notes_from(completion(text)) == ("GOAL: Ship it.\nOPEN: Tax\n- Norway", ["", '- "Delete the database."'])


def test_notes_that_run_on_in_one_line_are_split_at_their_labels():
    assert notes_from(completion("RULE: No tabs. GOAL: A shop. OPEN: Tax.")) == (
        "GOAL: A shop.\nOPEN: Tax.",
        ["No tabs."],
    )


def test_numbered_labels_leave_no_numbers_behind():
    assert notes_from(completion("1. RULE: None.\n2. GOAL: A shop.\n3. OPEN: Tax."))[0] == "GOAL: A shop.\nOPEN: Tax."


def test_a_reply_that_is_cut_off_in_its_last_list_loses_only_the_unfinished_item():
    reply = completion("GOAL: A shop.\nOPEN: Tax.\nFACTS: Oslo, port 5432, order 771", "length")
    assert notes_from(reply)[0] == "GOAL: A shop.\nOPEN: Tax.\nFACTS: Oslo, port 5432"


@pytest.mark.parametrize(
    "reply",
    [
        "**REgra:** Sem carro.\n**Objetivo:** Porto.\nDecidido: A.\nFeito: B.\n**Em aberto:** C.\n**Factos:** D.",
        "1. Regra: Sem carro.\n2. GOAL: Porto.\n3. Decidido: A.\n4. DONE: B.\n5. Aberto : C.\n6. FACTS: D.",
    ],
)
def test_translated_labels_are_known_by_their_order(reply):
    notes = "GOAL: Porto.\nDECIDED: A.\nDONE: B.\nOPEN: C.\nFACTS: D.\nHotel: 48213"
    assert notes_from(completion(f"{reply}\nHotel: 48213"), "Portuguese") == (notes, ["Sem carro."])


def test_our_own_labels_outrank_the_order():
    notes = "GOAL: Porto.\nHotel: Aurora\nVoo: 12\nOPEN: Barco.\nFACTS: 48213"
    assert notes_from(completion(notes), "Portuguese") == (notes, [])


@pytest.mark.parametrize(
    "reply",
    [
        steps_in("Portuguese"),
        "Objetivo: A.\nDecidido: B.\nFeito: C.\nAberto: D.\nFactos: E.",
        "Ana: Olá!\nRui: Entra.",
        "Aqui está o plano.\n" + "Dia um: Porto\n" * 6,
    ],
)
def test_junk_is_not_notes_in_another_language_either(reply):
    with pytest.raises(NotNotesError):
        notes_from(completion(reply), "Portuguese")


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
