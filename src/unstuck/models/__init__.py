"""Tokens in, tokens and log-probabilities out. Nothing here knows a task."""
