"""What a diffusion model's prompt says, as tagged pieces of text, and how a reply is written and read."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Literal, NamedTuple

from unstuck.agent.folding import fold_actions, squeeze
from unstuck.envs.base import Situation, Turn

Tag = Literal["frame", "example", "goal", "observation", "thought", "action", "choices"]
Piece = tuple[Tag, str]


class Reply(NamedTuple):
    thought: str
    action: str


class Layout(ABC):
    system: str | None = None
    """None for a bare prompt, outside any chat template."""
    thought_label = ""
    action_label = ""
    pads_candidates = False
    """Whether a scored action is padded to a whole reply's length, as the model saw it in training."""

    @abstractmethod
    def pieces(self, situation: Situation) -> list[Piece]:
        """Exactly one piece is the goal."""

    @abstractmethod
    def write(self, reply: Reply) -> str: ...

    @abstractmethod
    def read(self, text: str) -> Reply | None: ...


class React(Layout):
    """The paper's order: rules, an example, the reply's format, the goal, the opening, recent turns, valid actions."""

    system = "You reach goals in a text environment, one action at a time."
    thought_label = "Thought:"
    action_label = "Action:"

    _REPLY = re.compile(r"Thought:(.*?)Action:[ \t]*\n?[ \t]*(\S[^\n]*)", re.DOTALL | re.IGNORECASE)
    _FORMAT = (
        "Reply with exactly two lines:\nThought: what you know, and what to do next\nAction: one command\n\n"
        "Now it is your turn.\nGoal:"
    )

    def pieces(self, situation: Situation) -> list[Piece]:
        briefing = situation.briefing
        pieces: list[Piece] = [("example", f"{briefing.rules}\n\n")] if briefing.rules else []
        if briefing.example:
            play = "".join(text for _, text in self._play(briefing.example_opening, briefing.example))
            pieces.append(("example", f"Here is an example.\nGoal: {briefing.example_goal}{play}\n\n"))
        pieces += [("frame", self._FORMAT), ("goal", f" {situation.goal}")]
        pieces += self._play(situation.opening, situation.history)
        if situation.actions:
            pieces.append(("choices", f"\n\nValid actions: {', '.join(situation.actions)}"))
        return pieces

    def write(self, reply: Reply) -> str:
        return f"Thought: {reply.thought}\nAction: {reply.action}"

    def read(self, text: str) -> Reply | None:
        match = self._REPLY.search(text)
        if match is None:
            return None
        # Models write "Action: The next action is to open fridge 1", and quote their commands.
        action = re.sub(r"^.*\baction\b.*?(?::|\bis to\b)", "", match[2], flags=re.IGNORECASE).strip(" \t\r'/")
        return Reply(match[1].strip(), action) if action else None

    def _play(self, opening: str, turns: Iterable[Turn]) -> list[Piece]:
        pieces: list[Piece] = [("observation", f"\nObservation: {opening}")] if opening else []
        for action, observation, thought, *_ in turns:
            if thought:
                pieces.append(("thought", f"\nThought: {thought}"))
            pieces += [("action", f"\nAction: {action}"), ("observation", f"\nObservation: {observation}")]
        return pieces


class Compact(Layout):
    """For small models trained on it, where each token counts: the valid actions, the latest observation, past actions
    and the goal, with repetition folded away. The reply is the bare action.

    The goal comes last because a small model finds what lies at a fixed distance from the reply far sooner.
    """

    pads_candidates = True

    def pieces(self, situation: Situation) -> list[Piece]:
        history = situation.history
        return [
            ("choices", f"can {fold_actions(situation.actions)}".rstrip()),
            ("observation", f" saw {squeeze(history[-1].observation if history else situation.opening)}".rstrip()),
            ("frame", " did"),
            *(("action", f" {turn.action}") for turn in history),
            ("frame", " goal"),
            ("goal", f" {situation.goal}"),
            ("frame", " >"),
        ]

    def write(self, reply: Reply) -> str:
        return f" {reply.action}"

    def read(self, text: str) -> Reply | None:
        action = text.strip().partition("\n")[0]
        return Reply("", action) if action else None


LAYOUTS: dict[str, Layout] = {"react": React(), "compact": Compact()}
