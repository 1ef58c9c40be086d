"""Installs, upgrades and removes the filter over the host's API."""

import ast
import re
from collections.abc import Sequence

from .api import EVERYONE, Api, HostError, Json
from .bundle import FUNCTION_ID, frontmatter, function_text


def connect(url: str, key: str, *, needs_admin: bool) -> Api:
    url, key = url.strip().rstrip("/"), key.strip().removeprefix("Bearer ")
    if not re.match(r"https?://[^\s/]+", url, re.IGNORECASE):
        raise HostError(f"“{url}” is not a URL. It should look like http://localhost:8080")
    if not key.isascii() or not key.isprintable():
        raise HostError("The key holds characters that no API key has. Copy it again from Settings > Account.")
    api = Api(url, key)
    try:
        version = Api(url).get("/api/version")["version"]
    except (KeyError, TypeError, HostError) as error:
        is_explained = isinstance(error, HostError) and "refused /api" not in str(error)
        raise error if is_explained else HostError(f"{url} is not an Open WebUI: it gives no version.") from None
    needed = frontmatter(function_text())["required_open_webui_version"]
    if _as_numbers(version) < _as_numbers(needed):
        raise HostError(f"Open WebUI {version} is too old: Context Compactor needs {needed} or later.")
    try:
        role = api.get("/api/v1/auths/")["role"]
    except HostError as error:
        raise HostError(f"{url} does not accept this key. Are API keys enabled? {error}") from error
    if needs_admin and role != "admin":
        raise HostError(f"This key's account has the role “{role}”, and only an admin can change functions.")
    return api


def install(api: Api, model_ids: Sequence[str]) -> str:
    """Without model ids, a new install is for all models and an upgrade keeps its scope."""
    models = [find_model(api, model_id) for model_id in model_ids]
    before, text = api.function(FUNCTION_ID), function_text()
    try:
        api.save_function(FUNCTION_ID, text)
    except HostError as error:
        raise HostError(f"{error} {_why_it_does_not_load(api, text)}") from error
    is_global = not models and (before is None or before["is_global"] or not _models_with_filter(api))
    api.switch_function(FUNCTION_ID, is_active=True, is_global=is_global)
    for model in models:
        _set_filter(api, model, is_on=True)
    if (api.get(f"/api/v1/functions/id/{FUNCTION_ID}/valves") or {}).get("register_commands", True):
        _register_commands(api, text)
    scope = "all models" if is_global else ", ".join(model["id"] for model in _models_with_filter(api))
    return (
        f"{'Upgraded to' if before else 'Installed'} Context Compactor {frontmatter(text)['version']}, on for {scope}."
    )


def uninstall(api: Api) -> str:
    was_installed = api.function(FUNCTION_ID) is not None
    for model in _models_with_filter(api):
        _set_filter(api, model, is_on=False)
    if was_installed:
        api.call("DELETE", f"/api/v1/functions/id/{FUNCTION_ID}/delete")
    ours = {entry["content"] for entry in _menu_entries(function_text())}
    prompts = [
        p for p in api.get("/api/v1/prompts/") if (p.get("meta") or {}).get(FUNCTION_ID) and p["content"] in ours
    ]
    for prompt in prompts:
        api.call("DELETE", f"/api/v1/prompts/id/{prompt['id']}/delete")
    if not was_installed and not prompts:
        return "Context Compactor is not installed there."
    return f"Removed Context Compactor and {len(prompts)} slash commands. Chats are unchanged."


def find_model(api: Api, model_id: str) -> Json:
    models = api.models()
    wanted = model_id.strip().casefold()
    similar = (model for key, model in models.items() if key.casefold() in (wanted, f"{wanted}:latest"))
    if (model := models.get(model_id) or next(similar, None)) is None:
        raise HostError(f"There is no model “{model_id}”. There are: {', '.join(list(models)[:20]) or 'none'}.")
    return model


def _models_with_filter(api: Api) -> list[Json]:
    return [model for model in api.models().values() if FUNCTION_ID in _filter_ids(model.get("info") or {})]


def _filter_ids(entry: Json) -> list[str]:
    return list((entry.get("meta") or {}).get("filterIds") or [])


def _set_filter(api: Api, model: Json, *, is_on: bool) -> None:
    if not (model.get("info") or {}).get("id"):
        # With no grants it stays as it was: for admins only.
        return api.describe_model(model["id"], name=model["name"], meta={"filterIds": [FUNCTION_ID]}, grants=[])
    entry = api.get("/api/v1/models/model", id=model["id"])
    filter_ids = [other for other in _filter_ids(entry) if other != FUNCTION_ID] + [FUNCTION_ID] * is_on
    api.post("/api/v1/models/model/update", {**entry, "meta": {**entry["meta"], "filterIds": filter_ids}})
    return None


def _register_commands(api: Api, text: str) -> None:
    taken = {prompt["command"].lstrip("/") for prompt in api.get("/api/v1/prompts/")}
    for entry in _menu_entries(text):
        if entry["command"] not in taken:
            api.post("/api/v1/prompts/create", {**entry, "meta": {FUNCTION_ID: True}, "access_grants": EVERYONE})


def _menu_entries(text: str) -> Sequence[Json]:
    """Read from the function, which can't be imported without Open WebUI."""
    entries: Sequence[Json] = ast.literal_eval(text.partition("\nMENU_ENTRIES = ")[2].partition("\n\n")[0])
    return entries


def _why_it_does_not_load(api: Api, text: str) -> str:
    """The host hides the cause when a function is created, but gives it when one is updated."""
    probe = f"{FUNCTION_ID}_probe"
    api.save_function(probe, "class Filter: ...")
    try:
        api.save_function(probe, text)
    except HostError as error:
        return f"The cause: {str(error).partition('): ')[2]}"
    finally:
        api.call("DELETE", f"/api/v1/functions/id/{probe}/delete")
    return "Its log has the cause."


def _as_numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
