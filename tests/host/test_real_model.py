"""What only a real, multilingual model can show."""

import os
import re

import pytest

from compactor_tools import page
from compactor_tools.scripted.relay import Relay
from rig import LLAMA_CPP
from trip_in_portuguese import RULE, TRIP

URL = os.environ.get("REAL_MODEL_URL")
PORTUGUESE = re.compile(r"\b(?:de|da|com|para|em|que|não|uma|os|e)\b")
ENGLISH = re.compile(r"\b(?:the|and|with|to|of|in|for|is)\b")

pytestmark = pytest.mark.skipif(not URL, reason="needs a multilingual model's address in REAL_MODEL_URL")


def test_a_portuguese_chat_stays_in_portuguese_and_keeps_its_rule(rig, monkeypatch):
    monkeypatch.setattr(page, "TURN_TIMEOUT_SECONDS", 900)
    real = Relay(URL, answer_tokens=80)
    chat = rig.chat(rig.model(listing=LLAMA_CPP, chat=real, summarise=real), TRIP)
    assert chat.send("/compact now").text.startswith("Compacted")
    call = rig.say(chat, "O que falta tratar?")
    notes = re.search(r"oldest first:\n(GOAL.*)</model_notes>", call.text, re.DOTALL)[1]
    for text in (notes, call.reply.text):
        assert PORTUGUESE.search(text) and not ENGLISH.search(text), text
    assert f"{RULE}\n</user_rules>" in call.text
