"""Every request fits, on default valves, whatever the chat holds."""

import base64
import io

import pytest
from PIL import Image

from chats import answers_in, assistant, chinese, digit_log, image, question, schema, tool_round, turns, user, words
from compactor.core.quoting import FENCE
from compactor_tools.bundle import FUNCTION_ID, function_text
from compactor_tools.scripted.model import Say
from compactor_tools.scripted.prompt import message_text
from rig import api_call, state_of, until


def png():
    data = io.BytesIO()
    Image.new("RGB", (8, 8)).save(data, "PNG")
    return {"type": "image", "url": f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"}


def test_a_request_with_room_to_spare_is_unchanged(rig):
    model = rig.model(32_000, built_in_tools=True, entry={"params": {"system": "Be brief."}})
    chat = rig.chat(model, turns(8))
    with_filter = rig.say(chat, "And now?")
    rig.admin.switch_function(FUNCTION_ID, is_active=False, is_global=True)
    try:
        chat.regenerate(with_filter.reply)
    finally:
        rig.install()
    assert model.calls[-1] is not with_filter
    assert model.calls[-1].body == with_filter.body


def test_an_api_request_with_room_to_spare_is_unchanged(rig):
    messages = [user("Go <|endoftext|>"), *(m for n in range(30) for m in tool_round(words(20, n), first_id=n))]
    tools = [schema("read_file")]
    call = api_call(rig.user, rig.model(16_000), messages, tools=tools)
    assert (call.body["messages"], call.body["tools"]) == (messages, tools)


def test_a_paste_three_times_the_window_keeps_its_question(rig):
    model = rig.model()
    chat = rig.chat(model, turns(2))
    call = rig.say(chat, f"Start of paste. {words(24_000)} So what is the answer?")
    text = message_text(call.body["messages"][-1])
    assert "Start of paste." in text and text.endswith("So what is the answer?")
    assert call.prompt > 4_000
    assert "its middle was cut" in call.reply.statuses[-1]
    assert "So what is the answer?" in rig.say(chat, "Are you sure?").text


def test_a_2_mb_tool_result(rig):
    model = rig.model()
    rig.read_files(model, "FIRST " + words(2_000) * 220 + " LAST")
    call = rig.say(rig.chat(model, with_files=True), "Read it.")
    result = call.body["messages"][-1]["content"]
    assert result.startswith("FIRST") and result.endswith("LAST")
    assert "The output of read_file is too large" in call.reply.statuses[-1]


def test_14_large_tool_rounds_keep_the_question_and_the_newest_result(rig):
    model = rig.model()
    files = [f"[file{n}] {words(2_000, n)}" for n in range(14)]
    rig.read_files(model, *files)
    chat = rig.chat(model, turns(3), with_files=True)
    reply = rig.say(chat, "Read all fourteen.").reply
    calls = model.of_kind("chat")
    assert [call.body["messages"][-1]["content"] for call in calls[1:]] == files
    assert all(call.text.count("Read all fourteen.") == 1 for call in calls)
    assert not chat.regenerate(reply).error
    chat.leaf = reply.id
    assert not chat.regenerate(reply, id=reply.id, assistant_message_id=reply.id).error


def test_an_existing_chat_ten_windows_long_is_answered_at_once_and_then_summarised(rig):
    model = rig.model()
    chat = rig.chat(model, turns(220))
    first = rig.say(chat, "And now?")
    assert model.calls[0] is first
    assert 220 in answers_in(first.text) and question(1) in first.text
    until(lambda: "Earlier turns summarised." in first.reply.statuses)
    assert any(status.startswith("Summarising earlier turns: 3 of") for status in first.reply.statuses)
    summarised = answers_in("".join(call.text for call in model.of_kind("summary")))
    assert set(summarised) | set(answers_in(first.text)) == set(range(1, 221))
    assert not any(call.refusal for call in model.calls)
    assert "<model_notes>" in rig.say(chat, "Go on.").text


@pytest.mark.parametrize("text", [lambda n: chinese(900, n), lambda n: digit_log(25, n)], ids=["chinese", "digits"])
def test_text_that_takes_many_tokens(rig, text):
    model = rig.model()
    chat = rig.chat(model, turns(8))
    rig.say(chat, "So far it was English.")
    for number in range(8):
        rig.say(chat, text(number))
    rig.say(chat, text(0) * 12)
    rig.pause()
    assert not any(call.refusal for call in model.calls)


def test_16_images_over_a_chat_and_in_one_message(rig):
    model = rig.model()
    chat = rig.chat(model)
    for number in range(16):
        call = rig.say(chat, f"Picture {number}", files=[png()])
        assert call.body["messages"][-1]["content"][-1]["type"] == "image_url"
    call = rig.say(chat, "All at once", files=[png()] * 16)
    assert "All at once" in call.text
    assert "some images were left out" in call.reply.statuses[-1]


def test_a_3_mb_image_has_a_flat_cost_and_never_reaches_the_summariser_as_text(rig):
    model = rig.model()
    messages = [user([{"type": "text", "text": "Look"}, image(3_000_000)]), assistant("Seen."), user("And?")]
    assert api_call(rig.user, model, messages).body["messages"] == messages
    inline = f"A screenshot: data:image/png;base64,{'QUJD' * 750_000}"
    api_call(rig.user, model, [*messages, *tool_round(inline), assistant("Done."), *turns(30), user("Next")])
    until(lambda: model.of_kind("summary"))
    rig.pause()
    assert not any("QUJDQUJD" in call.text or "AAAAAAAA" in call.text for call in model.of_kind("summary"))


def test_a_smaller_model_fits_and_a_larger_one_gets_the_originals_back(rig):
    large, small = rig.model(32_000), rig.model(4_000)
    chat = rig.chat(large, turns(40))
    assert answers_in(rig.say(chat, "One").text) == list(range(1, 41))
    chat.model = small.id
    assert len(answers_in(rig.say(chat, "Two").text)) < 10
    rig.pause()
    chat.model = large.id
    call = rig.say(chat, "Three")
    assert answers_in(call.text) == list(range(1, 41)) and "<chat_record>" not in call.text


def test_a_4k_window_with_the_hosts_default_tools(rig):
    roomy, model = rig.model(32_000, built_in_tools=True), rig.model(4_096, built_in_tools=True)
    assert len(rig.say(rig.chat(roomy), "Hi").body["tools"]) >= 25
    calls = rig.talk(rig.chat(model), range(1, 11), tokens=200)
    names = [{tool["function"]["name"] for tool in call.body["tools"]} - {"recall_chat"} for call in calls]
    assert names[0] and all(offered == names[0] for offered in names)
    assert sum("tools withheld" in status for call in calls for status in call.reply.statuses) == 1


def test_schemas_and_the_models_system_prompt_are_counted(rig):
    model = rig.model(entry={"params": {"system": f"MARKER {words(1_000)}"}})
    tools = [schema(f"tool_{n}", 250) for n in range(10)]
    call = api_call(rig.user, model, [*turns(12), user("Next")], tools=tools)
    assert call.body["tools"] == tools and "<chat_record>" in call.text


def test_the_system_prompt_is_first_verbatim_and_once_in_every_request(rig):
    model = rig.model(entry={"params": {"system": "MARKER of the model."}})
    chat = rig.chat(model, with_files=True, extras={"messages": [{"role": "system", "content": "MARKER of the chat."}]})
    for number in range(6):
        rig.read_files(model, words(200))
        rig.say(chat, f"{question(number)} {words(1_800, number)}")
        rig.pause(0.2)
    assert len(state_of(chat)["checkpoints"]) >= 2
    for call in model.calls:
        if "<chat_transcript>" not in call.text and not call.text.startswith("<model_notes>"):
            assert call.body["messages"][0]["content"] == "MARKER of the model.\nMARKER of the chat."
            assert call.text.count("MARKER") == 2


def test_max_tokens_is_reserved_and_lowered_only_when_it_cannot_be_had(rig):
    model = rig.model()
    call = rig.say(rig.chat(model, turns(14)), "Next", params={"max_tokens": 4_000})
    assert call.prompt <= 4_000 and call.body["max_tokens"] == 4_000

    model = rig.model()
    call = rig.say(rig.chat(model), "Hi", params={"max_tokens": 8_000})
    rig.pause()
    assert "max_tokens" in call.reply.statuses[-1] and 7_000 < call.body["max_tokens"] < 8_000
    assert not model.of_kind("summary")


def test_a_failed_reply_leaves_a_valid_history(rig):
    model = rig.model()
    chat = rig.chat(model)
    model.script.append(Say(error=(500, {"error": {"message": "The model crashed."}})))
    assert chat.send("First").error
    assert rig.say(chat, "Second").body["messages"] == [user("First\n\nSecond")]


def test_odd_text_gets_through(rig):
    model = rig.model()
    call = api_call(rig.user, model, [user("a\x00b"), assistant("c"), user("x" * 36_000_000 + " The end?")])
    assert call.text.endswith("The end?")


def test_a_lone_surrogate_is_summarised_recalled_and_sent_as_it_came(rig):
    odd = "The broker \ud83d listens on port 61616."
    model = rig.model(summarise=lambda call: Say("GOAL: Half an emoji \ud83d."))
    history = [user(f"/pin {odd}"), assistant("Pinned."), *turns(2), user(f"{odd} Really."), *turns(30, start=3)[1:]]
    api_call(rig.user, model, [*history, user("Next")])
    call = until(
        lambda: "Half an" in (sent := api_call(rig.user, model, [*history, user("Which broker port?")])).text and sent
    )
    assert f"Pinned by the user:\n{FENCE}\n{odd}" in call.text and f"[user #5] {odd}" in call.text


def test_a_filter_on_one_model_leaves_the_others_alone(rig):
    attached, other = rig.model(entry={"meta": {"filterIds": [FUNCTION_ID]}}), rig.model()
    rig.admin.switch_function(FUNCTION_ID, is_active=True, is_global=False)
    try:
        rig.say(rig.chat(attached, turns(30)), "Next")
        assert "maximum context length" in rig.chat(other, turns(30)).send("Next").error
    finally:
        rig.install()


@pytest.mark.faulty
def test_a_fault_of_our_own_is_logged_without_chat_text_and_the_turn_fits(rig):
    rig.install(f"{function_text()}\ndef make_view(scene, **_):\n    raise KeyError(scene.log.entries[-1].text)\n")
    try:
        call = rig.say(rig.chat(rig.model(), turns(40)), "My private question")
    finally:
        rig.install()
    assert call.body["messages"][-1] == user("My private question") and 40 in answers_in(call.text)
    assert "failed while fitting a request: KeyError" in rig.logged()
    assert "My private question" not in rig.logged()
