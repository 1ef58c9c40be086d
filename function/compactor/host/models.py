"""Finds out what a model runs on, and the window that it was really given."""

import asyncio
import ipaddress
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlparse

from starlette.exceptions import HTTPException
from starlette.requests import Request

from ..core.cache import BoundedCache
from ..core.windows import OLLAMA_GUESS, SMALLEST_WINDOW, Window, as_tokens, listed_window, window_by_name
from ..settings.resolve import Settings
from .traffic import Slot, slot_of
from .webui import Json, connection_url, ollama_loaded_models, ollama_model_details

PROBE_SECONDS = 2
# llama-server looks for a hang-up once a second. A turn that comes sooner gets another slot, without the cached
# prefix, and both prompts fail if they overflow the pool that the slots share. Ollama only queues the turn.
HANG_UP_SECONDS = 1.2
DETAILS_LIFETIME_SECONDS = 300
ONE_SLOT_RUNTIMES = ("llama.cpp", "llamacpp", "lmstudio", "organization_owner", "llama-swap")
BATCHING_RUNTIMES = ("vllm", "sglang")

_ollama_details: BoundedCache[tuple[int | None, int | None]] = BoundedCache(200)
_ollama_allocations: BoundedCache[int] = BoundedCache(200)


@dataclass(frozen=True)
class Model:
    id: str
    base: Mapping[str, Any]
    """The provider's own listing. A workspace preset carries none of its fields."""
    is_self_hosted: bool = False
    shared_slot: Slot | None = None

    @property
    def ids(self) -> tuple[str, str]:
        return self.id, str(self.base.get("id", self.id))

    @property
    def is_ollama(self) -> bool:
        return self.base.get("owned_by") == "ollama"


async def describe_model(request: Request, listing: Mapping[str, Any]) -> Model:
    base_id = (listing.get("info") or {}).get("base_model_id")
    models = request.app.state.MODELS
    base = (base_id and (models.get(base_id) or models.get(f"{base_id}:latest"))) or listing
    model_id = listing["id"]
    if base.get("owned_by") == "ollama":
        is_cloud = bool((base.get("ollama") or {}).get("remote_host")) or base["id"].endswith(("-cloud", ":cloud"))
        return Model(model_id, base, not is_cloud, None if is_cloud else slot_of("ollama", 0))
    runtime = {base.get("provider"), (base.get("openai") or {}).get("owned_by")}
    if runtime.intersection(ONE_SLOT_RUNTIMES):
        return Model(model_id, base, True, slot_of(f"connection {base.get('urlIdx')}", HANG_UP_SECONDS))
    # Paid services run vLLM too, so its name alone proves nothing.
    if runtime.intersection(BATCHING_RUNTIMES) and "urlIdx" in base:
        is_local = base.get("connection_type") == "local" or _is_private(await connection_url(base["urlIdx"]))
        return Model(model_id, base, is_local)
    return Model(model_id, base)


async def find_window(
    request: Request, user: Json, model: Model, settings: Settings, *, num_ctx: Any, allocated: int | None = None
) -> Window:
    """`allocated` is what Ollama gave this model the last time that this chat used it."""
    if settings.context_window:
        return Window(settings.context_window, "the context_window valve")
    if not model.is_ollama:
        return reported_window(model.base)
    in_modelfile, trained = await _details(request, user, model)
    if wanted := as_tokens(num_ctx) or in_modelfile:
        source = "num_ctx" if as_tokens(num_ctx) else "num_ctx in the Modelfile"
        return Window(max(SMALLEST_WINDOW, min(wanted, trained or wanted)), source)
    if not model.is_self_hosted and trained:
        return Window(trained, "Ollama's report")
    # Someone else's num_ctx may have loaded it larger than our request, which has none, will get.
    known = _ollama_allocations.get(model.ids[1]) or allocated
    if sizes := [size for size in (known, await _loaded_window(request, user, model)) if size]:
        return Window(min(sizes), "Ollama's report")
    return Window(min(OLLAMA_GUESS, trained or OLLAMA_GUESS), "a guess: Ollama has not loaded the model", True)


def reported_window(listing: Mapping[str, Any]) -> Window:
    if tokens := listed_window(listing):
        return Window(max(SMALLEST_WINDOW, tokens), "the provider's model list")
    return window_by_name(str(listing.get("id")))


async def note_ollama_allocation(request: Request, user: Json, model: Model) -> int | None:
    """Right after a request without num_ctx, what is loaded is what such a request gets."""
    if tokens := await _loaded_window(request, user, model):
        _ollama_allocations.put(model.ids[1], tokens)
    return tokens


async def _loaded_window(request: Request, user: Json, model: Model) -> int | None:
    try:
        loaded = await asyncio.wait_for(ollama_loaded_models(request, user), PROBE_SECONDS)
    except TimeoutError:
        return None
    return next((as_tokens(item.get("context_length")) for item in loaded if item.get("model") == model.ids[1]), None)


async def _details(request: Request, user: Json, model: Model) -> tuple[int | None, int | None]:
    """The Modelfile's num_ctx, and the trained length that caps any num_ctx."""
    key = (model.ids[1], time.monotonic() // DETAILS_LIFETIME_SECONDS)
    if (known := _ollama_details.get(key)) is None:
        try:
            details = await asyncio.wait_for(ollama_model_details(request, user, model.ids[1]), PROBE_SECONDS)
        except (TimeoutError, HTTPException):
            return None, None
        num_ctx = re.search(r"^num_ctx\s+(\d+)", details.get("parameters") or "", re.MULTILINE)
        info = details.get("model_info") or {}
        known = (
            as_tokens(num_ctx and num_ctx[1]),
            as_tokens(info.get(f"{info.get('general.architecture')}.context_length")),
        )
        _ollama_details.put(key, known)
    return known


def _is_private(url: str) -> bool:
    host = urlparse(url).hostname or "no.host"
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith((".local", ".internal", ".lan", ".svc"))
