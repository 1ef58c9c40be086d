"""Carries out what the core decides, inside Open WebUI."""
