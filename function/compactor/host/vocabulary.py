"""Loads tiktoken's vocabularies on the side. Its download has no timeout, so no turn may ever wait for it."""

import contextlib
import threading
from collections.abc import Sequence

import tiktoken

from ..core.tokens import ESTIMATE, TokenCounter
from ..settings.resolve import Settings, matches_any

DEFAULT_ENCODING = "cl100k_base"
OPENAI_MODELS = ("*gpt-4o*", "*gpt-4.1*", "*gpt-[5-9]*", "*gpt-oss*", "o[134]", "o[134]-*", "*/o[134]*")

_encodings: dict[str, tiktoken.Encoding | None] = {}


def counter_for(model_ids: Sequence[str], settings: Settings) -> TokenCounter:
    """The estimate, until the vocabulary has arrived."""
    mapping = (*settings.tokenizer_mapping, *((pattern, "o200k_base") for pattern in OPENAI_MODELS))
    own = next((name for pattern, name in mapping if matches_any(model_ids, pattern)), None)
    name = own or DEFAULT_ENCODING
    if name != ESTIMATE.name and name not in _encodings:
        _encodings[name] = None
        threading.Thread(target=_load_encoding, args=(name,), daemon=True).start()
    if (encoding := _encodings.get(name)) is None:
        return ESTIMATE
    # encode_ordinary reads <|endoftext|> as the plain text that it is.
    return TokenCounter(name, lambda text: len(encoding.encode_ordinary(text)), is_exact=own is not None)


def _load_encoding(name: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # no network, or a proxy's page in place of the file
        _encodings[name] = tiktoken.get_encoding(name)
