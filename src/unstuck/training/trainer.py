"""One step of reinforcement learning: explore, assign credit, update."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import groupby
from math import isfinite
from pathlib import Path
from typing import Self

import torch

from unstuck.agent.agent import Agent
from unstuck.agent.episodes import MAX_STEPS
from unstuck.agent.local import CausalSpeaker
from unstuck.agent.reflection import Reviewer
from unstuck.envs.base import Env, Task
from unstuck.errors import InputError
from unstuck.models.causal import CausalModel
from unstuck.models.engine import Engine, Forced
from unstuck.models.families import SCRATCH
from unstuck.models.linear import training_dtype
from unstuck.models.load import load_model, named_dtype
from unstuck.models.locate import ADAPTER
from unstuck.models.lora import add_adapter, save_adapter
from unstuck.models.network import Network
from unstuck.models.tree import Tree
from unstuck.runs.folder import Record, replacing_folder
from unstuck.runs.ranks import ALONE, Ranks
from unstuck.seeds import derive_seed
from unstuck.training.credit import Credit
from unstuck.training.explore import Explorer, Group
from unstuck.training.losses import Objective, Trajectory
from unstuck.training.optimizer import Optimizer, should_shard
from unstuck.training.settings import EVAL_TASKS, TrainSettings

_WIDTH = 1024  # episodes in play at once


class Trainer:
    def __init__(
        self, model: CausalModel, env: Env, s: TrainSettings, dtype: torch.dtype, ranks: Ranks = ALONE
    ) -> None:
        """`dtype` is that of the arithmetic, in sampling and in training."""
        self.model, self.s, self.dtype, self.method = model, s, dtype, s.resolved_method()
        self.ranks = ranks
        network, small = model.network, model.network.traits.family == SCRATCH
        self.agent = Agent(model, "sample", attempts=env.attempts, **s.agent_settings(), temperature=s.temperature)
        assert isinstance(self.agent.speaker, CausalSpeaker)
        conversation = self.agent.speaker.prompter
        reviewer = None
        if self.method.explorer != "bases":
            limit = s.reflection_tokens or min(4096, conversation.context // 5)
            temperature = 0.7 if self.method.explorer == "critique" else s.temperature
            reviewer = Reviewer(model, conversation, limit, temperature, s.fresh_reflection)
        max_steps = s.max_steps or env.step_limit or MAX_STEPS
        policy = self.agent.decide_all
        self.explorer = Explorer(env, policy, reviewer, self.method, s.group, max_steps, s.check_reward, _WIDTH)
        self.credit = Credit(conversation, self.method, s.alpha, s.top, s.free_tokens)

        sharded_in = dtype if should_shard(s.shard, ranks, not s.lora, small) else None
        self.reference = _frozen(network, sharded_in) if self.method.kl else None
        self.adapter = add_adapter(network.module, s.lora, s.seed) if s.lora else None
        self.optimizer = Optimizer(
            network.module, muon=False, beta2=0.999, weight_decay=0.01, ranks=ranks, sharded_in=sharded_in
        )
        self.lr = s.lr or (5e-4 if small else 1e-6) * (10 if s.lora else 1)
        # The paper's sizes are beyond a large model that has no GPU.
        tasks, eval_tasks = (
            (16, EVAL_TASKS) if small else (96, EVAL_TASKS) if network.device.type == "cuda" else (4, 20)
        )
        self.tasks, self.eval_tasks = s.tasks or tasks, s.eval_tasks or eval_tasks

    @classmethod
    def load(cls, folder: Path, env: Env, s: TrainSettings, ranks: Ranks = ALONE) -> Self:
        named_dtype(s.dtype)  # refused before a long load
        if s.lora and (folder / ADAPTER).exists():
            raise InputError("the model is itself an adapter; start from its base, or train full weights")
        # Trained weights are float32, in which small updates are not lost. Under LoRA those are only the adapters.
        model = load_model(folder, dtype=s.dtype if s.lora else "float32", device=s.device)
        if not isinstance(model, CausalModel):
            raise InputError(f"train needs a causal model, and {s.model} is a diffusion model; sft teaches those")
        network = model.network
        # A small model is no faster in bfloat16.
        own = s.lora or network.traits.family == SCRATCH
        dtype = named_dtype(s.dtype) or (network.module.dtype if own else training_dtype(network.device))
        return cls(model, env, s, dtype, ranks)

    def save(self, folder: Path, base: str) -> None:
        """All ranks call this. `base` names the starting model, to which an adapter refers."""
        masters = self.optimizer.masters()
        if self.ranks.leads:
            with replacing_folder(folder) as partial:
                if self.adapter is None:
                    self.model.save(partial, masters)
                else:
                    save_adapter(self.adapter, base, partial)

    def new_engine(self) -> Engine:
        """A sampler with the current weights and an empty cache."""
        return Engine(self.model.network, self.dtype, self.s.cache_gb)

    def explore(self, step: int, tasks: Sequence[Task]) -> list[Group]:
        """This rank's share of the step's groups."""
        if step % self.s.sync == 0:
            self.model.engine = self.new_engine()
        return self.explorer.explore(
            self.ranks.share(list(enumerate(tasks))), derive_seed(self.s.seed, "explore", step)
        )

    def update(self, step: int, groups: Sequence[Group]) -> Record:
        network = self.model.network
        batch = [trajectory for group in groups for trajectory in self.credit.trajectories(group)]
        objective = Objective(batch, self.method, network.device, self.ranks)
        lags = step % self.s.sync > 0 and self.method.loss.endswith("ratio")
        if lags:
            self._score_distilled(objective.trained)
        # The sampler's memory goes to the update. One that lags keeps its weights.
        if (step + 1) % self.s.sync == 0:
            del self.model.engine
        elif self.model.engine.pool:
            self.model.engine.pool.release()
        if not any(self.ranks.gather(bool(objective.branches))):
            return {"loss": 0.0, "grad_norm": 0.0, "sampler_gap": None, "tokens_trained": 0, "tokens_updated": 0}

        own = self._backward(objective, lags) if objective.branches else [0] * 5
        loss, gap, compared, trained, updated = self.ranks.total(*own)
        if not isfinite(loss):
            raise FloatingPointError(f"the loss is not finite at step {step + 1}; try a lower lr")
        return {
            "loss": loss,
            "grad_norm": self.optimizer.step(self.lr * min((step + 1) / (self.method.warmup or 1), 1.0)),
            "sampler_gap": gap / compared if compared else None,
            "tokens_trained": trained,
            "tokens_updated": updated,
        }

    def _backward(self, objective: Objective, lags: bool) -> Sequence[float]:
        """The loss; the summed gap to the sampler, and over how many tokens; the tokens trained, and computed."""
        network = self.model.network
        if self.reference is not None:
            # Beside sharded weights it waits on the host, or it would take the room of the gradients.
            module: torch.nn.Module = self.reference.module
            module.to(network.device)
            objective.reference = Tree(self.reference, objective.branches, self.dtype).log_probs()
            module.to("cpu" if self.optimizer.shards else network.device)
        self.optimizer.begin()
        tree = Tree(network, objective.branches, self.dtype)
        if lags:
            objective.compare(tree.log_probs())
        log_probs = tree.backward(objective)
        loss = objective(torch.arange(len(log_probs), device=network.device), log_probs)
        gaps = (log_probs - objective.sampled()).abs()
        return float(loss), float(gaps.nansum()), int(gaps.isfinite().sum()), len(log_probs), tree.tokens

    def _score_distilled(self, batch: Sequence[Trajectory]) -> None:
        """A retry was sampled with its guidance. Its ratio needs the sampler's log-probabilities without."""
        distilled = [one for one in batch if one.sampled is None and one.role == "policy"]
        turns = sorted((turn for one in distilled for turn in one.turns), key=lambda turn: len(turn.reply))
        found: dict[int, list[float]] = {}
        for length, same in groupby(turns, lambda turn: len(turn.reply)):
            own = list(same)
            guides = [Forced(turn.reply, self.model.network.vocabulary) for turn in own]
            contexts = [turn.context for turn in own]
            samples = self.model.engine.sample(contexts, [[0]] * len(own), length, self.s.temperature, guides)
            found |= {id(turn): sample.log_probs[0] for turn, sample in zip(own, samples, strict=True)}
        for one in distilled:
            one.sampled = [p for turn in one.turns for p in found[id(turn)]]


def _frozen(network: Network, dtype: torch.dtype | None) -> Network:
    """The starting model, rounded as the policy's own weights are."""
    frozen = deepcopy(network)
    for weight in frozen.module.parameters():
        weight.data = weight.data.to(dtype or weight.dtype)
    return frozen
