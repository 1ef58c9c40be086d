"""Drives the pure core the way the host layer does."""

from dataclasses import replace

from compactor.core.budget import make_budget
from compactor.core.log import empty_log
from compactor.core.messages import text_of
from compactor.core.notes import Note, with_note
from compactor.core.scene import Scene
from compactor.core.state import State
from compactor.core.tokens import ESTIMATE
from compactor.core.toolset import cap_tools
from compactor.core.view import make_view
from compactor.settings.resolve import resolve_settings


def scene_of(messages, window=8_000, *, state=None, system="", tools=(), max_tokens=None, **valves):
    settings = resolve_settings(valves, {}, ["model"])
    assert not settings.problems
    log = empty_log("secret").extended(messages, ESTIMATE)
    budget = make_budget(window, settings, log, max_tokens)
    toolset = cap_tools(list(tools), budget.ceiling, built_in=(), used=(), are_callers_own=True)
    system = ({"role": "system", "content": system},) if system else ()
    return Scene(log, state or State(), "model", settings, budget, ESTIMATE, system=system, toolset=toolset)


class Session:
    """A chat's state, carried from request to request through its stored form."""

    def __init__(self, window=8_000, **options):
        self.window, self.options, self.state = window, options, State()
        self.compactions = 0

    def request(self, messages):
        self.scene = scene_of(messages, self.window, state=self.state, **self.options)
        self.view = make_view(self.scene)
        if self.view.is_new:
            self.compactions += 1
            self._store(self.state.with_checkpoint(self.view.checkpoint))
        self.sent = self.scene.messages(self.view.layout)
        return self.sent

    def note(self, start, end, text, rules=()):
        log = self.scene.log
        self._store(with_note(self.state, log, Note(start, end, log.focuses[-1], text, tuple(rules))))
        self.scene = replace(self.scene, state=self.state)

    @property
    def text(self):
        return "\n".join(map(text_of, self.sent))

    def _store(self, state):
        self.state = State.read(state.model_dump(mode="json"))
        assert self.state == state
