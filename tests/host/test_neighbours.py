"""Living with the host's other features: pipes, arenas, retrieval, approvals, channels and other filters."""

import contextlib
import sqlite3
from uuid import uuid4

import httpx
import pytest

from chats import answers_in, assistant, turns, user, words
from compactor.recall.search import RECALL_LEAD
from compactor_tools.api import EVERYONE
from compactor_tools.page import Chat
from compactor_tools.scripted.model import Say
from rig import state_of, until

HISTORY = [*turns(2), user("The broker listens on port 61616."), assistant("Noted."), *turns(25, start=3)]
PIPE = """
import httpx

class Pipe:
    async def pipe(self, body, __event_emitter__):
        if __event_emitter__:
            await __event_emitter__({{"type": "status", "data": {{"description": "Pipe at work", "done": True}}}})
        request = {{"model": "{model}", "messages": body["messages"], "stream": body["stream"]}}
        async with httpx.AsyncClient(trust_env=False) as client:
            response = await client.post("{url}/v1/chat/completions", json=request)
        return "Piped." if body["stream"] else response.json()["choices"][0]["message"]["content"]
"""
OTHER_FILTER = """
import time
from pydantic import BaseModel

class Filter:
    class Valves(BaseModel):
        priority: int = {priority}

    async def inlet(self, body):
        for message in body["messages"]:
            message["content"] = message["content"].replace("61616", "[redacted]")
        body["messages"][-1]["content"] = f"[{{time.time()}}] " + body["messages"][-1]["content"]
        return body

    async def request(self, body):
        return {{**body, "messages": [*body["messages"], {{"role": "system", "content": "Added at request."}}]}}
"""


@contextlib.contextmanager
def configured(rig, read, write, **changes):
    before = rig.admin.get(read)
    rig.admin.post(write, before | changes)
    try:
        yield
    finally:
        rig.admin.post(write, before)


@pytest.mark.parametrize("priority", [0, 1_000], ids=["before", "after"])
def test_another_filters_work_is_kept_and_what_it_redacts_never_comes_back(rig, priority):
    model = rig.model()
    chat = rig.chat(model, HISTORY, with_files=True)
    with rig.other_function(OTHER_FILTER.format(priority=priority), is_global=True):
        rig.say(chat, "One")
        rig.pause()
        rig.read_files(model, "Small")
        call = rig.say(chat, "Which broker port?")
        assert "**Window:**" in chat.send("/context").text
    assert "port [redacted]" in call.text and "Added at request." in call.text
    assert call.text.count("<model_notes>") == call.text.count(RECALL_LEAD) == 1
    assert not any("61616" in call.text for call in model.calls)


def test_a_pipe_model_is_fitted_and_summarises_without_emitting_into_the_chat(rig):
    model = rig.model()
    with rig.other_function(PIPE.format(model=model.id, url=rig.provider.url)) as pipe:
        rig.admin.describe_model(pipe, meta={"capabilities": {"builtin_tools": False}})
        rig.admin.models()
        rig.valves(model_overrides=f"{pipe}: context_window=8000")
        chat = Chat(rig.tab, pipe)
        chat.load(HISTORY)
        reply = chat.send("One")
        until(lambda: state_of(chat)["checkpoints"][-1]["layout"]["notes"])
        assert not chat.send("Two").error
    assert "<model_notes>" in model.of_kind("chat")[-1].text and not any(call.refusal for call in model.calls)
    assert reply.statuses.count("Pipe at work") == 1


def test_an_arena_fits_whichever_model_it_picks(rig):
    small, large = rig.model(4_000), rig.model(32_000)
    arena = {"id": "arena", "name": "Arena", "meta": {"model_ids": [small.id, large.id], "access_grants": EVERYONE}}
    path = "/api/v1/evaluations/config"
    with configured(rig, path, path, ENABLE_EVALUATION_ARENA_MODELS=True, EVALUATION_ARENA_MODELS=[arena]):
        rig.admin.models()
        chat = Chat(rig.tab, "arena")
        chat.load(HISTORY)
        until(lambda: not chat.send("Next").error and small.of_kind("summary") and large.calls)
    assert not any(call.refusal for call in small.calls + large.calls)
    assert len(answers_in(large.calls[-1].text)) == 27


def test_retrieval_is_asked_with_the_users_own_words_and_its_text_is_kept(rig):
    model = rig.model()
    files = [{"type": "text", "name": "notes.txt", "content": "The canteen closes at three."}]
    call = rig.say(rig.chat(model, HISTORY, extras={"files": files}), "Which broker port?")
    assert "The canteen closes" in call.text and "port 61616" in call.text
    assert model.of_kind("task") and not any("61616" in task.text for task in model.of_kind("task"))


def test_web_search_is_asked_with_the_users_own_words_and_its_results_fit(rig):
    model = rig.model()
    rig.provider.search_results = [{"link": "http://127.0.0.1/page", "title": "Page", "snippet": words(9_000)}]
    web = rig.admin.get("/api/v1/retrieval/config")["web"]
    engine = {"WEB_SEARCH_ENGINE": "external", "EXTERNAL_WEB_SEARCH_URL": f"{rig.provider.url}/search"}
    as_is = dict.fromkeys(["BYPASS_WEB_SEARCH_WEB_LOADER", "BYPASS_WEB_SEARCH_EMBEDDING_AND_RETRIEVAL"], True)
    path = "/api/v1/retrieval/config"
    with configured(rig, path, f"{path}/update", web=web | engine | as_is | {"ENABLE_WEB_SEARCH": True}):
        options = {"features": {"web_search": True}, "params": {"function_calling": "legacy"}}
        chat = rig.chat(model, HISTORY, extras=options)
        call = rig.say(chat, "Which broker port?")
        tasks = len(model.of_kind("task"))
        chat.send("/context")
    assert "<source" in call.text and call.text.endswith("Which broker port?")
    assert len(model.of_kind("task")) == tasks and not any("61616" in task.text for task in model.of_kind("task"))


def test_a_tool_approval_resumes_and_fits(rig):
    model = rig.model()
    chat = rig.chat(model, HISTORY, with_files=True)
    rig.read_files(model, f"{words(9_000)} THE END")
    path = "/api/v1/chats/config"
    with configured(rig, path, path, ENABLE_TOOL_PERMISSIONS=True):
        (reply,) = chat.post(chat.question("Read it"), params={"tool_approval_mode": "ask"})
        until(lambda: any(data["active"] is False for data in reply.data("chat:active")))
        (pending,) = [
            item for item in chat.stored()["chat"]["history"]["messages"][reply.id]["output"] if "call_id" in item
        ]
        approval = {"call_id": pending["call_id"], "action": "approve"}
        rig.user.post(f"/api/v1/chats/{chat.id}/messages/{reply.id}/resolve", approval)
        until(lambda: reply.text == "I have read them.")
    last = model.of_kind("chat")[-1]
    assert last.text.endswith("THE END") and last.text.count("<chat_record>") == 1 and not last.refusal


def test_a_model_mentioned_in_a_channel_gets_a_request_that_fits(rig):
    model = rig.model()
    with configured(rig, "/api/v1/auths/admin/config", "/api/v1/auths/admin/config", ENABLE_CHANNELS=True):
        channel = rig.admin.post("/api/v1/channels/create", {"name": f"room-{model.id}"})
        message = {"content": f"<@M:{model.id}|Model> {words(20_000)} Any thoughts?"}
        rig.admin.post(f"/api/v1/channels/{channel['id']}/messages/post", message)
        (call,) = until(lambda: model.of_kind("chat"))
        rig.pause()
    assert not call.refusal and call.text.endswith("Any thoughts?")


def test_a_direct_connection_is_summarised_within_the_turn(rig):
    """The tab plays the browser's part, and calls the provider itself."""
    model = rig.model(summarise=lambda call: Say("GOAL: Made in the browser."))
    receive = rig.tab.socket.handlers["/"]["events"]

    def browser(event):
        if event["data"].get("type") != "request:chat:completion":
            return receive(event)
        request = event["data"]["data"]
        response = httpx.post(f"{rig.provider.url}/v1/chat/completions", json=request["form_data"], trust_env=False)
        if not request["form_data"]["stream"]:
            return response.json()
        for line in [*filter(None, response.text.splitlines()), {"done": True}]:
            rig.tab.socket.emit(request["channel"], line)
        return {"status": True}

    item = {
        "id": model.id,
        "direct": True,
        "context_length": 8_000,
        "info": {"meta": {"capabilities": {"builtin_tools": False}}},
    }
    rig.tab.socket.on("events", browser)
    try:
        call = rig.say(rig.chat(model, HISTORY), "Next", model_item=item)
    finally:
        rig.tab.socket.on("events", receive)
    assert "Made in the browser." in call.text
    assert call.reply.data("status")[-1]["done"]


@pytest.fixture
def knowledge(rig):
    """A collection of one handbook, larger than the window, which the host reads without an embedding model."""
    bypass = {"BYPASS_EMBEDDING_AND_RETRIEVAL": True}
    with configured(rig, "/api/v1/retrieval/config", "/api/v1/retrieval/config/update", **bypass):
        form = {"name": "Handbook", "description": "", "access_grants": EVERYONE}
        collection = rig.admin.post("/api/v1/knowledge/create", form)
        upload = {"file": ("handbook.txt", f"The canteen closes at three. {words(12_000)}", "text/plain")}
        file = rig.admin.http.post("/api/v1/files/", params={"process_in_background": False}, files=upload).json()
        with sqlite3.connect(rig.host.folder / "webui.db") as db:  # the API for this needs a vector database
            db.execute(
                "INSERT INTO knowledge_file (id, knowledge_id, file_id, user_id, created_at, updated_at) "
                "VALUES (?, ?, ?, ?, 0, 0)",
                (uuid4().hex, collection["id"], file["id"], file["user_id"]),
            )
        yield {"type": "collection", "id": collection["id"], "name": "Handbook", "file_id": file["id"]}


def test_a_models_knowledge_is_cut_to_fit_and_never_summarised(rig, knowledge):
    model = rig.model(entry={"meta": {"knowledge": [knowledge]}})
    chat = rig.chat(model, HISTORY, extras={"params": {"function_calling": "legacy"}})
    for text in ("When does the canteen close?", "And on Fridays?"):
        call = rig.say(chat, text)
        assert "The canteen closes at three." in call.text and call.text.endswith(text)
        rig.pause()
    assert model.of_kind("summary") and not any("canteen closes" in call.text for call in model.of_kind("summary"))


def test_knowledge_that_the_model_opens_with_a_tool_fits_with_its_citation(rig, knowledge):
    model = rig.model(built_in_tools=True, entry={"meta": {"knowledge": [knowledge]}})
    reads = Say(calls=[("view_knowledge_file", {"file_id": knowledge["file_id"]})])
    model.script.extend([reads, reads, Say("At three.")])
    call = rig.say(rig.chat(model, HISTORY), "When does the canteen close?")
    assert "The canteen closes at three." in call.text and "<source" in call.text
    assert call.text.count("<chat_record>") == 1 and call.reply.text == "At three."
