"""From a group to what is trained: which episodes, which of their turns, under which context, and how much."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import NamedTuple

from unstuck.agent.episodes import Episode
from unstuck.evaluation.metrics import retry_turns
from unstuck.models.tree import Branch
from unstuck.seeds import derive_seed
from unstuck.training.advantages import advantages, length_penalty
from unstuck.training.explore import Group
from unstuck.training.likelihoods import Likelihood, Piece
from unstuck.training.losses import Role, Trajectory
from unstuck.training.methods import Method
from unstuck.training.settings import TrainSettings


class Member(NamedTuple):
    episode: Episode
    first: int
    """The first turn that is trained."""
    advantage: float = 0.0
    role: Role = "policy"


@dataclass(frozen=True)
class Credit:
    likelihood: Likelihood
    method: Method
    s: TrainSettings
    reply_tokens: int
    goal_share: float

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
        values = advantages(
            [self._reward(one.episode) for one in members], self.method, alpha=self.s.alpha, top=self.s.top
        )
        return [member._replace(advantage=value) for member, value in zip(members, values, strict=True)]

    def trajectories(self, group: Group) -> list[Trajectory]:
        # A turn's masks are the same throughout the group, and so in a base and its retry.
        batch, seed = [], group[0].base.seed
        for episode, first, advantage, role in self.members(group):
            # A repeat is judged by itself, so a base's counts also before the pivot.
            retries = retry_turns(one.action for one in episode.decisions) if self.s.repeat_penalty else []
            repeats = [turn for retry in retries for turn in retry if turn >= episode.own_turn]
            others = [turn for turn in range(first, len(episode.decisions)) if turn not in repeats]
            batch.append(self._trajectory(episode, others, advantage, role, seed))
            if repeats:
                batch.append(self._trajectory(episode, repeats, -self.s.repeat_penalty, "policy", seed))
            if episode.reward >= 1 and Random(derive_seed(episode.seed, "goal")).random() < self.goal_share:
                played = enumerate(zip(episode.situations, episode.decisions, strict=False))
                goals = [
                    self.likelihood.goal(one, own.action, derive_seed(seed, "goal", i)) for i, (one, own) in played
                ]
                batch.append(Trajectory(goals, 1.0, "auxiliary"))
        for attempt in group if self.method.explorer == "reflect-retry" else ():
            if attempt.improved and attempt.review and attempt.retry:
                reflection: list[Piece] = [Branch(attempt.review.prompt, attempt.review.reply)]
                own = range(attempt.pivot or 0, len(attempt.retry.decisions))
                guided = self._pieces(attempt.retry, own, 1.0, seed, guided=True)
                batch += [Trajectory(turns, 1.0, "auxiliary") for turns in (reflection, guided)]
        return batch

    def _trajectory(
        self, episode: Episode, turns: Sequence[int], advantage: float, role: Role, seed: int
    ) -> Trajectory:
        pieces = self._pieces(episode, turns, self.s.temperature, seed, guided=False)
        sampled = [p for turn in turns for p in episode.decisions[turn].log_probs]
        return Trajectory(pieces, advantage, role, None if episode.guidance else sampled)

    def _pieces(
        self, episode: Episode, turns: Sequence[int], temperature: float, seed: int, guided: bool
    ) -> list[Piece]:
        situations = episode.situations if guided else [replace(one, guidance=None) for one in episode.situations]
        return [
            self.likelihood.reply(situations[turn], episode.decisions[turn], temperature, derive_seed(seed, turn))
            for turn in turns
        ]

    def _reward(self, episode: Episode) -> float:
        if not self.method.penalize_length:
            return episode.reward
        lengths: Sequence[int] = [len(decision.reply) for decision in episode.decisions]
        return (episode.reward >= 1) + length_penalty(lengths, self.reply_tokens, self.s.free_tokens)
