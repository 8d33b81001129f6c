"""Plumbing that every layer may use: pytrees, option checks and files."""
