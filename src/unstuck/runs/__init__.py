"""The run folder: write, resume, read."""
