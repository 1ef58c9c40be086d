"""Every name that we use from Open WebUI. One that is missing fails here, when the function is saved."""

import copy
import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from open_webui.env import BYPASS_MODEL_ACCESS_CONTROL, REDIS_KEY_PREFIX, WEBUI_SECRET_KEY
from open_webui.internal.db import get_async_db
from open_webui.models.chat_messages import ChatMessages
from open_webui.models.chats import Chat, Chats
from open_webui.models.config import Config
from open_webui.models.functions import Functions
from open_webui.models.models import Models
from open_webui.models.prompts import PromptForm, Prompts
from open_webui.models.users import UserModel
from open_webui.routers.ollama import ModelNameForm, get_ollama_loaded_models, show_model_info
from open_webui.socket.main import get_event_emitter
from open_webui.utils.chat import generate_chat_completion
from open_webui.utils.chat_id import is_saved_chat_id
from open_webui.utils.models import check_model_access
from sqlalchemy import select, update
from starlette.datastructures import State as AppState
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from ..core.messages import as_text
from .cancelling import spares_the_database

Json = dict[str, Any]
Emitter = Callable[[Json], Awaitable[None]]

META_KEY = "context_compactor"
SERVER_SECRET: str = WEBUI_SECRET_KEY
LOCK_PREFIX = f"{REDIS_KEY_PREFIX}:context_compactor:summary"


def is_saved_chat(chat_id: str) -> bool:
    return bool(is_saved_chat_id(chat_id))


@spares_the_database
async def read_chat_state(chat_id: str) -> Any:
    async with get_async_db() as session:
        return (await session.scalar(select(Chat.meta).filter_by(id=chat_id)) or {}).get(META_KEY)


@spares_the_database
async def change_chat_state(chat_id: str, change: Callable[[Any], Json]) -> None:
    """One transaction on the `meta` column alone, so the chat's text and its place in the sidebar stay put."""
    async with get_async_db() as session:
        # A write that changes nothing takes the lock, on SQLite and PostgreSQL alike.
        await session.execute(update(Chat).filter_by(id=chat_id).values(updated_at=Chat.updated_at))
        meta = await session.scalar(select(Chat.meta).filter_by(id=chat_id)) or {}
        meta = {**meta, META_KEY: change(meta.get(META_KEY))}
        await session.execute(update(Chat).filter_by(id=chat_id).values(meta=meta))
        await session.commit()


@spares_the_database
async def stored_error(chat_id: str, message_id: str) -> str:
    reply = await ChatMessages.get_message_by_id(f"{chat_id}-{message_id}")
    return as_text(reply.error) if reply else ""


@spares_the_database
async def store_reply(chat_id: str, message_id: str, reply: Json) -> None:
    if is_saved_chat(chat_id):
        await Chats.upsert_message_to_chat_by_id_and_message_id(chat_id, message_id, reply)


async def unsaved_emitter(metadata: Json) -> Emitter | None:
    """For progress, which the host would otherwise store by rewriting the whole chat each time."""
    emitter: Emitter | None = await get_event_emitter(metadata, update_db=False)
    return emitter


@spares_the_database
async def is_built_in_compaction_on() -> bool:
    return bool(await Config.get("chat.context_compaction.enable"))


@spares_the_database
async def connection_url(index: int) -> str:
    urls = await Config.get("openai.api_base_urls") or []
    return str(urls[index]) if index < len(urls) else ""


@spares_the_database
async def saved_params(model_id: str) -> Json:
    model = await Models.get_model_by_id(model_id)
    return dict(model.params.model_dump()) if model else {}


@spares_the_database
async def may_use_model(user: Json, model: Mapping[str, Any]) -> bool:
    if user.get("role") == "admin" or BYPASS_MODEL_ACCESS_CONTROL:
        return True
    try:
        await check_model_access(UserModel(**user), model)
    except Exception:  # the host refuses with a bare Exception
        return False
    return True


@spares_the_database
async def ollama_loaded_models(request: Request, user: Json) -> list[Json]:
    return list((await get_ollama_loaded_models(request, user=UserModel(**user)))["models"])


@spares_the_database
async def ollama_model_details(request: Request, user: Json, model_id: str) -> Json:
    # A user of a preset may have no access to its base model, and only the window is read from this.
    reader = UserModel(**{**user, "role": "admin"})
    return dict(await show_model_info(request, ModelNameForm(model=model_id), user=reader))


@spares_the_database
async def add_missing_prompt(function_id: str, *, command: str, name: str, content: str) -> None:
    if await Prompts.get_prompt_by_command(command) or await Prompts.get_prompt_by_command(f"/{command}"):
        return
    everyone = {"principal_type": "user", "principal_id": "*", "permission": "read"}
    form = PromptForm(command=command, name=name, content=content, meta={META_KEY: True}, access_grants=[everyone])
    await Prompts.insert_new_prompt((await Functions.get_function_by_id(function_id)).user_id, form)


@spares_the_database
async def complete(request: Request, user: Json, body: Json, *, with_model_prompt: bool) -> Json:
    """One model call, past all filters. The answer is a completion or `{"error": ...}`, however it arrived."""
    # The host writes flags and metadata onto the request's state, so sharing it would race the chat's own call.
    state = {key: value for key, value in request.scope["state"].items() if key in ("token", "direct", "model")}
    own_request = Request({**request.scope, "state": state})
    try:
        response = await generate_chat_completion(
            own_request, body, UserModel(**user), bypass_filter=True, bypass_system_prompt=not with_model_prompt
        )
        if isinstance(response, StreamingResponse):
            return await _collected(response)
    except Exception as error:  # routers raise HTTPException, pipes anything
        return {"error": getattr(error, "detail", None) or repr(error)}
    if isinstance(response, Response):
        return {"error": bytes(response.body).decode(errors="replace")}
    return response if isinstance(response, dict) else {"error": as_text(response)}


def route_to_own_pipe(request: Request, function_id: str, model: Mapping[str, Any]) -> None:
    """Lets this one request use our function as its model, which is how a caller with no socket gets an answer."""
    app = copy.copy(request.app)
    models = {**dict(app.state.MODELS.items()), function_id: {**model, "owned_by": "openai", "pipe": {"type": "pipe"}}}
    app.state = AppState({**app.state._state, "MODELS": models})
    request.scope["app"] = app


async def _collected(response: StreamingResponse) -> Json:
    """Some pipes stream although they were asked not to."""
    chunks = [chunk.encode() if isinstance(chunk, str) else bytes(chunk) async for chunk in response.body_iterator]
    lines = [line.removeprefix(b"data:").strip() for line in b"".join(chunks).splitlines()]
    events = [json.loads(line) for line in lines if line.startswith(b"{")]
    if error := next((event for event in events if event.get("error")), None):
        return dict(error)
    choices = [choice for event in events for choice in event.get("choices") or []]
    deltas = [choice.get("delta") or {} for choice in choices]
    message = {
        "content": "".join(delta.get("content") or "" for delta in deltas),
        "tool_calls": [call for delta in deltas for call in delta.get("tool_calls") or []],
    }
    reason = next((choice["finish_reason"] for choice in choices if choice.get("finish_reason")), None)
    return {"choices": [{"message": message, "finish_reason": reason}]}
