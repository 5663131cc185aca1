"""What stands for log π in the loss: a causal model's own likelihood, or a diffusion model's masked bound on it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from random import Random
from typing import Any

import torch

from unstuck.agent.conversation import Conversation
from unstuck.agent.decision import Decision
from unstuck.agent.prompter import Prompter
from unstuck.envs.base import Situation
from unstuck.models.masked import Masked, MaskedBatch
from unstuck.models.network import Network
from unstuck.models.tree import Branch, Tree

Piece = Branch | Masked
"""Some tokens that are trained, in their context."""


class Likelihood(ABC):
    @abstractmethod
    def reply(self, situation: Situation, decision: Decision, temperature: float, seed: int) -> Piece: ...

    @abstractmethod
    def goal(self, situation: Situation, action: str, seed: int) -> Piece:
        """As reverse scoring asks for it."""

    @abstractmethod
    def passes(self, network: Network, pieces: Sequence[Any], dtype: torch.dtype) -> Tree | MaskedBatch: ...


class Exact(Likelihood):
    def __init__(self, conversation: Conversation) -> None:
        self.conversation = conversation

    def reply(self, situation: Situation, decision: Decision, temperature: float, seed: int) -> Branch:
        context = self.conversation.prompt(situation)
        assert context is not None  # it fitted when the reply was sampled, and has not grown
        return Branch(context, decision.reply, temperature)

    def goal(self, situation: Situation, action: str, seed: int) -> Branch:
        return self.conversation.explanations(situation, [action])[0]

    def passes(self, network: Network, pieces: Sequence[Any], dtype: torch.dtype) -> Tree:
        return Tree(network, pieces, dtype)


class Bound(Likelihood):
    """LLaDA's: n of a span's L tokens are hidden, with n uniform, and each counts L/n times."""

    def __init__(self, prompter: Prompter) -> None:
        self.prompter = prompter

    def reply(self, situation: Situation, decision: Decision, temperature: float, seed: int) -> Masked:
        context, reply = self.prompter.prompt(situation).ids, decision.reply
        # The canvas went on past the reply's end, and what stood there was never part of the action.
        rest = [self.prompter.traits.mask_id] * (self.prompter.settings.reply_tokens - len(reply))
        return hide([*context, *reply, *rest], len(context), len(reply), seed)

    def goal(self, situation: Situation, action: str, seed: int) -> Masked:
        ids, (start, end) = self.prompter.explanation(situation, action)
        return hide(ids, start, end - start, seed)

    def passes(self, network: Network, pieces: Sequence[Any], dtype: torch.dtype) -> MaskedBatch:
        return MaskedBatch(network, pieces, dtype)


def hide(ids: Sequence[int], start: int, length: int, seed: int) -> Masked:
    """One seed hides the same share of any span, and prefers the same places, so that chance cancels between two."""
    rng = Random(seed)
    count = int(rng.random() * length) + 1
    order = sorted((rng.random(), place) for place in range(start, start + length))
    return Masked(ids, sorted(place for _, place in order[:count]), length / count)
