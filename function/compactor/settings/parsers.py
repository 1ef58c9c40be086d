"""Reads valve text as people type it. Each parser returns a value, or raises ValueError with the cause."""

import re
import unicodedata
from dataclasses import dataclass

MAX_VALUE_CHARS = 100
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
ENCODINGS = ("cl100k_base", "o200k_base", "estimate")
AMOUNT = re.compile(r"(?P<number>[0-9.,]+)(?P<unit>k|m|%|)(?P<named>tokens?)?")
DURATION_PART = re.compile(r"([0-9.,]+)(ms|milliseconds?|h(?:ours?|rs?)?|m(?:inutes?|ins?)?|s(?:econds?|ecs?)?|$)")
ASSIGNMENT = re.compile(r"(?:^|[\s,:])([A-Za-z][\w-]{0,40})\s*=")


@dataclass(frozen=True)
class Amount:
    """A number of tokens, or a share of the window."""

    value: float
    is_share: bool = False

    def of(self, window: int) -> int:
        return round(self.value * window if self.is_share else self.value)


@dataclass(frozen=True)
class ModelChoice:
    id: str = ""
    """Empty means the chat's own model."""
    effort: str = ""


def parse_amount(text: str) -> Amount:
    bare = _bare(text)
    if bare in ("off", "none"):
        return Amount(0)
    match = AMOUNT.fullmatch(bare)
    if not match:
        raise ValueError("expected an amount such as 20000, 20k, 35% or auto")
    unit = match["unit"]
    number = _number(match["number"], whole=not unit)
    if unit == "%":
        if number > 100:
            raise ValueError("a share cannot be over 100%")
        return Amount(number / 100, is_share=True)
    if unit:
        return Amount(number * (1_000 if unit == "k" else 1_000_000))
    if 0 < number < 1:
        return Amount(number, is_share=True)
    if not number.is_integer():
        raise ValueError(f"it is neither a share below 1 nor a whole number; did you mean {number:g}k?")
    if 0 < number < 100 and not match["named"]:
        raise ValueError(f"it is ambiguous; write {number:g}%, {number:g}k or {number:g} tokens")
    return Amount(number)


def parse_positive_amount(text: str) -> Amount:
    amount = parse_amount(text)
    if not amount.value:
        raise ValueError("it must be above zero")
    return amount


def parse_window(text: str) -> int:
    amount = parse_amount(text)
    if amount.is_share or amount.value < 512:
        raise ValueError("expected a number of tokens, 512 or more, such as 8192 or 128k")
    return round(amount.value)


def parse_count(text: str) -> int:
    bare = _bare(text)
    if bare in ("off", "none"):
        return 0
    if not re.fullmatch(r"[0-9.,]+", bare) or not (number := _number(bare, whole=True)).is_integer():
        raise ValueError("expected a whole number")
    return int(number)


def parse_duration(text: str) -> float:
    """Seconds, from `500ms`, `30s`, `2 min`, `1h30m` or a bare number."""
    bare = _bare(text)
    if not bare or DURATION_PART.sub("", bare):
        raise ValueError("expected a duration such as 30s, 2m or 1h")
    seconds = 0.0
    for number, unit in DURATION_PART.findall(bare):
        scale = 0.001 if unit.startswith(("ms", "mil")) else {"h": 3600, "m": 60}.get(unit[:1], 1)
        seconds += _number(number, whole=scale <= 1) * scale
    if not seconds:
        raise ValueError("it must be above zero")
    return seconds


def parse_switch(text: str) -> bool:
    bare = _bare(text)
    if bare not in ("on", "true", "yes", "1", "off", "false", "no", "0"):
        raise ValueError("expected on or off")
    return bare in ("on", "true", "yes", "1")


def parse_mode(text: str) -> str:
    if (bare := _bare(text)) not in ("auto", "manual"):
        raise ValueError("expected auto or manual")
    return bare


def parse_names(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\s,;]+", text.casefold()))


def parse_model_choice(text: str) -> ModelChoice:
    name, at, effort = (part.strip() for part in text.rpartition("@"))
    if at and effort.casefold() in EFFORTS:
        return ModelChoice(name, effort.casefold())
    if at and not name and "/" not in effort:
        raise ValueError(f"the effort must be one of {', '.join(EFFORTS)}")
    return ModelChoice(text.strip())  # some providers' ids hold an @ of their own


def parse_tokenizer_mapping(text: str) -> tuple[tuple[str, str], ...]:
    pairs = []
    for item in filter(str.strip, re.split(r"[,;\n]", text.casefold())):
        pattern, _, encoding = (part.strip() for part in item.rpartition("="))
        if not pattern or encoding not in ENCODINGS:
            raise ValueError(f"expected pattern=encoding, with one of {', '.join(ENCODINGS)}")
        pairs.append((pattern, encoding))
    return tuple(pairs)


def parse_override(line: str) -> tuple[str, dict[str, str]]:
    """`pattern: valve=value, valve=value`. Model ids hold colons and values hold commas, so only `valve=` splits."""
    pattern, *pieces = ASSIGNMENT.split(line)
    pattern = pattern.strip().removesuffix(":").strip().casefold()
    if not pattern or not pieces:
        raise ValueError("expected a line such as llama3*: context_window=8k, keep_recent=2k")
    names = [name.casefold().replace("-", "_") for name in pieces[::2]]
    return pattern, dict(zip(names, [value.strip(" \t\r,") for value in pieces[1::2]], strict=True))


def _bare(text: str) -> str:
    if len(text) > MAX_VALUE_CHARS:
        raise ValueError(f"it is longer than {MAX_VALUE_CHARS} characters")
    return re.sub(r"[\s_'\u2019]", "", unicodedata.normalize("NFKC", text)).casefold()


def _number(digits: str, *, whole: bool) -> float:
    """`whole` says that a fraction would make no sense here, so `1.500` can only be fifteen hundred."""
    if re.fullmatch(r"[1-9][0-9]{0,2}(?:([.,])[0-9]{2,3}(?=\1))*[.,][0-9]{3}", digits):
        if not whole:
            raise ValueError(f"{digits} is ambiguous; its separator may mark thousands or a fraction")
        return float(re.sub(r"[.,]", "", digits))
    if not re.fullmatch(r"[0-9]*[.,]?[0-9]+", digits):
        raise ValueError(f"{digits} is not a number")
    return float(digits.replace(",", "."))
