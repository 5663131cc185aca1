"""Each method's loss, as a sum over tokens.

Every weight is fixed before the first pass, from the whole batch. So the tree may hand over any tokens in any order,
and the gradient does not depend on how the batch is split.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from unstuck.runs.ranks import ALONE, Ranks
from unstuck.training.likelihoods import Piece
from unstuck.training.methods import Method

Role = Literal["policy", "auxiliary", "rerun"]
"""An auxiliary sample is trained by cross-entropy. Critique-GRPO's rerun has a loss of its own."""


@dataclass
class Trajectory:
    turns: Sequence[Piece]
    """Only those that are trained."""
    advantage: float
    role: Role = "policy"
    sampled: Sequence[float] | None = None
    """The sampler's log-probabilities of the replies' tokens, under these very contexts."""

    @property
    def tokens(self) -> int:
        return sum(len(turn.reply) for turn in self.turns)

    @property
    def length(self) -> float:
        """The tokens that the trained ones stand for."""
        return sum(len(turn.reply) * turn.scale for turn in self.turns)


class Objective:
    def __init__(self, batch: Sequence[Trajectory], method: Method, device: torch.device, ranks: Ranks = ALONE) -> None:
        """`batch` is this rank's part. The denominators are the whole step's."""
        self.method, self.device = method, device
        batch = [one for one in batch if one.turns and (one.advantage or method.loss != "imitation")]
        counts = sum(one.length for one in batch), sum(one.role == "auxiliary" for one in batch), len(batch)
        tokens, auxiliary, members = ranks.total(*counts)

        def weight(one: Trajectory) -> float:
            peers = auxiliary if one.role == "auxiliary" else members - auxiliary
            return 1 / (tokens if method.mean == "token" else one.length * peers)

        # Without an advantage there is nothing to compute, but the tokens still count in the mean.
        self.trained = [one for one in batch if one.advantage or method.kl]
        self.branches = [turn for one in self.trained for turn in one.turns]
        self._owner = torch.tensor([i for i, one in enumerate(self.trained) for _ in range(one.tokens)], device=device)
        self._weight = self._spread([weight(one) for one in self.trained])
        self._weight *= torch.tensor([turn.scale for turn in self.branches for _ in turn.reply], device=device)
        self._advantage = self._spread([one.advantage for one in self.trained])
        self._auxiliary, self._rerun = (
            self._spread([one.role == role for one in self.trained]) for role in ("auxiliary", "rerun")
        )
        self.reference: Tensor | None = None
        """The starting model's log-probabilities, which a KL term needs."""
        self.log_ratio: Tensor | None = None
        """log π/π_old at the current weights. None while the sampler has those weights, and every ratio is 1."""

    def sampled(self) -> Tensor:
        """NaN where the sampler saw another context."""
        values = [p for one in self.trained for p in one.sampled or [torch.nan] * one.tokens]
        return torch.tensor(values, device=self.device)

    def compare(self, current: Tensor) -> None:
        """Set `log_ratio` from the current log-probabilities."""
        ratios = torch.where(self._auxiliary | self._rerun, 0.0, current - self.sampled())
        if self.method.loss == "sequence-ratio":
            sums = ratios.new_zeros(len(self.trained)).index_add(0, self._owner, ratios)
            ratios = (sums / self._owner.bincount())[self._owner]
        self.log_ratio = ratios

    def __call__(self, tokens: Tensor, log_probs: Tensor) -> Tensor:
        method, advantage = self.method, self._advantage[tokens]
        loss = plain = -advantage * log_probs
        if method.loss.endswith("ratio"):
            # The value is the fixed ratio; the gradient flows through each token's own log-probability.
            log_ratio = 0.0 if self.log_ratio is None else self.log_ratio[tokens].clamp(max=20)
            ratio = (log_probs - log_probs.detach() + log_ratio).exp()
            clipped = ratio.clamp(1 - method.clip[0], 1 + method.clip[1])
            loss = -torch.minimum(ratio * advantage, clipped * advantage)
        p = log_probs.exp()
        loss = torch.where(self._rerun[tokens], -advantage * p / (p + 0.1), loss)
        loss = torch.where(self._auxiliary[tokens], plain, loss) / (1 + method.tau)
        if method.kl:
            assert self.reference is not None
            gap = self.reference[tokens] - log_probs
            # The k3 estimator goes with a ratio, and OPMD's squared difference with the plain loss.
            loss = loss + method.kl * (gap.exp() - 1 - gap if method.loss.endswith("ratio") else gap.square() / 2)
        return (loss * self._weight[tokens]).sum()

    def _spread(self, values: Sequence[float]) -> Tensor:
        return torch.tensor(values, device=self.device)[self._owner.long()]
