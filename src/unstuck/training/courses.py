"""What `sft` does for each kind of model: its examples and its loss."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from random import Random
from typing import ClassVar, Generic, TypeVar

import torch

from unstuck.agent.conversation import Conversation
from unstuck.agent.dialogues import DIALOGUES, Scene
from unstuck.agent.layouts import LAYOUTS
from unstuck.agent.prompter import Prompter
from unstuck.agent.settings import AgentSettings, defaults_for
from unstuck.errors import InputError
from unstuck.evaluation.metrics import mean
from unstuck.models.families import SCRATCH
from unstuck.models.linear import training_dtype
from unstuck.models.load import choose_device
from unstuck.models.masked import Masked, MaskedBatch
from unstuck.models.model import Model
from unstuck.models.network import Network
from unstuck.models.scratch import new_model
from unstuck.models.tree import Branch, Tree
from unstuck.runs.ranks import ALONE, Ranks
from unstuck.seeds import derive_seed
from unstuck.training.coach import Coach
from unstuck.training.demonstrations import Demonstrations, Example
from unstuck.training.lessons import Lesson, Lessons
from unstuck.training.settings import SftSettings

Batch = TypeVar("Batch")
Measured = dict[str, float | None]

_SORTED_BATCHES = 6
_SURVEY = 10_000  # turns from which a new tokenizer and the reply's length are chosen


class Course(ABC, Generic[Batch]):
    causal: ClassVar[bool]
    model: Model

    def __init__(self, s: SftSettings, coach: Coach, start: Model | None) -> None:
        self.s, self.coach, self._start = s, coach, start
        # A β that was tuned for the old weights says nothing about the new.
        self._taught = {key: value for key, value in (start.agent_defaults if start else {}).items() if key != "betas"}
        self.prompt: str = s.prompt or self._taught.get("prompt", "react" if start else "compact")

    @abstractmethod
    def batches(self, step: int, count: int) -> Iterator[Batch]: ...

    @abstractmethod
    def backward(self, batch: Batch, ranks: Ranks) -> Measured:
        """Add this rank's part of the gradient of the batch's mean loss. Every rank has the whole batch."""

    def _prepare(self, texts: Iterable[str], replies: Iterable[str]) -> AgentSettings:
        """Settle the model, and the agent settings that it is taught and will be saved with."""
        s, taught = self.s, self._taught
        self.model = model = self._start or new_model(
            texts, self.causal, s.width, s.layers, s.seed, choose_device(s.device)
        )
        if taught.get("prompt") != self.prompt:
            taught = {"prompt": self.prompt} | ({"turns": 30} if self.prompt == "compact" and not self.causal else {})
        longest = max(map(model.require_chat().encode, set(replies)), key=len)
        usual = AgentSettings.of(defaults_for(self.causal, taught, self.coach.envs[0].questions, model.context))
        if s.reply_tokens:
            taught["reply_tokens"] = s.reply_tokens
        elif self.prompt == "compact" or model.network.traits.family == SCRATCH:
            taught["reply_tokens"] = max(len(longest) + 1, taught.get("reply_tokens", 0))
        elif usual.reply_tokens <= len(longest):
            taught["reply_tokens"] = min(len(longest) + 1, model.context // 2)
        model.agent_defaults = taught
        settings = AgentSettings.of(usual.model_dump() | taught)
        if len(longest) >= settings.reply_tokens:
            shown = model.require_chat().decode(longest)[:80]
            raise InputError(f"the reply {shown!r} has {len(longest)} tokens; raise reply_tokens above that")
        return settings


class DiffusionCourse(Course[list[Example]]):
    """The loss is the masked-diffusion bound of the reply or of the goal, per token."""

    causal = False

    def __init__(self, s: SftSettings, coach: Coach, start: Model | None) -> None:
        super().__init__(s, coach, start)
        self.data, layout = Demonstrations(coach, s.goal_share, s.decoys), LAYOUTS[self.prompt]
        survey = list(islice(self.data.moments(derive_seed(s.seed, "survey")), min(_SURVEY, s.steps * s.batch)))
        texts = ("".join(text for _, text in layout.pieces(m.situation)) + layout.write(m.advice) for m in survey)
        settings = self._prepare(texts, (layout.write(moment.advice) for moment in survey))
        self.prompter = Prompter(self.model, settings)

    def batches(self, step: int, count: int) -> Iterator[list[Example]]:
        size, rng = self.s.batch, Random(derive_seed(self.s.seed, "masks", step))
        moments = self.data.moments(derive_seed(self.s.seed, "play", step))
        examples = list(islice(self.data.examples(moments, self.prompter, rng), count * size))
        rng.shuffle(examples)
        # Batches of similar length waste little on padding. Sorting only a few at a time keeps each of them varied.
        for first in range(0, len(examples), _SORTED_BATCHES * size):
            window = sorted(examples[first : first + _SORTED_BATCHES * size], key=lambda example: len(example.ids))
            batches = [window[start : start + size] for start in range(0, len(window), size)]
            yield from rng.sample(batches, len(batches))

    def backward(self, batch: list[Example], ranks: Ranks) -> Measured:
        return masked_backward(self.model.network, batch, training_dtype(self.model.network.device), ranks)


class CausalCourse(Course[list[list[Branch]]]):
    """The loss is the cross-entropy of replies, goals and reflections, per token. An example is one episode's tree."""

    causal = True

    def __init__(self, s: SftSettings, coach: Coach, start: Model | None) -> None:
        super().__init__(s, coach, start)
        if start is None and self.prompt != "compact":
            raise InputError("a new causal model has no chat template; leave --prompt out")
        self.data, layout = Lessons(coach, s.goal_share, s.decoys), DIALOGUES[self.prompt]
        survey = list(islice(self.data.draw(derive_seed(s.seed, "survey")), min(_SURVEY // 10, s.steps * s.batch)))
        replies = (
            layout.under(lesson.base.situations[0].briefing).write(reply)
            for lesson in survey
            for reply in lesson.advice
        )
        settings = self._prepare((text for lesson in survey for text in self._texts(lesson)), replies)
        self.conversation = Conversation(self.model, settings)

    def batches(self, step: int, count: int) -> Iterator[list[list[Branch]]]:
        lessons = self.data.draw(derive_seed(self.s.seed, "play", step))
        for _ in range(count):
            batch = [lesson.branches(self.conversation) for lesson in islice(lessons, self.s.batch)]
            if not any(batch):
                raise InputError("no turn of the expert's play fits the model's context; lower reply_tokens")
            yield batch

    def backward(self, batch: list[list[Branch]], ranks: Ranks) -> Measured:
        network, branches = self.model.network, [branch for episode in ranks.share(batch) for branch in episode]
        (count,), loss, tokens = ranks.total(sum(len(branch.reply) for branch in branches)), 0.0, 0
        if branches:
            tree = Tree(network, branches, training_dtype(network.device))
            loss, tokens = -float(tree.backward(lambda _, own: -own.sum() / count).sum()) / count, tree.tokens
        return dict(zip(("loss", "tokens"), ranks.total(loss, tokens), strict=True))

    def _texts(self, lesson: Lesson) -> Iterator[str]:
        layout, base = DIALOGUES[self.prompt], lesson.base
        for situation, step, reply in zip(base.situations, base.steps, lesson.advice, strict=False):
            scene = Scene(situation.goal, 0, step.observation, situation.actions, base.situations[0].actions, ())
            yield f"{layout.message(scene)} >{layout.write(reply)}"
        if lesson.explained:
            yield layout.witness("") + layout.why(lesson.advice[0].action)
        if lesson.reflection:
            yield layout.request(base.closing(), [decision.action for decision in base.decisions], lesson.critique)
            yield lesson.review()
            yield layout.guidance(lesson.reflection.guidance(0))


def masked_backward(network: Network, whole: Sequence[Example], dtype: torch.dtype, ranks: Ranks = ALONE) -> Measured:
    """The weights' gradients must be 0 at the start."""
    batch = ranks.share(whole)
    sizes = [len(example.masked) for example in batch]
    weights = torch.tensor([1 / size / len(whole) for size in sizes for _ in range(size)], device=network.device)
    rows = MaskedBatch(network, [Masked(example.ids, example.masked) for example in batch], dtype)
    log_probs = rows.backward(lambda tokens, own: -(own * weights[tokens]).sum()).cpu()
    losses = [-float(own.mean()) for own in log_probs.split(sizes)] if batch else []
    found = ranks.collect([(example.of_goal, loss) for example, loss in zip(batch, losses, strict=True)])
    return {
        "loss": mean(loss for _, loss in found),
        "reply_loss": mean(loss for of_goal, loss in found if not of_goal),
        "goal_loss": mean(loss for of_goal, loss in found if of_goal),
        "tokens": sum(len(example.ids) for example in whole),
    }
