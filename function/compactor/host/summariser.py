"""Has a model write the notes that a cut still lacks."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Self

from ..core.messages import Message, mended, user_says
from ..core.notes import Note, covering, gaps_in, with_note
from ..core.scene import Scene
from ..core.toolset import Tool
from ..settings.resolve import resolve_settings
from ..summary.language import language_to_ask_for
from ..summary.plan import INSTRUCTION_TOKENS, RETRY_ROOM, Chunk, chunks_of, groups_to_merge, summary_sizes
from ..summary.prompts import Brief
from ..summary.replies import NotNotesError, SummaryError
from ..summary.rules import verified_rules
from .calls import Line
from .drafter import Drafter, quirks_of
from .models import describe_model, find_window
from .turn import Turn
from .webui import saved_params

CHUNKS_BETWEEN_MERGES = 64  # bounds the state while a very long chat is worked off
MAX_RULES = 40

Progress = Callable[[int, int], Awaitable[None]]


@dataclass
class Summariser:
    turn: Turn
    scene: Scene
    drafter: Drafter
    chunk_tokens: int
    guidance: str
    notes: list[Note] = field(default_factory=list)

    @classmethod
    async def for_scene(cls, turn: Turn, scene: Scene, *, in_background: bool) -> Self:
        caller, settings, model, window = turn.caller, turn.settings, turn.model, turn.window
        choice = settings.summarizer_model
        if choice.id not in ("", model.id):
            model = await describe_model(caller.request, caller.request.app.state.MODELS[choice.id])
            num_ctx = (await saved_params(model.id)).get("num_ctx")
            its_settings = resolve_settings(caller.valves, {}, model.ids)
            window = await find_window(caller.request, caller.user, model, its_settings, num_ctx=num_ctx)
        focus = scene.log.focuses[-1]
        guidance = "\n".join(filter(None, [settings.summary_instructions, focus and f"Focus on: {focus}"]))
        sizes = summary_sizes(scene, window.tokens, guidance, is_ollama=model.is_ollama)
        line = Line(turn, model, choice.effort, in_background=in_background)
        return cls(turn, scene, Drafter(line, window.tokens, sizes.note, quirks_of(model.id)), sizes.chunk, guidance)

    async def cover(self, end: int, notes: Sequence[Note], progress: Progress) -> None:
        """Adds to `notes` until they tell the log up to `end` within their budget. Each is stored as it is done."""
        self.notes = list(notes)
        log = self.scene.log
        gaps = gaps_in(covering(notes, log, end), end)
        is_cached = len(gaps) == 1 and self._is_in_last_request(gaps[0])
        if not is_cached or not await self._from_prompt_cache(gaps[0], progress):
            chunks = await asyncio.to_thread(list, chain(*(chunks_of(log, gap, self.chunk_tokens) for gap in gaps)))
            await self._from_transcript(chunks, end, progress)
        await self._merge(end)

    def _is_in_last_request(self, span: range) -> bool:
        layout, line, quirks = self.scene.standing, self.drafter.line, self.drafter.quirks
        is_same_call = line.model is self.turn.model and not line.effort
        return is_same_call and not quirks.needs_transcript and span.start == layout.cut and not layout.is_bare

    def _brief(self, span: range) -> Brief:
        """A chat may change its language, and a rule can only be checked in the one that it was said in."""
        language = language_to_ask_for(self.scene.log.entries[span.start : span.stop], self.guidance)
        return Brief(self.drafter.allowance, self.guidance, language)

    async def _from_prompt_cache(self, span: range, progress: Progress) -> bool:
        """Repeats the chat's own request up to the cut, so that the provider reads little but the instruction."""
        scene, layout = self.scene, self.scene.standing
        size = await asyncio.to_thread(scene.size, layout, end=span.stop) + INSTRUCTION_TOKENS
        if size + self.drafter.allowance * RETRY_ROOM > self.drafter.window - scene.budget.margin:
            return False
        await progress(0, 1)
        brief = self._brief(span)
        ask = brief.after_chat(has_record=layout.cut > 0)
        messages = mended([*await asyncio.to_thread(scene.messages, layout, end=span.stop), user_says(ask)])
        try:
            await self._write(span, brief, messages, size, tools=scene.tools(layout))
        except SummaryError as error:
            self.drafter.quirks.needs_transcript = isinstance(error, NotNotesError)
            return False
        return True

    async def _from_transcript(self, chunks: list[Chunk], end: int, progress: Progress) -> None:
        done = 0

        async def summarise(chunk: Chunk) -> None:
            nonlocal done
            await progress(done, len(chunks))
            brief = self._brief(chunk.span)
            await self._write_from(chunk.span, brief, brief.for_transcript(chunk.transcript))
            done += 1

        for start in range(0, len(chunks), CHUNKS_BETWEEN_MERGES):
            if start:
                await self._merge(end)
            await self._each([partial(summarise, chunk) for chunk in chunks[start : start + CHUNKS_BETWEEN_MERGES]])

    async def _merge(self, end: int) -> None:
        async def merge(group: list[Note]) -> None:
            rules = [rule for note in group for rule in note.rules]
            span = range(group[0].start, group[-1].end)
            brief = self._brief(span)
            await self._write_from(span, brief, brief.for_notes([note.text for note in group]), rules)

        log, budget = self.scene.log, self.scene.budget.notes
        while groups := groups_to_merge(covering(self.notes, log, end), budget, self.chunk_tokens):
            await self._each([partial(merge, group) for group in groups])

    async def _each(self, steps: Sequence[Callable[[], Awaitable[None]]]) -> None:
        """A few at a time, in order. The first failure stops the rest."""
        pending = iter(steps)

        async def work() -> None:
            for step in pending:
                await step()

        width = 1 if self.drafter.line.model.shared_slot else max(1, self.turn.settings.summarizer_concurrency)
        workers = [asyncio.create_task(work()) for _ in range(min(width, len(steps)))]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()

    async def _write_from(self, span: range, brief: Brief, text: str, rules: Sequence[str] | None = None) -> None:
        size = round(await asyncio.to_thread(self.scene.counter.text, text) * max(1, self.scene.measured_scale))
        await self._write(span, brief, [user_says(text)], size, rules=rules)

    async def _write(
        self,
        span: range,
        brief: Brief,
        messages: list[Message],
        size: int,
        *,
        tools: list[Tool] | None = None,
        rules: Sequence[str] | None = None,
    ) -> None:
        """`tools` marks a repeat of the chat's own request. `rules` are already checked, and replace the model's."""
        log = self.scene.log
        draft = await self.drafter.draft(messages, size, tools, brief.language)
        if rules is None:
            said = [entry.text for entry in log.entries[span.start : span.stop] if entry.opens_turn]
            rules = await asyncio.to_thread(verified_rules, draft.claims, said)
        note = Note(span.start, span.stop, log.focuses[-1], draft.text, tuple(dict.fromkeys(rules))[-MAX_RULES:])
        self.notes.append(note)
        await self.turn.store.change(lambda state: with_note(state, log, note))
