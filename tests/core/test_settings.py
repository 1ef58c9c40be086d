"""Valves, as people type them."""

from dataclasses import fields

import pytest
from hypothesis import given
from hypothesis import strategies as st

from compactor.core.budget import make_budget
from compactor.core.log import Command, empty_log, parse_command
from compactor.settings.parsers import ModelChoice, parse_amount, parse_duration, parse_model_choice
from compactor.settings.resolve import PARSERS, Settings, resolve_settings
from compactor.settings.valves import AdminValves, PersonalValves

typed = st.text("0123456789.,%kKmMsh _-=:;*@\n/autoff\u00a0\uff12\u00b2") | st.text()


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        *[(text, 20_000) for text in ("20000", "20k", " 20 K ", "20,000", "20.000", "20 000", "20_000", "20'000")],
        *[(text, 20_000) for text in ("20\u00a0000", "20k tokens", "0.02M", "\uff12\uff10k")],
        *[(text, 3_500) for text in ("35%", "35 %", "0.35", "0,35", ".35", "0.350")],
        *[("1.5M", 1_500_000), ("1,5m", 1_500_000), ("1,048,576", 1_048_576), ("1,28,000", 128_000)],
        *[("OFF", 0), ("0", 0), ("80 tokens", 80)],
    ],
)
def test_amounts(text, tokens):
    assert parse_amount(text).of(10_000) == tokens


@pytest.mark.parametrize(
    ("text", "cause"),
    [("80", "ambiguous"), ("1", "ambiguous"), ("1,500k", "ambiguous"), ("1.5", "1.5k"), ("150%", "over 100%"),
     ("-5", "expected"), ("lots", "expected"), ("1.2.3", "not a number"), ("9" * 200, "longer than")],
)  # fmt: skip
def test_an_amount_that_is_wrong_or_ambiguous_names_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_amount(text)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("500ms", 0.5), ("30s", 30), ("2m", 120), ("1H", 3_600), ("90", 90), ("2 min", 120), ("1h 30m", 5_400),
     ("1,5 minutes", 90), ("1,500 ms", 1.5)],
)  # fmt: skip
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("text", "choice"),
    [("qwen3:4b @ Low", ("qwen3:4b", "low")), ("@none", ("", "none")), ("claude@20250101", ("claude@20250101", "")),
     ("@cf/meta/llama", ("@cf/meta/llama", ""))],
)  # fmt: skip
def test_model_choices(text, choice):
    assert parse_model_choice(text) == ModelChoice(*choice)


def test_the_forms_defaults_are_the_settings_defaults():
    assert resolve_settings(AdminValves().model_dump(), PersonalValves().model_dump(), ["any"]) == Settings()
    assert set(PARSERS) == {field.name for field in fields(Settings)} - {"problems"}
    assert set(PersonalValves.model_fields) <= set(PARSERS) <= set(AdminValves.model_fields)


def test_overrides_beat_the_admins_valves_and_the_users_beat_both():
    overrides = (
        "gpt*: keep_first=9\nLlama3:8B : Context_Window = 8,192, keep_first=2 compact_at=50%; llama*: max_turns=7"
    )
    admin = {"keep_first": "1", "compact_at": "10%", "model_overrides": overrides}
    settings = resolve_settings(admin, {"compact_at": "20%", "mode": "default"}, ["my-preset", "llama3:8b"])
    assert (settings.context_window, settings.keep_first, settings.max_turns) == (8_192, 2, 7)
    assert settings.compact_at.value == 0.2 and not settings.problems


def test_a_wrong_value_leaves_the_layer_below_and_says_whose_it_is():
    admin = {"compact_at": "50%", "context_window": "big", "model_overrides": "x: nope=1\nnonsense"}
    settings = resolve_settings(admin, {"compact_at": "80"}, ["x"])
    assert settings.compact_at.value == 0.5 and settings.context_window is None
    whose = sorted((problem.valve, problem.is_personal) for problem in settings.problems)
    assert whose == [("compact_at", True), ("context_window", False), *[("model_overrides", False)] * 2]


@given(st.dictionaries(st.sampled_from([*PARSERS, "model_overrides"]), typed))
def test_no_valve_text_raises_or_lifts_a_request_past_the_window(valves):
    settings = resolve_settings(valves, {}, ["model"])
    budget = make_budget(8_000, settings, empty_log(""), None)
    assert 0 <= budget.trigger <= budget.ceiling <= 8_000


@pytest.mark.parametrize(
    ("text", "command"),
    [
        *[(text, Command("compact")) for text in ("/compact", " /COMPACT  Now\n", "/ compact", "/compact.")],
        ("/Compact  keep the SQL ", Command("compact", "keep the SQL")),
        ("/context show", Command("context", "show")),
        ("/pin: Two\n  lines", Command("pin", "Two\n  lines")),
        ("<attached_files>\n<file/>\n</attached_files>\n\n/context", Command("context")),
        *[(text, None) for text in ("/compactor", "/context/file.py", "/ping", "use /compact", "/pin.py is broken")],
    ],
)
def test_commands(text, command):
    assert parse_command(text) == command


@given(st.sampled_from(["", "/", "/pin ", "/compact"]), typed)
def test_any_text_is_a_command_or_is_not(start, rest):
    command = parse_command(start + rest)
    assert command is None or (command.name in ("compact", "context", "pin") and command.argument in start + rest)
