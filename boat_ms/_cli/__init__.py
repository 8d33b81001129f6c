"""The commands of ``python -m boat_ms``."""
