"""Where the window comes from, and counting against a real tokenizer."""

import base64
import json
import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chats import chinese, digit_log, words
from compactor.core.tokens import ESTIMATE, TokenCounter
from compactor.core.windows import Window, corrected, learn_limit, listed_window, window_by_name
from compactor_tools.scripted.prompt import tokens_of
from overflows import STATED, UNSTATED

FAILED = {"found": 128_000, "used": 128_000, "sent": 40_000, "accepted": 0}


@pytest.mark.parametrize(
    "listing",
    [
        {"meta": {"n_ctx": 4_096, "n_ctx_train": 131_072}},
        {"max_model_len": 4_096},
        {"context_length": 200_000, "top_provider": {"context_length": 4_096}},
        {"context_length": 4_096, "top_provider": {"context_length": None}},
        {"max_input_tokens": 4_096.0},
        {"context_window": "4096"},
        {"max_context_length": 4_096, "meta": "text"},
    ],
)
def test_listing_fields(listing):
    assert listed_window(listing) == 4_096


@pytest.mark.parametrize(
    ("name", "tokens"),
    [("gpt-4o-mini", 128_000), ("openai/GPT-5.4", 922_000), ("gpt-5.4-mini", 272_000), ("gpt-5.1-chat-latest", 128_000),
     ("o3", 200_000), ("claude-sonnet-4-6", 1_000_000), ("claude-sonnet-4-20250514", 200_000)],
)  # fmt: skip
def test_hosted_families(name, tokens):
    assert window_by_name(name) == Window(tokens, "a table of hosted model families")


def test_an_unknown_model_gets_a_labelled_guess():
    assert window_by_name("our-own-model").is_guess


@pytest.mark.parametrize("template", STATED.values(), ids=STATED)
@pytest.mark.parametrize("limit", ["32768", "32,768"])
def test_a_stated_limit_is_learned(template, limit):
    error = json.dumps([{"error": {"metadata": {"raw": template.format(limit=limit, size=40_000)}}}])
    assert learn_limit(error, **FAILED).tokens == 32_768


@pytest.mark.parametrize("error", UNSTATED.values(), ids=UNSTATED)
def test_an_unstated_limit_falls_back_to_what_is_known_to_work(error):
    assert learn_limit(error, **FAILED).tokens == 8_000
    assert learn_limit(error, **FAILED | {"accepted": 31_000}).tokens == 31_000


def test_a_right_window_that_overflowed_is_shrunk():
    error = STATED["openai"].format(limit=8_000, size=8_500)
    assert learn_limit(error, found=8_000, used=8_000, sent=6_600, accepted=0).tokens < 6_600 * 8_000 / 8_500


@pytest.mark.parametrize("error", ["Invalid API key", "Rate limit reached on tokens per minute (TPM): Limit 6000"])
def test_other_errors_teach_nothing(error):
    assert learn_limit(error, **FAILED) is None


def test_a_lesson_lapses_when_the_window_is_changed():
    limit = learn_limit(STATED["xai"].format(limit=8_000, size=9_000), **FAILED)
    assert corrected(Window(128_000, "guess"), [limit]).tokens == 8_000
    assert corrected(Window(200_000, "valve"), [limit]).tokens == 200_000


@given(st.sampled_from(["{size}", *STATED.values()]), st.text("0123456789,. \u0663x"), st.text())
def test_any_error_teaches_a_usable_window_or_nothing(template, limit, size):
    learned = learn_limit(template.format(limit=limit, size=size), **FAILED)
    assert learned is None or 512 <= learned.tokens <= 128_000


@pytest.mark.parametrize(
    "text",
    [
        words(2_000),
        Path(random.__file__).read_text(encoding="utf-8"),
        chinese(2_000),
        digit_log(50),
        base64.b64encode(random.Random(0).randbytes(3_000)).decode(),
        "Пожалуйста, перенеси сервер на другой порт до пятницы. " * 40,
        "Siirrä palvelin toiseen porttiin ennen perjantaita. " * 40,
        "कृपया शुक्रवार से पहले सर्वर को दूसरे पोर्ट पर ले जाएँ। " * 40,
    ],
    ids=["english", "python", "chinese", "digits", "base64", "russian", "finnish", "hindi"],
)
def test_the_estimate_errs_high(text):
    assert 0.97 <= ESTIMATE.text(text) / len(tokens_of(text)) <= 2


def test_a_mapped_tokenizer_is_taken_at_its_word_and_another_gets_a_margin():
    def by_spaces(text):
        return len(text.split())

    assert TokenCounter("spaces", by_spaces, is_exact=True).text("the 123456 thing") == 3
    assert TokenCounter("spaces", by_spaces).text("the 123456 thing") >= 7
