"""math-verify in this process, as its README uses it."""

from math_verify import parse, verify


class Bare:
    def __init__(self, data):
        self._gold = None

    def reset(self, task):
        self._gold = task.answer

    def step(self, action):
        return verify(parse(f"${self._gold}$"), parse(action))

    def close(self):
        pass
