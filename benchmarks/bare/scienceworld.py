"""The package's own simulator with its default JVM, stepped without the list of valid actions."""

from scienceworld import ScienceWorldEnv


class Bare:
    def __init__(self, data):
        self._env = ScienceWorldEnv()

    def reset(self, task):
        kind, variation = task.id.split("/")
        self._env.server.load(kind, int(variation), "", False)
        return self._env.server.getTaskDescription(), self.step("look around")

    def step(self, action):
        server = self._env.server
        return server.step(action), server.getScore(), server.getCompleted()

    def close(self):
        self._env.close()
