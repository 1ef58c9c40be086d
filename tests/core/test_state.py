"""Stored state: sealed, bounded, and never a reason to fail."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chats import turns, user
from compactor.core.log import empty_log
from compactor.core.notes import MAX_STORED_NOTE_CHARS, open_notes
from compactor.core.state import State
from compactor.core.tokens import ESTIMATE
from scenes import Session

VERSION_1 = json.loads(Path(__file__).with_name("state_v1.json").read_text(encoding="utf-8"))


def test_version_1_opens_whole():
    session = Session(VERSION_1["window"])
    session.state = State.read(VERSION_1["state"])
    assert session.state.model_dump(mode="json") == VERSION_1["state"]
    session.request(VERSION_1["messages"])
    assert not session.view.is_new and session.scene.measured
    assert "GOAL: Ship the shop." in session.text and "Never use tabs." in session.text


def test_a_note_needs_all_the_history_that_it_summarises_and_the_servers_secret():
    state, messages = State.read(VERSION_1["state"]), VERSION_1["messages"]
    assert "Ship" not in json.dumps(VERSION_1["state"])
    assert len(open_notes(state, empty_log("secret").extended(messages, ESTIMATE))) == 1
    assert not open_notes(state, empty_log("another").extended(messages, ESTIMATE))
    assert not open_notes(state, empty_log("secret").extended([user("Edited"), *messages[1:]], ESTIMATE))
    assert not open_notes(state, empty_log("secret").extended(messages[2:], ESTIMATE))


@pytest.mark.parametrize(
    "stored", [None, "junk", [], {"version": 2}, {"notes": 3}, {"told": ["x" * 2_000_000]}], ids=lambda s: str(s)[:20]
)
def test_missing_damaged_oversized_or_newer_state_reads_as_empty(stored):
    assert State.read(stored) == State()


@given(st.data(), st.sampled_from([None, -1, 0, 1, 3, 10**9, "x", "é", [], {}, {"0": {"chars": 1, "images": 0}}]))
def test_any_one_damaged_field_costs_a_rebuild_at_most(data, junk):
    stored = node = json.loads(json.dumps(VERSION_1["state"]))
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (isinstance(node[key], dict | list) and node[key]):
            break
        node = node[key]
    node[key] = junk
    session = Session(VERSION_1["window"])
    session.state = State.read(stored)
    assert session.request(VERSION_1["messages"])[-1]["content"].endswith(VERSION_1["messages"][-1]["content"])
    assert session.view.size <= session.scene.budget.ceiling


def test_notes_are_bounded_and_the_ones_in_use_stay():
    session = Session()
    session.request(turns(60))
    session.note(0, 100, "The merged note")
    for start in range(100):
        session.note(start, start + 1, "x" * 6_000)
    assert len(session.state.model_dump_json()) < MAX_STORED_NOTE_CHARS * 1.05
    assert "The merged note" in [note.text for note in session.scene.notes]


def test_stale_notes_are_pruned():
    session = Session()
    for edit in range(30):
        session.request([user(f"Version {edit}"), *turns(2)[1:]])
        session.note(0, 2, "Note")
    assert len(session.state.notes) == 9
