"""Runs a user's loss eagerly and writes down what it computed."""
