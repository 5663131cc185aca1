"""The user's own environments, and other libraries'."""
