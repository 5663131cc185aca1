"""What a causal model is told, message by message, and how its replies are written and read."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from unstuck.agent.folding import fold_actions, squeeze
from unstuck.agent.layouts import Compact, Reply
from unstuck.envs.base import Briefing, Guidance

RECAP = 4  # past actions that a message repeats


class Scene(NamedTuple):
    """What one message of the environment's holds."""

    goal: str
    number: int
    observation: str
    actions: tuple[str, ...]
    first_actions: tuple[str, ...]
    recent: tuple[str, ...]


class Dialogue(ABC):
    bare = False
    """Whether the messages follow one another outside any chat template."""
    reviewer = ""
    """The system message of a reflection in a conversation of its own."""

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


class Tagged(Dialogue):
    """R3L's format: a thought and an action, each in its tags."""

    reviewer = "You review the log of an agent's episode, to find where it went wrong."
    _FORMAT = "Reply with your reasoning inside <think></think>, then exactly one command inside <action></action>."
    _REPLY = re.compile(r"<think>(.*?)</think>.*?<action>(.*?)</action>", re.DOTALL)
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

    def system(self, briefing: Briefing) -> str:
        parts = ["You reach goals in a text environment, one action at a time.", briefing.rules, self._FORMAT]
        if briefing.example:
            turns = (
                f"{self.write(Reply(t.thought, t.action))}\nObservation: {t.observation}" for t in briefing.example
            )
            head = f"An example.\nGoal: {briefing.example_goal}\nObservation: {briefing.example_opening}"
            parts.append("\n".join([head, *turns]))
        return "\n\n".join(filter(None, parts))

    def message(self, scene: Scene) -> str:
        lines = [f"Goal: {scene.goal}", f"Step {scene.number}."]
        lines += [f"Your last actions: {', '.join(scene.recent)}"] * bool(scene.recent)
        lines += [f"Observation: {scene.observation}"] * bool(scene.observation)
        lines += [f"Valid actions: {', '.join(scene.actions)}"] * bool(scene.actions)
        return "\n".join([*lines, self._FORMAT])

    def write(self, reply: Reply) -> str:
        return f"<think>{reply.thought}</think>\n<action>{reply.action}</action>"

    def read(self, text: str) -> Reply | None:
        match = self._REPLY.search(text)
        if match is None or text.count("<think>") > 1 or text.count("<action>") > 1 or not match[2].strip():
            return None
        return Reply(match[1].strip(), match[2].strip())

    def guidance(self, guidance: Guidance) -> str:
        return (
            f"An earlier attempt at this task ran into problems. This is its review:\n{guidance.review}\n"
            "Make use of it, but never mention it or the earlier attempt."
        )

    def request(self, closing: str, actions: Sequence[str], critique: bool) -> str:
        listing = "\n".join(f"Step {number}: {action}" for number, action in enumerate(actions))
        return f"{closing}\n\nThe actions were:\n{listing}\n\n{self._CRITIQUE if critique else self._REFLECT}"


class Terse(Dialogue):
    """For small models trained on it, where each token counts. The valid actions are told by how they differ from
    the first turn's, the goal stands before every reply, and the reply is the bare action."""

    bare = True
    write, read = Compact().write, Compact().read
    _ASIDES = re.compile(r"You arrive at [^.]*\.|Looking quickly around|In it\b|On the|you see|^You are in the [^.]*\.")

    def system(self, briefing: Briefing) -> str:
        return ""

    def message(self, scene: Scene) -> str:
        seen = squeeze(self._ASIDES.sub("", scene.observation))
        return f" {seen}{_changes(scene.first_actions, scene.actions, scene.recent[-1:])} goal {squeeze(scene.goal)}"

    def guidance(self, guidance: Guidance) -> str:
        return f" hint {guidance.advice.strip()}"

    def request(self, closing: str, actions: Sequence[str], critique: bool) -> str:
        listing = "".join(f" #{number} {action}" for number, action in enumerate(actions))
        return f"{listing} {squeeze(closing.partition('.')[0])} {'critique' if critique else 'review'}"


DIALOGUES: dict[str, Dialogue] = {"react": Tagged(), "compact": Terse()}


@lru_cache(maxsize=4096)
def _changes(first: tuple[str, ...], now: tuple[str, ...], last: tuple[str, ...]) -> str:
    verbs = {action.partition(" ")[0] for action in now} - {action.partition(" ")[0] for action in first}
    gone = fold_actions(list(set(first) - {*now, *last}))
    return (f" not {gone}" if gone else "") + (f" can {' '.join(sorted(verbs))}" if verbs else "")
