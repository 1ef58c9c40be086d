"""Follows one turn through its tool rounds.

The host builds each later round on what we returned for the first, so our own rewriting has to be undone.
"""

from .messages import Message, is_from_user, is_system, text_of


class Rounds:
    def __init__(self) -> None:
        self.earlier: list[Message] = []
        """The untouched history before this turn's question."""
        self.current: list[Message] = []
        """The question and its tool rounds so far, untouched."""
        self._rewrites: list[tuple[list[Message], list[Message]]] = []

    def read(self, messages: list[Message]) -> None:
        earlier, current = split_at_question(messages)
        if not self.current:
            self.earlier = earlier
        for sent, original in reversed(self._rewrites):
            question, rounds = current[0], current[1:]
            # With citations the host rebuilds the question itself, and then ours is gone already.
            if sent[0] != original[0] and text_of(sent[0]) in text_of(question):
                question = original[0]
            if sent[1:] and rounds[: len(sent) - 1] == sent[1:]:
                rounds = original[1:] + rounds[len(sent) - 1 :]
            if [question, *rounds] != current:
                current = [question, *rounds]
                break
        # The host also edits the question in place.
        self.current = [{**message} for message in current]

    def remember(self, sent: list[Message]) -> None:
        current = [{**message} for message in split_at_question(sent)[1]]
        if current and self.current and current != self.current:
            # Later rounds build on the first request, or on the second after a tool approval.
            self._rewrites = [*self._rewrites[:2], (current, self.current)]


def split_at_question(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    history = [message for message in messages if not is_system(message)]
    question = next((at for at in reversed(range(len(history))) if is_from_user(history[at])), 0)
    return history[:question], history[question:]
