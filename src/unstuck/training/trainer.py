"""One step of reinforcement learning: explore, assign credit, update."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import groupby
from math import isfinite
from pathlib import Path
from typing import Any, Self

import torch

from unstuck.agent.agent import Agent
from unstuck.agent.episodes import MAX_STEPS
from unstuck.agent.local import CausalSpeaker, DiffusionSpeaker
from unstuck.agent.retries import Retrier
from unstuck.envs.base import Env, Task
from unstuck.errors import InputError
from unstuck.models.causal import CausalModel
from unstuck.models.engine import Engine, Forced
from unstuck.models.families import SCRATCH
from unstuck.models.linear import training_dtype
from unstuck.models.load import load_model, named_dtype
from unstuck.models.locate import ADAPTER
from unstuck.models.lora import add_adapter, save_adapter
from unstuck.models.model import Model
from unstuck.models.network import Network
from unstuck.models.tree import Branch
from unstuck.runs.folder import Record, replacing_folder
from unstuck.runs.ranks import ALONE, Ranks
from unstuck.seeds import derive_seed
from unstuck.training.credit import Credit
from unstuck.training.explore import Explorer, Group
from unstuck.training.likelihoods import Bound, Exact, Likelihood
from unstuck.training.losses import Objective, Trajectory
from unstuck.training.optimizer import Optimizer, should_shard
from unstuck.training.settings import EVAL_TASKS, TrainSettings

_WIDTH = 1024  # episodes in play at once
_GOAL_SHARE = 0.25
_CRITIQUE_TEMPERATURE = 0.7
_EVIDENCE_MASKS = 8  # a pivot needs only the largest fall, and all turns share their masks


class Trainer:
    def __init__(self, model: Model, env: Env, s: TrainSettings, dtype: torch.dtype, ranks: Ranks = ALONE) -> None:
        """`dtype` is that of the arithmetic, in sampling and in training."""
        self.model, self.s, self.dtype, self.method = model, s, dtype, s.resolved_method()
        self.ranks = ranks
        network, small = model.network, model.network.traits.family == SCRATCH
        own: dict[str, Any] = s.agent_settings() | {"temperature": s.temperature, "masks": _EVIDENCE_MASKS}
        self.agent = Agent(model, "sample", questions=env.questions, **own)
        speaker, explorer = self.agent.speaker, self.method.explorer
        if isinstance(speaker, CausalSpeaker):
            self.likelihood: Likelihood = Exact(speaker.prompter)
        else:
            assert isinstance(speaker, DiffusionSpeaker)
            if s.pivot == "reflection" or explorer in ("reflect-restart", "critique"):
                raise InputError(
                    "a diffusion model writes no reflection; use r3l with another pivot, or a plain baseline"
                )
            if s.sync > 1:
                raise InputError("a diffusion model samples from the trainer's own weights, so sync must be 1")
            self.likelihood = Bound(speaker.prompter)
        self.pivot = s.pivot or speaker.usual_pivot
        temperature = _CRITIQUE_TEMPERATURE if explorer == "critique" else s.temperature
        reviewer = (
            None if explorer == "bases" else speaker.reviewer(s.reflection_tokens, temperature, s.fresh_reflection)
        )
        retrier = Retrier(speaker, reviewer, self.pivot if explorer == "reflect-retry" else "start")
        max_steps, policy = s.max_steps or env.step_limit or MAX_STEPS, self.agent.decide_all
        self.explorer = Explorer(env, policy, retrier, self.method, s.group, max_steps, s.check_reward, _WIDTH)
        scores_goals = self.pivot == "evidence" or not network.traits.causal
        goal_share = _GOAL_SHARE * scores_goals if s.goal_share is None else s.goal_share
        self.credit = Credit(self.likelihood, self.method, s, speaker.settings.reply_tokens, goal_share)

        sharded_in = dtype if should_shard(s.shard, ranks, not s.lora, small) else None
        self.reference = _frozen(network, sharded_in) if self.method.kl else None
        self.adapter = add_adapter(network.module, s.lora, s.seed) if s.lora else None
        self.optimizer = Optimizer(
            network.module, muon=False, beta2=0.999, weight_decay=0.01, ranks=ranks, sharded_in=sharded_in
        )
        # A small diffusion model is unstable at a causal one's rate: already at 3e-4, a run can lose success.
        self.lr = s.lr or (1e-6 if not small else 5e-4 if network.traits.causal else 1e-4) * (10 if s.lora else 1)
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

    def sampler(self, model: Model) -> Model:
        """`model`, made to sample from the current weights with an empty cache."""
        if isinstance(model, CausalModel):
            model.engine = Engine(model.network, self.dtype, self.s.cache_gb)
        return model

    def explore(self, step: int, tasks: Sequence[Task]) -> list[Group]:
        """This rank's share of the step's groups."""
        if step % self.s.sync == 0:
            self.sampler(self.model)
        return self.explorer.explore(
            self.ranks.share(list(enumerate(tasks))), derive_seed(self.s.seed, "explore", step)
        )

    def update(self, step: int, groups: Sequence[Group]) -> Record:
        network = self.model.network
        batch = [trajectory for group in groups for trajectory in self.credit.trajectories(group)]
        objective = Objective(batch, self.method, network.device, self.ranks)
        lags = step % self.s.sync > 0 and self.method.loss.endswith("ratio")
        if isinstance(model := self.model, CausalModel):
            if lags:
                self._score_distilled(model.engine, objective.trained)
            # The sampler's memory goes to the update. One that lags keeps its weights.
            if (step + 1) % self.s.sync == 0:
                del model.engine
            elif model.engine.pool:
                model.engine.pool.release()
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
            objective.reference = self.likelihood.passes(self.reference, objective.branches, self.dtype).log_probs()
            module.to("cpu" if self.optimizer.shards else network.device)
        self.optimizer.begin()
        tree = self.likelihood.passes(network, objective.branches, self.dtype)
        if lags:
            objective.compare(tree.log_probs())
        log_probs = tree.backward(objective)
        loss = objective(torch.arange(len(log_probs), device=network.device), log_probs)
        gaps = (log_probs - objective.sampled()).abs()
        return float(loss), float(gaps.nansum()), int(gaps.isfinite().sum()), len(log_probs), tree.tokens

    def _score_distilled(self, engine: Engine, batch: Sequence[Trajectory]) -> None:
        """A retry was sampled with its guidance. Its ratio needs the sampler's log-probabilities without."""
        distilled = [one for one in batch if one.sampled is None and one.role == "policy"]
        branches = (turn for one in distilled for turn in one.turns if isinstance(turn, Branch))
        turns = sorted(branches, key=lambda turn: len(turn.reply))
        found: dict[int, list[float]] = {}
        for length, same in groupby(turns, lambda turn: len(turn.reply)):
            own = list(same)
            guides = [Forced(turn.reply, self.model.network.vocabulary) for turn in own]
            contexts = [turn.context for turn in own]
            samples = engine.sample(contexts, [[0]] * len(own), length, self.s.temperature, guides)
            found |= {id(turn): sample.log_probs[0] for turn, sample in zip(own, samples, strict=True)}
        for one in distilled:
            one.sampled = [p for turn in one.turns for p in found[id(turn)]]


def _frozen(network: Network, dtype: torch.dtype | None) -> Network:
    """The starting model, rounded as the policy's own weights are."""
    frozen = deepcopy(network)
    for weight in frozen.module.parameters():
        weight.data = weight.data.to(dtype or weight.dtype)
    return frozen
