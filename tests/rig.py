"""A real Open WebUI with the generated file in it, an ordinary user, and the scripted provider."""

import contextlib
import itertools
import json
import time

from chats import answer, question
from compactor_tools.api import Api
from compactor_tools.bundle import FUNCTION_ID, function_text
from compactor_tools.page import Chat, Tab
from compactor_tools.scripted.model import Say, ScriptedModel
from compactor_tools.scripted.server import FILE_TOOL_ID

LLAMA_CPP = {"owned_by": "llamacpp", "meta": {"n_ctx": 8_000}}
PASSWORD = "correct horse battery"
_numbers = itertools.count()


def until(condition, seconds=30):
    """Waits for background work. The limit only keeps a failing test from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.03)
    return result


def state_of(chat):
    return chat.stored()["meta"].get(FUNCTION_ID, {})


def api_call(api, model, messages, **body):
    """As an API caller: no chat, no socket, and the whole history in the request."""
    escaped = json.dumps({"model": model.id, "messages": messages, "stream": True, **body})  # lone surrogates too
    response = api.http.post("/api/chat/completions", content=escaped, headers={"Content-Type": "application/json"})
    assert response.status_code == 200, response.text
    return model.of_kind("chat")[-1]


class Rig:
    def __init__(self, host, provider):
        self.host, self.provider = host, provider
        self.admin = host.sign_up()
        provider.install_file_tool(self.admin)
        self.user, self.email = self.add_user()
        self.tab = Tab(self.user)

    def install(self, text=None):
        self.admin.save_function(FUNCTION_ID, text or function_text())
        self.admin.switch_function(FUNCTION_ID, is_active=True, is_global=True)

    @contextlib.contextmanager
    def other_function(self, text, *, is_global=False):
        name = f"other_{next(_numbers)}"
        self.admin.save_function(name, text)
        self.admin.switch_function(name, is_active=True, is_global=is_global)
        try:
            yield name
        finally:
            self.admin.call("DELETE", f"/api/v1/functions/id/{name}/delete")

    def add_user(self):
        email = f"user{next(_numbers)}@example.com"
        account = {"name": "User", "email": email, "password": PASSWORD, "role": "user"}
        return Api(self.host.url, self.admin.post("/api/v1/auths/add", account)["token"]), email

    def model(self, window=8_000, *, built_in_tools=False, entry=None, **options):
        model = ScriptedModel(f"model-{next(_numbers)}", window, **options)
        return self.provider.add(self.admin, model, built_in_tools=built_in_tools, **(entry or {}))

    def chat(self, model, history=(), *, with_files=False, **options):
        chat = Chat(self.tab, model.id, **options)
        chat.extras |= {"tool_ids": [FILE_TOOL_ID]} if with_files else {}
        chat.ids = chat.load(history) if history else []
        return chat

    def valves(self, **valves):
        self.admin.set_valves(FUNCTION_ID, valves)

    def user_valves(self, **valves):
        self.user.post(f"/api/v1/functions/id/{FUNCTION_ID}/valves/user/update", valves)

    def say(self, chat, text, **options):
        """One turn, which must not fail. Returns what the provider was sent last."""
        reply = chat.send(text, **options)
        assert not reply.error
        call = self.provider.models[chat.model].of_kind("chat")[-1]
        call.reply = reply
        return call

    def talk(self, chat, numbers, tokens=300):
        """A turn for each number, with a pause in which background work ends."""
        calls = []
        for number in numbers:
            self.provider.models[chat.model].script.append(Say(answer(number, tokens)))
            calls.append(self.say(chat, question(number)))
            self.pause(0.25)
        return calls

    def read_files(self, model, *contents):
        """Scripts one tool round for each file, then an answer."""
        for content in contents:
            path = f"src/file_{next(_numbers)}.py"
            self.provider.files[path] = content
            model.script.append(Say(calls=[("read_file", {"path": path})]))
        model.script.append(Say("I have read them."))

    def pause(self, seconds=0.4):
        self.provider.wait_until_quiet(seconds)

    def restart(self):
        self.tab.socket.disconnect()
        self.host.stop()
        self.host.start()
        self.admin.models()
        self.tab.__init__(self.user)
