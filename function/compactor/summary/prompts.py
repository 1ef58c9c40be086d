"""What the summariser is asked."""

from ..core.quoting import defused, framed

# The labels tell notes from a reply that carries on the chat, and mark the lines that code checks.
NOTE_FORM = """\
GOAL: what the user is after
FACTS: names, numbers, dates and paths, copied exactly
DECIDED: decisions, and what each one replaced
DONE: finished work, and errors with their fixes
OPEN: open questions and next steps
RULE: each lasting instruction of the user, quoted word for word"""
NOTE_LABELS = tuple(line.partition(":")[0] for line in NOTE_FORM.splitlines())
WORDS_PER_TOKEN = 0.45  # models run over a word limit, and a reply that is cut off is thrown away


def instruction(*, allowance: int, guidance: str, subject: str) -> str:
    words = int(allowance * WORDS_PER_TOKEN) // 10 * 10
    lines = [
        f"Write brief notes on {subject}, for someone who must carry on without seeing it. Don't answer it or "
        f"continue it. Use at most {words} words, in the language that the user writes in. Use these lines, and "
        "skip any that you have nothing for:",
        NOTE_FORM,
        defused(guidance),
        f'Start with "{NOTE_LABELS[0]}:".',
    ]
    return "\n".join(filter(None, lines))


def chat_instruction(*, allowance: int, guidance: str, after_record: bool) -> str:
    """Appended to the chat itself, which the provider has in its prompt cache."""
    subject = "the conversation since the chat record" if after_record else "the conversation so far"
    return instruction(allowance=allowance, guidance=guidance, subject=subject)


def transcript_prompt(transcript: str, *, allowance: int, guidance: str) -> str:
    request = instruction(allowance=allowance, guidance=guidance, subject="the conversation above")
    return f"{framed('chat_transcript', transcript)}\n\n{request}"


def merge_prompt(notes: list[str], *, allowance: int, guidance: str) -> str:
    subject = "the conversation that these notes describe, oldest first (where they differ, the later one holds)"
    request = instruction(allowance=allowance, guidance=guidance, subject=subject)
    return framed("model_notes", "\n\n".join(notes)) + f"\n\n{request}"
