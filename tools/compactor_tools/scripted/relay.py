"""Lets a real model answer a scripted model's calls."""

import httpx

from .model import Call, Say


class Relay:
    def __init__(self, url: str, *, answer_tokens: int) -> None:
        """`url` is an OpenAI-style address, such as `http://127.0.0.1:8080/v1`. Its first model is used."""
        self._client = httpx.Client(base_url=url, timeout=3_600)
        self._model = self._client.get("/models").json()["data"][0]["id"]
        self._answer_tokens = answer_tokens

    def __call__(self, call: Call) -> Say:
        limit = self._answer_tokens if call.kind == "chat" else call.body.get("max_tokens")
        body = {"model": self._model, "messages": call.body["messages"], "max_tokens": limit}
        response = self._client.post("/chat/completions", json={**body, "temperature": 0.3, "seed": 1})
        if response.is_error:
            return Say(error=(response.status_code, response.json()))
        choice = response.json()["choices"][0]
        return Say(choice["message"]["content"], finish_reason=choice["finish_reason"])
