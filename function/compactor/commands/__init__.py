"""What /compact, /context and /pin answer. No I/O."""
