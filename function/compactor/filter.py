"""The hooks that Open WebUI calls. A fault of our own stops here, and never ends a turn."""

from starlette.requests import Request

from .host.caller import Caller
from .host.chat_commands import command_text, register_commands, without_side_work
from .host.conductor import fit_plainly, fit_request, turn_of
from .host.jobs import JOBS
from .host.logs import log_fault
from .host.webui import Emitter, Json
from .settings.valves import AdminValves, PersonalValves


class Filter:
    Valves = AdminValves
    UserValves = PersonalValves

    def __init__(self) -> None:
        self.valves = AdminValves()
        self._has_registered_commands = False

    async def inlet(self, body: Json, __metadata__: Json, __id__: str) -> Json:
        """Runs before the host's retrieval, and keeps it from treating a command as a query."""
        valves = self.valves
        try:
            if valves.register_commands and not self._has_registered_commands:
                self._has_registered_commands = True
                JOBS.spawn(register_commands(__id__), debug=valves.debug_logging)
            return without_side_work(body, __metadata__) if command_text(body, __metadata__) else body
        except Exception as error:
            log_fault("reading a message", error, with_message=valves.debug_logging)
            return body

    async def request(
        self,
        body: Json,
        __request__: Request,
        __user__: Json,
        __metadata__: Json,
        __model__: Json,
        __event_emitter__: Emitter | None,
        __id__: str,
    ) -> Json:
        """Runs before every model call, and alone sees all of it: answers a command, or makes the request fit."""
        valves = self.valves.model_dump()
        caller = Caller(__request__, __user__, __metadata__, __model__, __event_emitter__, __id__, valves)
        for fit in (fit_request, fit_plainly):
            try:
                return await fit(caller, body)
            except Exception as error:
                log_fault("fitting a request", error, with_message=caller.debug)
        return body

    async def outlet(self, body: Json, __request__: Request, __metadata__: Json) -> Json:
        """Hands the reply and its usage to the work that follows the turn in the background."""
        if (turn := turn_of(__request__, __metadata__)) and body.get("messages"):
            turn.reply = body["messages"][-1]
        return body

    async def pipe(self, body: Json) -> str:
        """Not a hook: an API caller's command is routed here with its answer, in place of a model."""
        return str(body["messages"][-1]["content"])
