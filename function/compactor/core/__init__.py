"""The chat is a log and the request is a view of it. No I/O, no clock, no host."""
