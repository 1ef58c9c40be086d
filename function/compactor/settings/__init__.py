"""The valves, and how their text becomes settings."""
