"""Every environment, by the name that `--env` takes."""

from pathlib import Path

OWN = f"{Path(__file__).parents[1] / 'examples/guess.py'}:Guess"
NAMES = ["household", "alfworld", "scienceworld", "babyai", "jericho", "webshop", "math", "countdown", OWN]
