"""What a causal model is told, message by message, and how its replies are written and read."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from unstuck.agent.folding import fold_actions, squeeze
from unstuck.agent.layouts import Compact, Reply
from unstuck.envs.base import Briefing, Form, Guidance, Situation, Turn
from unstuck.envs.questions.answers import stated_answer

RECAP = 4  # past actions that a message repeats


class Scene(NamedTuple):
    """What one message of the environment's holds."""

    goal: str
    number: int
    observation: str
    actions: tuple[str, ...]
    first_actions: tuple[str, ...]
    recent: tuple[str, ...]


def scenes(situation: Situation, first: int = 0) -> list[Scene]:
    """From turn `first` to the one that is to be played."""
    history = situation.history
    played = tuple(turn.action for turn in history)
    listed = [*(turn.choices for turn in history), situation.actions]
    seen = [situation.opening, *(turn.observation for turn in history)]
    return [
        Scene(situation.goal, i, seen[i], listed[i], listed[0], played[max(i - RECAP, 0) : i])
        for i in range(first, len(history) + 1)
    ]


class Dialogue(ABC):
    bare = False
    """Whether the messages follow one another outside any chat template."""
    reviewer = ""
    """The system message of a reflection in a conversation of its own."""

    def under(self, briefing: Briefing) -> "Dialogue":
        """As the environment's protocol wants it."""
        return self

    @abstractmethod
    def system(self, briefing: Briefing) -> str: ...

    @abstractmethod
    def message(self, scene: Scene) -> str: ...

    @abstractmethod
    def write(self, reply: Reply) -> str: ...

    @abstractmethod
    def read(self, text: str) -> Reply | None: ...

    @abstractmethod
    def guidance(self, guidance: Guidance) -> str: ...

    @abstractmethod
    def request(self, closing: str, actions: Sequence[str], critique: bool) -> str:
        """Asks for a reflection, or for a critique in free text, on the episode above it."""

    @abstractmethod
    def witness(self, rules: str) -> str:
        """The system message of reverse scoring, in which the play comes first and the goal last."""

    @abstractmethod
    def log(self, opening: str, turns: Sequence[Turn]) -> list[str]:
        """What the witness sees: the opening, then a text for each turn."""

    @abstractmethod
    def why(self, action: str) -> str:
        """Ends the log with a candidate, and asks for the goal."""

    @abstractmethod
    def explanation(self, goal: str) -> tuple[str, str]:
        """The answer to `why`: words that lead in, and the goal's own, which are scored."""

    @abstractmethod
    def bare_action(self, action: str) -> tuple[str, str]:
        """A reply with no thought, in the same two parts. Its end is scored too, or "desk 1" would beat "desk 12"."""


@dataclass(frozen=True)
class Tagged(Dialogue):
    """R3L's format: a thought and an action or answer, each in its tags."""

    form: Form = "only action"

    reviewer = "You review the log of an agent's episode, to find where it went wrong."
    _CRITIQUE = "List the mistakes that were made, and for each a concrete way to avoid it next time."
    _REFLECT = """\
Review the episode. Trace any trouble back to its root, draw a lesson that would hold in other tasks, and choose the \
step from which to try again. Answer with one JSON object:
- trajectory_summary: one to three sentences on the approach, the result and how well it was carried out
- root_cause_analysis: ask "why" again and again, from the symptom to the mistaken assumption; null if nothing was wrong
- trajectory_outcome: "success", "success_but_inefficient" or "failure"
- improvement_suggestion: a lesson that stands alone: where it applies, the pitfall and the remedy; null for "success"
- retry_from_step: the earliest step at which the cause appeared, or 0 if the plan was wrong; null for "success"

An example, from another episode:
{"trajectory_summary": "I walked to the gate and pushed it three times, and never got through.", \
"root_cause_analysis": "Why did I not get through? The gate stayed shut. Why? It was locked. Why did I push? I took a \
locked gate for a stuck one.", "trajectory_outcome": "failure", "improvement_suggestion": "When exploring, an action \
that changes nothing will change nothing again. Read the answer to it, and fetch what is missing.", \
"retry_from_step": 2}"""

    @property
    def tag(self) -> str:
        return self.form.split()[1]

    @property
    def format(self) -> str:
        what = "exactly one command" if self.tag == "action" else "only the final answer"
        return f"Reply with your reasoning inside <think></think>, then {what} inside <{self.tag}></{self.tag}>."

    def under(self, briefing: Briefing) -> Dialogue:
        return Tagged(briefing.form)

    def system(self, briefing: Briefing) -> str:
        role = "You reach goals in a text environment, one action at a time." * (self.tag == "action")
        parts = [role, briefing.rules, self.format]
        if briefing.example:
            turns = (
                f"{self.write(Reply(t.thought, t.action))}\nObservation: {t.observation}" for t in briefing.example
            )
            head = f"An example.\nGoal: {briefing.example_goal}\nObservation: {briefing.example_opening}"
            parts.append("\n".join([head, *turns]))
        return "\n\n".join(filter(None, parts))

    def message(self, scene: Scene) -> str:
        lines = [f"Goal: {scene.goal}", f"Step {scene.number}."]
        lines += [f"Your last {self.tag}s: {', '.join(scene.recent)}"] * bool(scene.recent)
        lines += [f"Observation: {scene.observation}"] * bool(scene.observation)
        lines += [f"Valid actions: {', '.join(scene.actions)}"] * bool(scene.actions)
        return "\n".join([*lines, self.format])

    def write(self, reply: Reply) -> str:
        return f"<think>{reply.thought}</think>\n<{self.tag}>{reply.action}</{self.tag}>"

    def read(self, text: str) -> Reply | None:
        thought, closed, rest = text.partition("<think>")[2].partition("</think>")
        if self.form == "any answer" and not closed:
            thought, rest = text.partition("<answer>")[0].replace("<think>", ""), text
        action, ended, _ = rest.partition(f"<{self.tag}>")[2].partition(f"</{self.tag}>")
        if not ended:
            action = stated_answer(rest, boxed=self.form == "any answer") if self.tag == "answer" else ""
        if self.form == "only action" and (text.count("<think>") > 1 or text.count("<action>") > 1):
            return None
        return Reply(thought.strip(), action.strip()) if action.strip() else None

    def guidance(self, guidance: Guidance) -> str:
        return (
            f"An earlier attempt at this task ran into problems. This is its review:\n{guidance.review}\n"
            "Make use of it, but never mention it or the earlier attempt."
        )

    def request(self, closing: str, actions: Sequence[str], critique: bool) -> str:
        listing = "\n".join(f"Step {number}: {action}" for number, action in enumerate(actions))
        return f"{closing}\n\nThe actions were:\n{listing}\n\n{self._CRITIQUE if critique else self._REFLECT}"

    def witness(self, rules: str) -> str:
        return "You watch an agent act, and work out its goal." + f" It was told:\n{rules}" * bool(rules)

    def log(self, opening: str, turns: Sequence[Turn]) -> list[str]:
        first = f"Observation: {opening}\n" * bool(opening)
        return [first, *(f"Action: {turn.action}\nObservation: {turn.observation}\n" for turn in turns)]

    def why(self, action: str) -> str:
        return f"Action: {action}\n\nWhat is the agent's goal?"

    def explanation(self, goal: str) -> tuple[str, str]:
        return "Goal:", f" {goal}"

    def bare_action(self, action: str) -> tuple[str, str]:
        return f"<think></think>\n<{self.tag}>", f"{action}</"


class Terse(Dialogue):
    """For small models trained on it, where each token counts. The valid actions are told by how they differ from
    the first turn's, the goal stands before every reply, and the reply is the bare action."""

    bare = True
    write, read = Compact().write, Compact().read
    _ASIDES = re.compile(r"You arrive at [^.]*\.|Looking quickly around|In it\b|On the|you see|^You are in the [^.]*\.")

    def system(self, briefing: Briefing) -> str:
        return ""

    def message(self, scene: Scene) -> str:
        changes = _changes(scene.first_actions, scene.actions, scene.recent[-1:])
        return f" {self._seen(scene.observation)}{changes} goal {squeeze(scene.goal)}"

    def guidance(self, guidance: Guidance) -> str:
        return f" hint {guidance.advice.strip()}"

    def request(self, closing: str, actions: Sequence[str], critique: bool) -> str:
        listing = "".join(f" #{number} {action}" for number, action in enumerate(actions))
        return f"{listing} {squeeze(closing.partition('.')[0])} {'critique' if critique else 'review'}"

    def witness(self, rules: str) -> str:
        return " watch"

    def log(self, opening: str, turns: Sequence[Turn]) -> list[str]:
        return [f" {self._seen(opening)}", *(f" did {turn.action} {self._seen(turn.observation)}" for turn in turns)]

    def why(self, action: str) -> str:
        return f" did {action} why"

    def explanation(self, goal: str) -> tuple[str, str]:
        return "", f" {squeeze(goal)}"

    def bare_action(self, action: str) -> tuple[str, str]:
        return "", f" {action}"

    def _seen(self, observation: str) -> str:
        return squeeze(self._ASIDES.sub("", observation))


DIALOGUES: dict[str, Dialogue] = {"react": Tagged(), "compact": Terse()}


@lru_cache(maxsize=4096)
def _changes(first: tuple[str, ...], now: tuple[str, ...], last: tuple[str, ...]) -> str:
    verbs = {action.partition(" ")[0] for action in now} - {action.partition(" ")[0] for action in first}
    gone = fold_actions(list(set(first) - {*now, *last}))
    return (f" not {gone}" if gone else "") + (f" can {' '.join(sorted(verbs))}" if verbs else "")
