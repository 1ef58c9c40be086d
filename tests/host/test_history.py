"""What users do to chats: nothing stale is sent, nothing stored is changed, and nothing crosses over."""

import json
import sqlite3

import pytest

from chats import answers_in, assistant, turns, user, words
from compactor_tools.bundle import FUNCTION_ID
from compactor_tools.page import Chat, Tab
from compactor_tools.scripted.model import Say, stand_in_summary
from rig import api_call, state_of, until

SECRET = "The vault code is 480913."
ASK = "What is the vault code?"


def faithful(call):
    """A summariser that keeps the secret if it was shown it."""
    return Say(f"FACTS: {SECRET if SECRET in call.text else 'nothing of note'}")


@pytest.fixture
def summarised(rig):
    model = rig.model(summarise=faithful)
    chat = rig.chat(model, [*turns(2), user(SECRET), assistant("Noted."), *turns(25, start=3)])
    rig.say(chat, "One")
    until(lambda: state_of(chat)["checkpoints"][-1]["layout"]["notes"])
    assert f"FACTS: {SECRET}" in rig.say(chat, "Two").text
    rig.pause(0.1)
    model.calls.clear()
    return chat, model


def edit(chat):
    chat.tab.api.post(f"/api/v1/chats/{chat.id}/messages/{chat.ids[4]}", {"content": "Never mind."})


def delete(chat):
    chat.tab.api.call("DELETE", f"/api/v1/chats/{chat.id}/messages/{chat.ids[4]}")


def branch(chat):
    chat.leaf = chat.ids[3]
    chat.send(words(7_000))


@pytest.mark.parametrize("remove", [edit, delete, branch])
def test_removed_text_is_never_sent(rig, summarised, remove):
    chat, model = summarised
    remove(chat)
    for _ in range(2):
        rig.say(chat, ASK)
        rig.pause(0.2)
    assert not any("480913" in call.text for call in model.calls)


def test_coming_back_to_a_branch_finds_its_notes(rig, summarised):
    chat, _ = summarised
    leaf = chat.leaf
    branch(chat)
    chat.leaf = leaf
    assert f"FACTS: {SECRET}" in rig.say(chat, "Back").text


def copy_of(chat, how):
    api = chat.tab.api
    if how == "import":
        return api.post("/api/v1/chats/import", {"chats": [chat.stored()]})[0]
    return api.post(f"/api/v1/chats/{chat.id}/{how}", {"message_id": chat.leaf} if how == "fork" else {})


@pytest.mark.parametrize("how", ["clone", "fork", "import"])
def test_a_copy_reuses_the_notes(rig, summarised, how):
    chat, model = summarised
    copy = copy_of(chat, how)
    call = rig.say(Chat(rig.tab, model.id, copy["id"], copy["chat"]["history"]["currentId"]), "Three")
    rig.pause(0.2)
    assert f"FACTS: {SECRET}" in call.text and not model.of_kind("summary")


def test_no_copy_export_or_share_reveals_a_deleted_message(rig, summarised):
    chat, _ = summarised
    delete(chat)
    share_id = rig.user.post(f"/api/v1/chats/{chat.id}/share")["share_id"]
    copies = [chat.stored(), copy_of(chat, "clone"), rig.user.get(f"/api/v1/chats/share/{share_id}")]
    assert state_of(chat)["notes"] and "480913" not in json.dumps(copies)


def test_stored_messages_and_the_chats_place_in_the_sidebar_are_unchanged(rig, gate):
    model = rig.model(summarise=lambda call: gate.wait() and stand_in_summary(call))
    history = turns(30)
    chat = rig.chat(model, history, with_files=True)
    rig.read_files(model, big := words(9_000))
    paste = words(9_000, 1)
    rig.say(chat, paste)
    until(lambda: model.of_kind("summary"))
    with sqlite3.connect(rig.host.folder / "webui.db") as db:
        db.execute("UPDATE chat SET updated_at = 1000 WHERE id = ?", (chat.id,))
    before = chat.stored()
    gate.set()
    until(lambda: state_of(chat)["notes"])
    rig.pause()
    after = chat.stored()
    assert after["chat"] == before["chat"] and after["updated_at"] == 1_000
    *earlier, asked, reply = after["chat"]["history"]["messages"].values()
    assert [message["content"] for message in [*earlier, asked]] == [*(m["content"] for m in history), paste]
    assert [item["output"][0]["text"] for item in reply["output"] if "output" in item] == [big]


@pytest.mark.parametrize("state", ["junk", {"version": 99, "notes": {}}, {"told": ["x" * 1_100_000]}], ids=range(3))
def test_unreadable_state_costs_a_rebuild(rig, summarised, state):
    chat, model = summarised
    copy = rig.user.post(
        "/api/v1/chats/import", {"chats": [{**chat.stored(), "meta": {FUNCTION_ID: state, "tags": ["a"]}}]}
    )
    chat.id = copy[0]["id"]
    rig.say(chat, "Three")
    until(lambda: state_of(chat)["notes"])
    assert chat.stored()["meta"]["tags"] == ["a"] and model.of_kind("summary")


@pytest.mark.faulty
def test_a_save_that_fails_costs_no_turn_and_saves_nothing_by_halves(rig):
    chat = rig.chat(rig.model(), turns(30))
    with sqlite3.connect(rig.host.folder / "webui.db", isolation_level=None) as db:
        db.execute("CREATE TRIGGER full_disk BEFORE UPDATE OF meta ON chat BEGIN SELECT RAISE(FAIL, 'full'); END")
        try:
            assert "<chat_record>" in rig.say(chat, "One").text
            rig.pause()
        finally:
            db.execute("DROP TRIGGER full_disk")
    assert not state_of(chat) and "saving a chat's state" in rig.logged()


def test_a_temporary_chat_is_summarised_and_writes_nothing(rig):
    model = rig.model(summarise=faithful)
    chat = rig.chat(model, is_temporary=True)
    rig.say(chat, "Hello")
    rig.say(chat, SECRET)
    assert f"FACTS: {SECRET}" in rig.talk(chat, range(1, 9), tokens=900)[-1].text
    with sqlite3.connect(rig.host.folder / "webui.db") as db:
        assert not db.execute(
            "SELECT id FROM chat WHERE id LIKE 'temporary:%' OR meta LIKE ?", (f'%"{model.id}"%',)
        ).fetchall()
    assert "480913" not in rig.logged()


def test_nothing_crosses_between_users_or_chats_that_open_alike(rig):
    model = rig.model(summarise=faithful)
    other, _ = rig.add_user()
    mine = [*turns(2), user(SECRET), assistant("Noted."), *turns(25, start=3), user(ASK)]
    api_call(rig.user, model, mine)
    rig.pause()
    assert f"FACTS: {SECRET}" in api_call(rig.user, model, mine).text
    assert "<model_notes>" not in api_call(other, model, mine).text
    rig.pause()
    for api in (rig.user, other):
        assert "480913" not in api_call(api, model, [*mine[:4], *mine[6:]]).text
    with Tab(other) as tab:
        assert not tab.events


def test_side_by_side_models_each_get_their_own_view(rig):
    small, large = rig.model(4_000), rig.model(32_000)
    chat = rig.chat(small, turns(30))
    for text in ("One", "Two"):
        assert not any(reply.error for reply in chat.ask(chat.question(text), models=[small.id, large.id]))
        rig.pause()
    assert "<model_notes>" in small.of_kind("chat")[-1].text
    assert len(answers_in(large.of_kind("chat")[-1].text)) == 30 and not large.of_kind("summary")


def test_state_survives_a_kill_in_the_middle_of_a_summary(rig, summarised, gate):
    done, model = summarised
    slow = rig.model(
        summarise=lambda call: (answers_in(call.text)[:1] == [1] or gate.wait()) and stand_in_summary(call)
    )
    interrupted = rig.chat(slow, turns(50))
    rig.say(interrupted, "One")
    until(lambda: state_of(interrupted)["notes"])
    rig.restart()
    gate.set()
    assert f"FACTS: {SECRET}" in rig.say(done, "Three").text
    rig.say(interrupted, "Two")
    until(lambda: state_of(interrupted)["checkpoints"][-1]["layout"]["notes"])
    assert not model.of_kind("summary")
    assert sum(1 in answers_in(call.text) for call in slow.of_kind("summary")) == 1
