"""What the summariser is asked."""

from dataclasses import dataclass

from ..core.quoting import defused, framed

# The labels tell notes from a reply that carries on the chat, and mark the lines that code checks.
RULE_LABELS = ("RULE", "QUOTE")
NOTE_LABELS = (*RULE_LABELS, "GOAL", "DECIDED", "DONE", "OPEN", "FACTS")
WORDS_PER_TOKEN = 0.4  # models run over a word limit
# In steps, because a small model copies a form and skips the end of a paragraph. The facts come last, since that list
# is where it runs on.
LATER_STEPS = """\
2. Write GOAL: and what the user wanted, in the user's own words.
3. Write DECIDED: and what was decided, and what it replaced.
4. Write DONE: and what is finished.
5. Write OPEN: and what is still open.
6. Write FACTS: and the exact names, numbers and paths.
Do not translate anything: keep to the language of the conversation."""
# Asked for a rule, a small model finds the right sentence more often, but words it in English and goes on in English.
# Asked for a quote, it keeps to the user's language about half the time.
STEPS = f"""\
1. Write RULE: and copy, word for word and untranslated, the user's earlier sentence about what you must never or \
always do, if any.
{LATER_STEPS} Start with RULE:"""
FOREIGN_STEPS = f"""\
1. Write QUOTE: and copy, word for word, any earlier sentence in which the user told you never or always to do \
something. If there is none, write QUOTE: none.
{LATER_STEPS}"""
TRANSLATE_BACK = (
    "The conversation was not in English. Translate those lines into its language, but keep the English labels. "
    "After QUOTE:, copy the user's original sentence."
)


@dataclass(frozen=True)
class Brief:
    """The request for one note."""

    allowance: int
    guidance: str
    is_foreign: bool
    """Whether the chat is in another language than English."""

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
        ask = f"Summarise {subject} in six short lines, at most {words} words in all."
        return f"{ask}\n{FOREIGN_STEPS if self.is_foreign else STEPS}\n{defused(self.guidance)}".strip()
