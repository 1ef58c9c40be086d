"""What to ask a summariser, and what to accept from it. No I/O."""
