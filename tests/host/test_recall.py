"""Recall through the host: automatic passages, and the tool."""

import re

from chats import assistant, turns, user, words
from compactor.core.quoting import FENCE
from compactor_tools.scripted.model import Say
from compactor_tools.scripted.prompt import message_text, passages_in

HISTORY = [*turns(2), user("The broker listens on port 61616."), assistant("Noted."), *turns(25, start=3)]


def tool_names(call):
    return [tool["function"]["name"] for tool in call.body.get("tools", [])]


def test_passages_come_next_to_the_question_and_leave_the_prefix_alone(rig):
    chat = rig.chat(rig.model(), HISTORY)
    rig.say(chat, "One")
    rig.pause()
    before, asked, after = (rig.say(chat, text).body["messages"] for text in ("Go on", "Which broker port?", "Thanks"))
    assert asked[: len(before)] == before and after[: len(before)] == before
    assert "[user #5] The broker listens on port 61616." in passages_in(asked[-1]["content"])
    assert asked[-1]["content"].endswith(f"\n{FENCE}\n\nWhich broker port?")
    assert "61616" not in "".join(map(message_text, after))


def test_recall_can_be_switched_off(rig):
    rig.user_valves(recall_budget="off")
    call = rig.say(rig.chat(rig.model(), HISTORY, with_files=True), "Which broker port?")
    assert "61616" not in call.text and tool_names(call) == ["read_file"]


def test_the_tool_appears_with_the_first_compaction_and_reopens_a_masked_result(rig):
    model = rig.model()
    chat = rig.chat(model, with_files=True)
    rig.read_files(model, f"NEEDLE-77 {words(2_500)}", words(2_500, 1), words(2_500, 2))
    call = rig.say(chat, "Read them")
    assert tool_names(model.calls[0]) == ["read_file"] and tool_names(call) == ["read_file", "recall_chat"]
    assert "NEEDLE-77" not in call.text
    ref = int(re.search(r"recall_chat\(ref=(\d+)\)", call.text)[1])
    model.script.append(Say(calls=[("recall_chat", {"ref": ref})]))
    assert "page 1 of" in (result := rig.say(chat, "Open it").body["messages"][-1]["content"]) and "NEEDLE-77" in result


def test_the_tool_sees_only_the_branch_and_its_old_answers_are_not_sent_again(rig):
    model = rig.model()
    chat = rig.chat(model, HISTORY, with_files=True)

    def search():
        model.script.append(Say(calls=[("recall_chat", {"query": "broker"})]))
        return rig.say(chat, "Look it up")

    assert "61616" in search().body["messages"][-1]["content"]
    rig.user.call("DELETE", f"/api/v1/chats/{chat.id}/messages/{chat.ids[4]}")
    call = search()
    assert call.body["messages"][-1]["content"] == "Nothing in this chat matches." and "61616" not in call.text
