"""Turns a graph into something that runs."""
