"""A local Open WebUI with the filter on and a long sample chat."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import httpx

from .api import HostError
from .facts import RULE, make_facts, mention_in_passing
from .install import install
from .launcher import Host
from .page import Chat, Tab
from .sample import as_messages, work_chat
from .scripted.model import Call, Say, ScriptedModel
from .scripted.prompt import passages_in
from .scripted.server import Provider

STAND_IN = "scripted-stand-in"
SAMPLE_TURNS = 40


@dataclass(frozen=True)
class Demo:
    host: Host
    chat_url: str
    model: str
    question: str
    """Something to ask that only the chat's early turns can answer."""


@contextlib.contextmanager
def running_demo(*, model_url: str, model_key: str, ollama_url: str, port: int) -> Iterator[Demo]:
    has_ollama = not model_url and _has_models(ollama_url)
    with tempfile.TemporaryDirectory() as folder, Provider() as provider:
        openai_url = model_url or ("" if has_ollama else f"{provider.url}/v1")
        env = {"OPENAI_API_KEY": model_key, "HTTPS_PROXY": "", "ENABLE_EVALUATION_ARENA_MODELS": "false"}
        env |= {} if model_url or has_ollama else {"HTTPS_PROXY": provider.url}
        with Host(Path(folder), openai_url=openai_url, ollama_url=ollama_url * has_ollama, port=port, env=env) as host:
            admin = host.sign_up()
            if not model_url and not has_ollama:
                provider.add(
                    admin,
                    ScriptedModel(STAND_IN, 8_192, chat=_describe_request),
                    name="Scripted stand-in (not a real model)",
                )
            model = next((model_id for model_id in admin.models() if "embed" not in model_id), None)
            if model is None:
                raise HostError(
                    f"{model_url} lists no model. It should be an OpenAI-compatible base URL, ending in /v1."
                )
            install(admin, [])
            exchanges, facts = work_chat(SAMPLE_TURNS, tokens_out=220), make_facts()[:10]
            exchanges[0].question = f"{RULE} {exchanges[0].question}"
            for exchange, fact in zip(exchanges[1:], facts, strict=False):
                mention_in_passing(exchange, fact.mention)
            with Tab(admin) as tab:
                chat = Chat(tab, model)
                chat.load(as_messages(exchanges), "A long chat about a web shop")
            yield Demo(host, f"{host.url}/c/{chat.id}", model, facts[0].request)


def _has_models(ollama_url: str) -> bool:
    try:
        return bool(httpx.get(f"{ollama_url}/api/tags", timeout=2).json()["models"])
    except (httpx.HTTPError, ValueError, KeyError):
        return False


def _describe_request(call: Call) -> Say:
    recalled = passages_in(call.text)
    text = f"I am a scripted stand-in, not a model. Your request reached me as {call.prompt:,} tokens."
    return Say(f"{text} It came with these passages:\n\n```text\n{recalled}\n```" if recalled else text)
