"""Finding the window through the host, with no set-up."""

import pytest

from chats import answers_in, turns
from compactor_tools.page import Chat
from compactor_tools.scripted.model import Say
from overflows import STATED, UNSTATED
from rig import LLAMA_CPP, until


@pytest.mark.parametrize("listing", [{"meta": {"n_ctx": 4_096}}, {"max_model_len": 4_096}], ids=["llama.cpp", "vllm"])
def test_a_preset_gets_its_base_models_window(rig, listing):
    base = rig.model(4_096, listing=listing)
    rig.admin.describe_model(f"{base.id}-preset", base=base.id, meta={"capabilities": {"builtin_tools": False}})
    rig.admin.models()
    chat = Chat(rig.tab, f"{base.id}-preset")
    chat.load(turns(20))
    assert not chat.send("Next").error
    assert "4,096 tokens, from the provider's model list" in chat.send("/context").text


def test_a_guess_is_labelled_and_the_valve_beats_it(rig):
    model = rig.model(200_000, listing={})
    chat = rig.chat(model, turns(85))
    assert len(answers_in(rig.say(chat, "Next").text)) == 85
    assert "128,000 tokens, from a guess" in chat.send("/context").text
    rig.valves(model_overrides="MODEL-*: context_window = 200,000")
    assert "200,000 tokens, from the context_window valve" in chat.send("/context").text


@pytest.mark.parametrize("error", [*STATED.values(), *UNSTATED.values()], ids=[*STATED, *UNSTATED])
def test_after_one_overflow_error_the_retry_fits(rig, error):
    chat = rig.chat(rig.model(listing={}, overflow=error), turns(30))
    failed = chat.send("Next")
    assert failed.error
    assert not chat.regenerate(failed).error


def test_a_wrong_window_is_corrected_for_the_users_other_chats_too(rig):
    model = rig.model(listing={"context_length": 32_000})
    chat = rig.chat(model, turns(30))
    assert chat.send("Next").error
    rig.say(chat, "Again")
    other = rig.chat(model, turns(30))
    rig.say(other, "Next")
    assert "8,000 tokens, from the provider's overflow error" in other.send("/context").text


def test_ollama_is_guessed_small_until_loaded_and_remembered_once_unloaded(rig):
    model = rig.model(32_768, is_ollama=True)
    chat = rig.chat(model, turns(20))
    assert "4,096 tokens, from a guess" in chat.send("/context").text
    rig.say(chat, "One")
    rig.pause()
    assert len(answers_in(rig.say(chat, "Two").text)) == 20 and not model.of_kind("summary")
    rig.pause()
    model.loaded_window = None
    assert "32,768 tokens, from Ollama's report" in chat.send("/context").text


def test_side_calls_carry_the_chats_num_ctx(rig):
    model = rig.model(2_048, is_ollama=True)
    rig.say(rig.chat(model, turns(30)), "Next", params={"num_ctx": 8_000, "stop": ["\\n"]})
    until(lambda: model.of_kind("warm"))
    assert {call.body["options"]["num_ctx"] for call in model.calls} == {8_000}
    assert not any(call.refusal or "stop" in call.body["options"] for call in model.of_kind("summary"))


def test_only_a_self_hosted_model_writes_its_notes_at_a_low_temperature(rig):
    ollama, llama_cpp, hosted = rig.model(is_ollama=True), rig.model(listing=LLAMA_CPP), rig.model()
    for model in (ollama, llama_cpp, hosted):
        rig.chat(model, turns(5)).send("/compact now", params={"temperature": 1})
    assert ollama.calls[0].body["options"]["temperature"] == llama_cpp.calls[0].body["temperature"] == 0.3
    assert hosted.calls[0].body["temperature"] == 1


def test_ollamas_count_after_truncation_does_not_stop_compaction(rig):
    model = rig.model(is_ollama=True, chat=lambda call: Say("Noted.", usage={"prompt_eval_count": 4_002}))
    chat = rig.chat(model, turns(33))
    rig.say(chat, "One", params={"num_ctx": 16_000})
    assert "<chat_record>" in rig.say(chat, "Two", params={"num_ctx": 8_000}).text


def test_usage_calibrates_the_count(rig):
    chat = rig.chat(rig.model(), turns(10))
    call = rig.say(chat, "Next")
    text = chat.send("/context").text
    shown = int(text.partition("**In use:** ")[2].split()[0].replace(",", ""))
    assert "calibrated" in text and 0 < shown - call.prompt < 30
