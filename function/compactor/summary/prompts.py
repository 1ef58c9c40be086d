"""What the summariser is asked."""

from dataclasses import dataclass

from ..core.quoting import defused, framed

# The labels tell notes from a reply that carries on the chat, and mark the lines that code checks.
RULE_LABEL = "RULE"
NOTE_LABELS = (RULE_LABEL, "GOAL", "DECIDED", "DONE", "OPEN", "FACTS")
WORDS_PER_TOKEN = 0.4  # models run over a word limit
# In steps, because a small model copies a form and skips the end of a paragraph. The facts come last, since that list
# is where it runs on.
LATER_STEPS = """\
2. Write GOAL: and what the user wanted, in the user's own words.
3. Write DECIDED: and what was decided, and what it replaced.
4. Write DONE: and what is finished.
5. Write OPEN: and what is still open.
6. Write FACTS: and the exact names, numbers and paths."""
STEPS = f"""\
1. Write RULE: and copy, word for word and untranslated, the user's earlier sentence about what you must never or \
always do, if any.
{LATER_STEPS}
Do not translate anything: keep to the language of the conversation. Start with RULE:"""
# Named fewer than three times in the whole request, the language doesn't hold.
STEPS_IN_LANGUAGE = f"""\
1. Write RULE: and copy, word for word, the user's earlier {{language}} sentence about what you must never or always \
do, if any.
{LATER_STEPS}
Start with RULE: and, after each label, write in {{language}}."""


def steps_in(language: str | None) -> str:
    return STEPS_IN_LANGUAGE.format(language=language) if language else STEPS


@dataclass(frozen=True)
class Brief:
    """The request for one note."""

    allowance: int
    guidance: str
    language: str | None

    def after_chat(self, *, has_record: bool) -> str:
        """Appended to the chat itself, which the provider has in its prompt cache."""
        return self._ask("the conversation since the chat record" if has_record else "the conversation so far")

    def for_transcript(self, transcript: str) -> str:
        return f"{framed('chat_transcript', transcript)}\n\n{self._ask('the conversation above')}"

    def for_notes(self, notes: list[str]) -> str:
        subject = "the conversation that these notes describe, oldest first (where they differ, the later one holds)"
        return framed("model_notes", "\n\n".join(notes)) + f"\n\n{self._ask(subject)}"

    def _ask(self, subject: str) -> str:
        words = int(self.allowance * WORDS_PER_TOKEN) // 10 * 10
        lines = f"six short lines of {self.language}" if self.language else "six short lines"
        ask = f"Summarise {subject} in {lines}, at most {words} words in all."
        return f"{ask}\n{steps_in(self.language)}\n{defused(self.guidance)}".strip()
