"""Logging that never holds chat text, unless the admin has asked for details."""

import logging
import traceback

logger = logging.getLogger("context_compactor")


def log_fault(doing: str, error: BaseException, *, with_message: bool = False) -> None:
    """An exception's message may quote the chat, so by default only its type and place are logged."""
    frames = [f"{frame.name}:{frame.lineno}" for frame in traceback.extract_tb(error.__traceback__)]
    what = repr(error) if with_message else type(error).__name__
    logger.error("Context Compactor failed while %s: %s at %s", doing, what, " > ".join(frames[-12:]))
