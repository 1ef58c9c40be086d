"""What the summariser is asked."""

from ..core.quoting import defused, framed

# The labels tell notes from a reply that carries on the chat, and mark the lines that code checks.
NOTE_LABELS = ("GOAL", "FACTS", "DECIDED", "DONE", "OPEN", "RULE")
WORDS_PER_TOKEN = 0.45  # models run over a word limit, and a reply that is cut off is thrown away


def instruction(*, allowance: int, guidance: str, subject: str) -> str:
    """In sentences: given a form with a line for each label, a small model copies the form."""
    words = int(allowance * WORDS_PER_TOKEN) // 10 * 10
    request = (
        f"Summarise {subject} in at most {words} words. Say what the user wants, with exact names, numbers and paths; "
        "what was decided, and what it replaced; what is finished or fixed; and what is still open or next. Write it "
        "in the language that the user writes in. Put these labels at the start of your lines: GOAL:, FACTS:, "
        "DECIDED:, DONE:, OPEN:. Last, if the user gave a lasting instruction, copy that sentence after RULE:."
    )
    return f"{request}\n{defused(guidance)}".strip()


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
