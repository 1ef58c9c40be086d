"""Finding original passages that have left the prompt."""
