"""Environments in which each step is a whole attempt at a question."""
