"""ALFWorld's own engine, as the oracle for tests and the baseline for benchmarks."""

import json
import re
import sys
from pathlib import Path
from unittest.mock import patch

RELEASES = ("old", "downloaded", "generated")


class StockEngine:
    def __init__(self):
        import textworld
        from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
        from textworld.envs.pddl import PddlEnv

        self.env = AlfredDemangler(PddlEnv(textworld.EnvInfos(won=True, admissible_commands=True)))

    def reset(self, path):
        with patch.object(sys, "argv", sys.argv[:1]):  # the planner's translator overwrites it
            self.env.load(str(path))
            return self._view(self.env.reset())

    def step(self, action):
        return self._view(self.env.step(action)[0])

    @staticmethod
    def _view(state):
        return state.feedback, state["admissible_commands"], bool(state["won"])


def as_release(path, release):
    """An old game as ALFWorld 0.4 has it: `generated` from the package's files, or patched and `downloaded`."""
    game = json.loads(Path(path).read_text())
    if release == "old":
        return game
    import alfworld

    files = Path(alfworld.__file__).parent / "data"
    domain, grammar = (files / "alfred.pddl").read_text(), (files / "alfred.twl2").read_text()
    grammar = grammar.replace("UNKNOWN GOAL", re.search(r'Your task is to: (.*)\."', game["grammar"])[1])
    if release == "downloaded":
        # These keep the old rules, and have the help text in place, with real line breaks.
        domain = game["pddl_domain"].rpartition(")")[0] + domain[domain.index("(:action help") :]
        rules, _, rest = grammar.partition("action help")
        text = json.loads(re.search(r'"rhs": (".*")', rest)[1])
        grammar = f'{rules}action help {{\n    template :: "help";\n    feedback :: "{text}";\n}}\n'
    return game | {"pddl_domain": domain, "grammar": grammar, "walkthrough": []}


def write_game(folder, game, task_id="task/trial"):
    path = Path(folder) / "json_2.1.1/valid_unseen" / task_id / "game.tw-pddl"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(game if isinstance(game, str) else json.dumps(game))
    return path
