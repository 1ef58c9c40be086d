"""Open WebUI's HTTP API, as one signed-in user."""

from collections.abc import Iterable
from typing import Any, Self

import httpx

from .bundle import function_form

Json = dict[str, Any]

EVERYONE = [{"principal_type": "user", "principal_id": "*", "permission": "read"}]


class HostError(Exception):
    """Its text is one line that names the cause."""

    def __init__(self, cause: str, status: int = 0) -> None:
        super().__init__(cause)
        self.status = status


class Api:
    def __init__(self, url: str, token: str = "") -> None:
        self.url, self.token = url, token
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=600)

    def get(self, path: str, **params: Any) -> Any:
        return self.call("GET", path, params=params)

    def post(self, path: str, body: Any = None) -> Any:
        return self.call("POST", path, json=body)

    def call(self, method: str, path: str, **options: Any) -> Any:
        try:
            response = self.http.request(method, path, **options)
            answer = response.json()
        except httpx.HTTPError as error:
            raise HostError(f"Nothing answers at {self.url}: {error}.") from error
        except ValueError as error:
            moved = f" It redirects to {response.headers['location']}." if response.has_redirect_location else ""
            cause = f"{self.url} is not an Open WebUI: {path} gave HTTP {response.status_code} and no JSON.{moved}"
            raise HostError(cause, response.status_code) from error
        if response.is_error:
            detail = answer.get("detail", answer) if isinstance(answer, dict) else answer
            raise HostError(f"Open WebUI refused {path} (HTTP {response.status_code}): {detail}", response.status_code)
        return answer

    def signed_in(self, path: str, account: Json) -> Self:
        return type(self)(self.url, self.post(f"/api/v1/auths/{path}", account)["token"])

    def function(self, function_id: str) -> Json | None:
        return next((found for found in self.get("/api/v1/functions/") if found["id"] == function_id), None)

    def save_function(self, function_id: str, text: str) -> None:
        """An update keeps the valves."""
        path = f"id/{function_id}/update" if self.function(function_id) else "create"
        self.post(f"/api/v1/functions/{path}", function_form(text, function_id))

    def switch_function(self, function_id: str, *, is_active: bool, is_global: bool) -> None:
        function = self.function(function_id) or {}
        if function["is_active"] != is_active:
            self.post(f"/api/v1/functions/id/{function_id}/toggle")
        if function["is_global"] != is_global:
            self.post(f"/api/v1/functions/id/{function_id}/toggle/global")

    def set_valves(self, function_id: str, valves: Json) -> None:
        self.post(f"/api/v1/functions/id/{function_id}/valves/update", valves)

    def set_built_in_compaction(self, threshold: int | None) -> None:
        config = self.get("/api/v1/chats/config") | {"ENABLE_CONTEXT_COMPACTION": threshold is not None}
        limits = dict.fromkeys(("CONTEXT_COMPACTION_TOKEN_THRESHOLD", "CONTEXT_COMPACTION_TOKEN_CAP"), threshold)
        self.post("/api/v1/chats/config", config | limits if threshold else config)

    def models(self) -> dict[str, Json]:
        """Also makes the host list its providers' models again."""
        return {model["id"]: model for model in self.get("/api/models", refresh=True)["data"]}

    def describe_model(
        self, model_id: str, *, base: str | None = None, grants: Iterable[Json] = EVERYONE, **fields: Any
    ) -> None:
        """Adds a workspace entry: a preset on `base`, or else the settings of the provider's own model."""
        form = {"id": model_id, "name": model_id, "base_model_id": base, "meta": {}, "params": {}, **fields}
        self.post("/api/v1/models/create", {**form, "access_grants": list(grants)})
