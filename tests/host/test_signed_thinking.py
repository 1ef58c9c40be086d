"""Claude's rule: a thinking block is accepted only unchanged, and behind the very prompt that it was signed for."""

import hashlib
import json

import pytest

from chats import answer, question, words
from compactor_tools.scripted.model import Say, stand_in_summary
from compactor_tools.scripted.prompt import message_text

REFUSAL = Say(error=(400, {"error": {"message": "Invalid signature in thinking block"}}))


def signature(body, end):
    prefix = [(message["role"], message_text(message)) for message in body["messages"][:end]]
    return hashlib.sha256(json.dumps([body.get("tools"), prefix]).encode()).hexdigest()


def signatures_in(call):
    return [
        (at, detail["signature"])
        for at, message in enumerate(call.body["messages"])
        for detail in message.get("reasoning_details") or []
    ]


def is_valid(call):
    return all(signed == signature(call.body, at) for at, signed in signatures_in(call))


def signing_model(rig, replies):
    def chat(call):
        say = next(replies)
        block = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0, "text": "Let me think."}
        say.extra = {"reasoning_details": [{**block, "signature": signature(call.body, None)}]}
        return say if is_valid(call) else REFUSAL

    return rig.model(chat=chat, summarise=lambda call: stand_in_summary(call) if is_valid(call) else REFUSAL)


@pytest.mark.parametrize("first_turn", [question(0), "/pin Answer in French."], ids=["plain", "pinned"])
def test_turns_and_summaries_are_accepted_through_a_compaction(rig, first_turn):
    model = signing_model(rig, (Say(answer(number, 600)) for number in range(99)))
    chat = rig.chat(model)
    chat.send(first_turn)
    for number in range(1, 14):
        call = rig.say(chat, question(number))
        rig.pause(0.25)
    assert "<model_notes>" in call.text and all(map(is_valid, model.calls))
    assert signatures_in(model.of_kind("chat")[2]) and signatures_in(model.of_kind("summary")[0])


def test_a_tool_loop_is_accepted_while_its_results_are_masked(rig):
    rig.provider.files["big.txt"] = words(1_500)
    rounds = [Say(calls=[("read_file", {"path": "big.txt"})]) for _ in range(8)]
    model = signing_model(rig, iter([*rounds, Say("Read."), Say("You're welcome.")]))
    chat = rig.chat(model, with_files=True)
    assert "masked" in rig.say(chat, "Read it eight times").text
    rig.say(chat, "Thanks")
    assert all(map(is_valid, model.calls)) and signatures_in(model.of_kind("chat")[1])
