"""From a group to what is trained: which episodes, which of their turns, under which context, and how much."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from unstuck.agent.conversation import Conversation
from unstuck.agent.episodes import Episode
from unstuck.models.tree import Branch
from unstuck.training.advantages import advantages, length_penalty
from unstuck.training.explore import Group
from unstuck.training.losses import Role, Trajectory
from unstuck.training.methods import Method


class Member(NamedTuple):
    episode: Episode
    first: int
    """The first turn that is trained."""
    advantage: float = 0.0
    role: Role = "policy"


@dataclass(frozen=True)
class Credit:
    conversation: Conversation
    method: Method
    alpha: float
    top: float | None
    free_tokens: int

    def members(self, group: Group) -> list[Member]:
        """A crashed episode is no member: it is neither trained on nor counted in the mean."""
        attempts = [attempt for attempt in group if attempt.base.error is None]
        members = []
        if self.method.explorer == "critique":
            improved = [
                (attempt.retry.reward, -i) for i, attempt in enumerate(attempts) if attempt.retry and attempt.improved
            ]
            best = -max(improved)[1] if improved else None
            for i, attempt in enumerate(attempts):
                members.append(Member(attempt.episodes[-1], 0, role="rerun") if i == best else Member(attempt.base, 0))
        else:
            for attempt in attempts:
                first = (attempt.pivot or 0) * self.method.credit
                members += [Member(episode, first) for episode in attempt.episodes if episode.error is None]
        values = advantages([self._reward(one.episode) for one in members], self.method, alpha=self.alpha, top=self.top)
        return [member._replace(advantage=value) for member, value in zip(members, values, strict=True)]

    def trajectories(self, group: Group) -> list[Trajectory]:
        batch = []
        for episode, first, advantage, role in self.members(group):
            turns = self._turns(episode, first, self.conversation.settings.temperature, guided=False)
            sampled = [p for decision in episode.decisions[first:] for p in decision.log_probs]
            batch.append(Trajectory(turns, advantage, role, None if episode.guidance else sampled))
        for attempt in group if self.method.explorer == "reflect-retry" else ():
            if attempt.improved and attempt.review and attempt.retry:
                reflection = [Branch(attempt.review.prompt, attempt.review.reply)]
                guided = self._turns(attempt.retry, attempt.pivot or 0, 1.0, guided=True)
                batch += [Trajectory(turns, 1.0, "auxiliary") for turns in (reflection, guided)]
        return batch

    def _turns(self, episode: Episode, first: int, temperature: float, guided: bool) -> list[Branch]:
        turns = []
        for situation, decision in zip(episode.situations[first:], episode.decisions[first:], strict=False):
            context = self.conversation.prompt(situation if guided else replace(situation, guidance=None))
            assert context is not None  # it fitted when the reply was sampled, and has not grown
            turns.append(Branch(context, decision.reply, temperature))
        return turns

    def _reward(self, episode: Episode) -> float:
        if not self.method.penalize_length:
            return episode.reward
        lengths: Sequence[int] = [len(decision.reply) for decision in episode.decisions]
        return (episode.reward >= 1) + length_penalty(
            lengths, self.conversation.settings.reply_tokens, self.free_tokens
        )
