"""What only a real, multilingual model can show."""

import os
import re

import pytest

from compactor_tools import page
from compactor_tools.scripted.relay import Relay
from garden_in_german import GARDEN
from rig import LLAMA_CPP
from trip_in_portuguese import RULE, TRIP

URL = os.environ.get("REAL_MODEL_URL")
PORTUGUESE = re.compile(r"\b(?:de|da|com|para|em|que|não|uma|os|e)\b")
GERMAN = re.compile(r"\b(?:der|die|das|und|mit|im|ein|eine|einen|ist)\b")
ENGLISH = re.compile(r"\b(?:the|and|with|to|of|in|for|is)\b")
ENGLISH_NOT_GERMAN = re.compile(r"\b(?:the|and|with|to|of|for|is)\b")

pytestmark = pytest.mark.skipif(not URL, reason="needs a multilingual model's address in REAL_MODEL_URL")


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(page, "TURN_TIMEOUT_SECONDS", 900)


def compacted_in_its_language(rig, history, question, language, english=ENGLISH):
    real = Relay(URL, answer_tokens=80)
    chat = rig.chat(rig.model(listing=LLAMA_CPP, chat=real, summarise=real), history)
    assert chat.send("/compact now").text.startswith("Compacted")
    call = rig.say(chat, question)
    notes = re.search(r"oldest first:\n(GOAL.*)</model_notes>", call.text, re.DOTALL)[1]
    for text in (notes, call.reply.text):
        assert language.search(text) and not english.search(text), text
    return call


def test_a_portuguese_chat_stays_in_portuguese_and_keeps_its_rule(rig):
    assert f"{RULE}\n</user_rules>" in compacted_in_its_language(rig, TRIP, "O que falta tratar?", PORTUGUESE).text


def test_a_german_chat_stays_in_german(rig):
    compacted_in_its_language(rig, GARDEN, "Was ist noch offen?", GERMAN, ENGLISH_NOT_GERMAN)
