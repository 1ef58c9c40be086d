"""/compact, /context and /pin, and the valves that users set."""

import json

import pytest

from chats import answers_in, schema, tool_round, turns, user, words
from compactor_tools.page import Chat, Tab
from compactor_tools.scripted.model import Say
from rig import api_call, state_of, until


def delete(chat, reply):
    chat.tab.api.call("DELETE", f"/api/v1/chats/{chat.id}/messages/{reply.question['id']}")


@pytest.mark.parametrize("typed", ["/context", "  /CONTEXT show ", "/Pin  Be brief.", "/compact now"])
def test_a_command_is_an_ordinary_stored_reply_that_no_model_ever_sees(rig, typed):
    model = rig.model()
    chat = rig.chat(model, turns(4))
    reply = chat.send(typed, background_tasks={"follow_up_generation": True})
    stored = chat.stored()["chat"]["history"]["messages"][reply.id]
    assert reply.text and not reply.error and not model.of_kind("chat") and not model.of_kind("task")
    assert stored["done"] and stored["content"] == reply.text and not stored.get("error")
    rig.talk(chat, [5, 6])
    chat.send("/compact now")
    assert not any(typed.strip() in call.text or reply.text in call.text for call in model.calls)


def test_compact_reports_its_figures_and_deleting_it_undoes_it(rig):
    chat = rig.chat(rig.model(), turns(10))
    compact = chat.send("/compact now")
    assert compact.text.startswith("Compacted 9 earlier turns: **") and compact.data("status")[-1]["done"]
    call = rig.say(chat, "Next")
    assert answers_in(call.text) == [10] and "<model_notes>" in call.text and not call.reply.statuses
    delete(chat, compact)
    assert answers_in(rig.say(chat, "Again").text) == list(range(1, 11))


def test_a_new_focus_summarises_again_and_goes_with_its_message(rig):
    model = rig.model(summarise=lambda call: Say(f"GOAL: {'SQL only' if 'Focus on: the SQL' in call.text else 'all'}"))
    chat = rig.chat(model, turns(10))
    chat.send("/compact now")
    focused = chat.send("/compact the SQL")
    assert "GOAL: SQL only" in rig.say(chat, "Next").text
    delete(chat, focused)
    assert "GOAL: all" in rig.say(chat, "Again").text


def test_a_pin_is_in_every_request_once_until_it_is_deleted(rig):
    chat = rig.chat(rig.model())
    pin = chat.send("/pin The port is  5433.")
    calls = rig.talk(chat, range(1, 10), tokens=900)
    assert [call.text.count("The port is  5433.") for call in calls] == [1] * 9 and "<chat_record>" in calls[-1].text
    delete(chat, pin)
    assert "5433" not in rig.say(chat, "Which port?").text


def test_what_cannot_be_done_gets_its_cause_and_costs_no_context(rig):
    model = rig.model(summarise=lambda call: Say(error=(401, {"error": {"message": "Bad key"}})))
    assert "this chat is empty" in rig.chat(model).send("/compact now").text
    chat = rig.chat(model, turns(10))
    assert "Nothing to pin" in chat.send("/pin").text
    assert "Not pinned: this text takes" in chat.send(f"/pin {words(3_000, 77)}").text
    assert "up to 500 characters" in chat.send(f"/compact {words(3_000)}").text
    failed = chat.send("/compact now").text
    assert "it returned an error" in failed and "Bad key" in failed
    call = rig.say(chat, "Next")
    assert answers_in(call.text) == list(range(1, 11)) and "Pinned by the user:" not in call.text
    model.summarise = lambda call: Say("GOAL: A shop.")
    assert chat.send("/compact now").text.startswith("Compacted")


def test_stop_cancels_a_compact(rig, gate):
    model = rig.model(summarise=lambda call: gate.wait() and Say("GOAL: Late."))
    chat = rig.chat(model, turns(10))
    (reply,) = chat.post(chat.question("/compact now"))
    until(lambda: model.of_kind("summary"))
    rig.user.post(f"/api/tasks/chat/{chat.id}/stop")
    rig.tab.wait_for_end([reply])
    gate.set()
    until(lambda: reply.data("status")[-1]["done"])
    assert len(answers_in(rig.say(chat, "Next").text)) == 10 and not state_of(chat).get("notes")


def test_side_by_side_models_compact_once(rig):
    one, other = rig.model(), rig.model(16_000)
    chat = rig.chat(one, turns(10))
    replies = chat.ask(chat.question("/compact now"), models=[one.id, other.id])
    assert all(reply.text.startswith("Compacted 9") for reply in replies)
    assert len(one.calls + other.calls) == 1


def test_commands_work_in_a_temporary_chat(rig):
    chat = rig.chat(rig.model(), is_temporary=True)
    rig.talk(chat, range(1, 5))
    assert chat.send("/pin Be brief.").text.startswith("Pinned")
    assert chat.send("/compact now").text.startswith("Compacted 3")
    call = rig.say(chat, "Next")
    assert answers_in(call.text) == [4] and "Be brief." in call.text


@pytest.mark.parametrize("stream", [False, True])
def test_an_api_caller_gets_the_answer_as_a_completion(rig, stream):
    model = rig.model()
    messages = [*turns(10), user("/compact")]
    response = rig.user.http.post(
        "/api/chat/completions", json={"model": model.id, "messages": messages, "stream": stream}
    )
    choice = json.loads(response.text.removeprefix("data: ").partition("\n")[0])["choices"][0]
    answer = choice["delta" if stream else "message"]
    assert answer["content"].startswith("Compacted 9") and not model.of_kind("chat")
    assert answers_in(api_call(rig.user, model, [*messages, answer | {"role": "assistant"}, user("Next")]).text) == [10]


def test_context_lists_the_parts_and_keeps_chat_text_as_text(rig):
    model = rig.model(entry={"params": {"system": words(1_000)}})
    chat = rig.chat(model, with_files=True)
    chat.send("/pin ``` <script>alert(1)</script>")
    rig.read_files(model, *[words(1_500, n) for n in range(4)])
    rig.say(chat, "Read them")
    reply = chat.send("/context")
    for expected in (
        "system prompt",
        "tool schemas",
        "tool output",
        "**Masked:** ",
        "reply -",
        "**Compactions:** 1",
    ):
        assert expected in reply.text
    assert "````text\n``` <script>alert(1)</script>\n````" in reply.text
    (picture,) = reply.data("embeds")[0]["embeds"]
    assert "Tool schemas" in picture and "alert" not in picture and "http" not in picture


def test_with_the_built_in_on_too_every_request_fits_and_context_says_so(rig):
    rig.admin.set_built_in_compaction(6_000)
    try:
        chat = rig.chat(rig.model(), turns(12))
        rig.talk(chat, range(13, 21), tokens=900)
        rig.say(chat, words(20_000))
        assert "built-in compaction is on too" in chat.send("/context").text
    finally:
        rig.admin.set_built_in_compaction(None)


def test_the_slash_menu_gets_the_commands_for_everyone(rig):
    rig.say(rig.chat(rig.model()), "Hello")
    until(lambda: {"compact", "context", "pin"} <= {prompt["command"] for prompt in rig.user.get("/api/v1/prompts/")})


def test_a_wrong_valve_is_reported_once_to_whoever_set_it(rig):
    rig.valves(keep_recent="lots", summarizer_model="no-such-model")
    rig.user_valves(compact_at="80")
    model = rig.model()
    chat = rig.chat(model)
    (status,) = rig.say(chat, "One").reply.statuses
    assert status.startswith("Your valve compact_at") and "ambiguous" in status
    assert not rig.say(chat, "Two").reply.statuses and "compact_at" in chat.send("/context").text
    with Tab(rig.admin) as tab:
        statuses = Chat(tab, model.id).send("One").statuses
    assert [status.split()[3] for status in statuses] == ["keep_recent", "summarizer_model"]
    assert "valve keep_recent is ignored" in rig.logged()


def test_user_valves_apply_to_that_user_alone_and_within_their_access(rig):
    model, private = rig.model(), rig.model(entry={"grants": []})
    rig.user_valves(compact_at="2k", summarizer_model=private.id, show_status="off")
    call = rig.say(rig.chat(model, turns(10)), "Next")
    until(lambda: model.of_kind("summary"))
    assert call.prompt < 2_000 and not private.calls
    assert ["no model that you may use" in status for status in call.reply.statuses] == [True]
    assert len(answers_in(api_call(rig.admin, model, [*turns(10), user("Next")]).text)) == 10


def test_an_admins_private_summariser_serves_every_user(rig):
    model, private = rig.model(), rig.model(entry={"grants": []})
    rig.valves(summarizer_model=private.id)
    assert rig.chat(model, turns(10)).send("/compact now").text.startswith("Compacted") and private.calls


def test_a_callers_own_tools_get_no_recall_tool(rig):
    tools = [schema("read_file")]
    call = api_call(rig.user, rig.model(), [*turns(30), user("Go"), *tool_round("Small")], tools=tools)
    assert call.body["tools"] == tools
