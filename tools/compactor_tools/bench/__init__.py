"""Replays the same chats through a real Open WebUI under each contender."""
