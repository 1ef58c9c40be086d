"""Notes: what a model wrote about one span of the log, readable only with the history that it summarises."""

import base64
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cryptography.fernet import Fernet, InvalidToken

from .log import Log
from .state import SealedNote, State, address_of, derived_key

MAX_STORED_NOTE_CHARS = 400_000
MAX_NOTES_OFF_BRANCH = 8


@dataclass(frozen=True)
class Note:
    start: int
    end: int
    focus: str
    text: str
    rules: tuple[str, ...] = ()
    """The user's standing rules, each checked against the user's own words."""

    def address(self, log: Log) -> str:
        return _note_address(log, self.start, self.end, self.focus)


def open_notes(state: State, log: Log) -> list[Note]:
    return [note for sealed in state.notes if (note := _opened(sealed, log))]


def with_note(state: State, log: Log, note: Note) -> State:
    """Adds a note, then prunes: other branches' notes go first, then those that a merged note has replaced."""
    payload = json.dumps([note.text, note.rules]).encode()
    token = _cipher(log, note.start, note.end, note.focus).encrypt(payload).decode()
    new = SealedNote(start=note.start, end=note.end, address=note.address(log), sealed=token)
    stored = [*(other for other in state.notes if other.address != new.address), new]

    on_branch = {found.address(log): found for sealed in stored if (found := _opened(sealed, log))}
    in_use = {found.address(log) for found in covering(list(on_branch.values()), log, len(log))}
    in_use |= {address for checkpoint in state.checkpoints[-4:] for address in checkpoint.layout.notes}
    off_branch = [sealed for sealed in stored if sealed.address not in on_branch][-MAX_NOTES_OFF_BRANCH:]
    kept = off_branch + sorted((s for s in stored if s.address in on_branch), key=lambda s: s.address in in_use)
    while sum(len(sealed.sealed) + 100 for sealed in kept) > MAX_STORED_NOTE_CHARS:
        del kept[0]
    return state.model_copy(update={"notes": tuple(kept)})


def covering(notes: Iterable[Note], log: Log, end: int) -> list[Note]:
    """The notes to tell the log up to `end` by, in order: the newest focus first, then the widest span."""
    rank = {focus: position for position, focus in enumerate(log.focuses)}
    chosen: list[Note] = []
    for note in sorted(notes, key=lambda note: (note.start, -rank[note.focus], -note.end)):
        if note.end <= end and note.start >= (chosen[-1].end if chosen else 0):
            chosen.append(note)
    return chosen


def gaps_in(cover: Sequence[Note], end: int) -> list[range]:
    starts = [0, *(note.end for note in cover)]
    stops = [*(note.start for note in cover), end]
    return [range(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]


def _opened(sealed: SealedNote, log: Log) -> Note | None:
    if not sealed.start < sealed.end <= len(log):
        return None
    for focus in log.focuses:
        if sealed.address == _note_address(log, sealed.start, sealed.end, focus):
            try:
                text, rules = json.loads(_cipher(log, sealed.start, sealed.end, focus).decrypt(sealed.sealed))
            except (InvalidToken, ValueError):
                return None
            return Note(sealed.start, sealed.end, focus, text, tuple(rules))
    return None


def _note_address(log: Log, start: int, end: int, focus: str) -> str:
    return address_of(log, end, f"note:{start}:{focus}")


def _cipher(log: Log, start: int, end: int, focus: str) -> Fernet:
    return Fernet(base64.urlsafe_b64encode(derived_key(log, end, f"key:note:{start}:{focus}")))
