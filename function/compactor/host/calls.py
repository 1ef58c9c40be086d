"""Makes our own model calls look to the runtime like the chat's, so that nothing is reloaded or read again."""

from dataclasses import dataclass

from ..core.messages import Message
from ..core.reply_room import REPLY_LIMITS, options_of
from ..core.toolset import Tool, with_tools
from .models import Model
from .traffic import call_in_background
from .turn import Turn
from .webui import Json, complete

# These would shape or end the reply as a chat turn.
CHAT_ONLY = (*REPLY_LIMITS, "stop", "format", "response_format", "tool_choice", "n", "stream_options", "prediction")
NOTE_TEMPERATURE = 0.3  # at the runtimes' default of 0.8, a small model drifts from the labels and into English
OLLAMA_THINKING = {"none": False, "minimal": "low", "xhigh": "high", "max": "high"}


@dataclass(frozen=True)
class Line:
    """A line to one model, on behalf of one turn."""

    turn: Turn
    model: Model
    effort: str = ""
    in_background: bool = True

    async def call(self, messages: list[Message], max_tokens: int, *, chat_tools: list[Tool] | None) -> Json:
        """With `chat_tools`, even none, this repeats the chat's own request, the model's system prompt included."""
        caller = self.turn.caller

        async def attempt() -> Json:
            # The host changes a body in place, and a call that gave way to a turn is made again.
            body = with_tools(self._body([{**message} for message in messages], max_tokens), chat_tools or [])
            return await complete(caller.request, caller.user, body, with_model_prompt=chat_tools is not None)

        return await (call_in_background(self.model.shared_slot, attempt) if self.in_background else attempt())

    def _body(self, messages: list[Message], max_tokens: int) -> Json:
        chat = self.turn.first_body if self.model is self.turn.model else {}
        body = {key: value for key, value in chat.items() if key not in CHAT_ONLY}
        body |= {"model": self.model.id, "messages": messages, "stream": False, "max_tokens": max_tokens}
        params = body
        if self.model.is_ollama:  # any other num_ctx than the chat's would reload the model
            params = body["options"] = {key: value for key, value in options_of(chat).items() if key not in CHAT_ONLY}
            if self.effort:
                params["think"] = OLLAMA_THINKING.get(self.effort, self.effort)
        elif self.effort:
            body["reasoning_effort"] = self.effort
        if self.model.is_self_hosted:  # some hosted models refuse any temperature
            params["temperature"] = NOTE_TEMPERATURE
        # Without a message id, a pipe can't emit into the user's reply. A direct connection needs it to be found.
        keys = ["user_id", "chat_id", "variables", "chat_variables"]
        keys += ["session_id", "message_id"] if self.turn.caller.is_direct else []
        metadata = self.turn.caller.metadata
        return {**body, "metadata": {"task": "context_compaction", **{key: metadata.get(key) for key in keys}}}
