"""Serves scripted models on loopback, in OpenAI's and Ollama's wire formats, with files and search results."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from ..api import EVERYONE, Api, Json
from .model import Call, Say, ScriptedModel

FILE_TOOL_ID = "scripted_files"
FILE_TOOL = '''
import httpx

class Tools:
    async def read_file(self, path: str) -> str:
        """Read a file of the project."""
        async with httpx.AsyncClient(trust_env=False, verify=False) as client:  # plain HTTP on loopback
            return (await client.post("{url}/file", json={{"path": path}})).json()
'''


class Provider(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models: dict[str, ScriptedModel] = {}
        self.files: dict[str, str] = {}
        self.search_results: list[Json] = []
        self.busy: set[object] = set()
        self.last_active = 0.0

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def add(self, admin: Api, model: ScriptedModel, *, built_in_tools: bool = False, **fields: Any) -> ScriptedModel:
        """Lists the model for all users, with usage reports on."""
        self.models[model.id] = model
        capabilities = {"builtin_tools": built_in_tools, "usage": True, "vision": True}
        admin.describe_model(model.id, meta={"capabilities": capabilities, **fields.pop("meta", {})}, **fields)
        admin.models()
        return model

    def install_file_tool(self, admin: Api) -> None:
        tool = {"id": FILE_TOOL_ID, "name": "Files", "content": FILE_TOOL.format(url=self.url), "meta": {}}
        admin.post("/api/v1/tools/create", {**tool, "access_grants": EVERYONE})

    def wait_until_quiet(self, seconds: float) -> None:
        """Until no call has been under way for that long."""
        since = time.monotonic()
        while self.busy or time.monotonic() - max(since, self.last_active) < seconds:
            time.sleep(0.01)


class _Handler(BaseHTTPRequestHandler):
    server: Provider

    def log_message(self, *_: Any) -> None:
        pass

    def do_GET(self) -> None:
        models = list(self.server.models.values())
        ollama = [{"name": m.id, "model": m.id, "context_length": m.loaded_window} for m in models if m.is_ollama]
        hosted = [m for m in models if not m.is_ollama]
        listed = [{"id": m.id, **({"context_length": m.window} if m.listing is None else m.listing)} for m in hosted]
        answers = {
            "/v1/models": {"data": listed},
            "/api/tags": {"models": [{"name": model["name"], "model": model["model"]} for model in ollama]},
            "/api/ps": {"models": [model for model in ollama if model["context_length"]]},
            "/api/version": {"version": "0.24.0"},
        }
        self._send(200 if self.path in answers else 404, json.dumps(answers.get(self.path, {})))

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/file":
            return self._send(200, json.dumps(self.server.files.get(body["path"], "Error: no such file")))
        if self.path == "/search":
            return self._send(200, json.dumps(self.server.search_results))
        if self.path == "/api/show":
            return self._send(
                200, json.dumps({"model_info": {"general.architecture": "x", "x.context_length": 131_072}})
            )
        self.server.busy.add(self)
        try:
            call, say = self.server.models[body["model"]].answer(body)
            if say.error:
                return self._send(say.error[0], json.dumps(say.error[1]))
            return self._send(200, *(_as_ollama if self.path == "/api/chat" else _as_openai)(call, say))
        finally:
            self.server.last_active = time.monotonic()
            self.server.busy.discard(self)

    def _send(self, status: int, text: str, content_type: str = "application/json") -> None:
        with contextlib.suppress(ConnectionError):  # the filter hangs up on a call that must give way
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.end_headers()
            self.wfile.write(text.encode())


def _as_openai(call: Call, say: Say) -> tuple[str, str]:
    message, reason = say.message(), "tool_calls" if say.calls else say.finish_reason
    usage = say.usage or {
        "prompt_tokens": call.prompt,
        "completion_tokens": call.output,
        "prompt_tokens_details": {"cached_tokens": call.cached},
    }
    if not call.body.get("stream"):
        whole = {"choices": [{"index": 0, "message": message, "finish_reason": reason}], "usage": usage}
        return json.dumps(whole), "application/json"
    for index, tool_call in enumerate(message.get("tool_calls", [])):
        tool_call["index"] = index
    chunks: list[Json] = [{"choices": [{"index": 0, "delta": message}]}]
    chunks += [{"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]}]
    chunks += [{"choices": [], "usage": usage}] if call.body.get("stream_options") else []
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n", "text/event-stream"


def _as_ollama(call: Call, say: Say) -> tuple[str, str]:
    calls = [{"function": {"name": name, "arguments": given}} for name, given in say.calls]
    message = {"role": "assistant", "content": say.text, **({"tool_calls": calls} if calls else {})}
    usage = say.usage or {"prompt_eval_count": call.prompt, "eval_count": call.output}
    end = {"model": call.body["model"], "message": message, "done": True, "done_reason": say.finish_reason, **usage}
    if not call.body.get("stream"):
        return json.dumps(end), "application/json"
    lines = [{"model": call.body["model"], "message": message, "done": False}, end | {"message": {"content": ""}}]
    return "".join(f"{json.dumps(line)}\n" for line in lines), "application/x-ndjson"
