"""What `unstuck sft` and `unstuck train` take."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from unstuck.agent.settings import Pivot
from unstuck.errors import InputError
from unstuck.settings import Commas, Count, Launched, Machine, Name, Word, World
from unstuck.training.methods import Method, method_named

Share = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]

EVAL_TASKS = 200
SOURCES = {"out", "model", "data", "labels", "question_column", "answer_column", "device"}
SOURCES |= {"shard", *Launched.model_fields}
"""Settings that say where things are, or how a run is spread. It is known by the versions of what is found there."""


class Trained(Launched):
    shard: bool | None = None
    """With several ranks, keep the master weights and the optimizer in shards (FSDP2). By default for pretrained
    models. Adapters, and a new model in sft, are never sharded."""


class SftSettings(Trained, World):
    model: Name | None = None
    """The checkpoint to start from. Without one, a new model and tokenizer are trained from scratch."""
    out: Path | None = None
    """The run folder. The model ends up in its final/."""
    transcripts: Path | None = None
    """Learn from the successful episodes of this file or run folder, in place of the expert."""
    protocols: Annotated[tuple[Word, ...], Commas] = ()
    """The expert plays under each of these: by default agentboard and native, or train's own for a causal model."""
    steps: Count = 2000
    batch: Count = 32
    """Examples in a step: turns for a diffusion model, episodes for a causal one."""
    lr: Positive | None = None
    """The peak learning rate: by default 4e-3 for a model trained here from scratch, and 2e-5 for any other."""
    decay: Share = 0.7
    """The last share of the steps, over which the learning rate falls to 0."""
    goal_share: Share = 0.35
    """The share of examples that ask for the goal. Reverse scoring is learnt from these."""
    slips: Share = 0.15
    """How often a random valid action is played in place of the expert's."""
    decoys: Share = 0.3
    """The share of goal examples that pair a wrong action with an unrelated goal. 0 gives the plain objective."""
    kind: Literal["diffusion", "causal"] = "diffusion"
    """Of a new model."""
    width: Annotated[int, Field(ge=32, multiple_of=32)] = 128
    """Of a new model."""
    layers: Count = 5
    """Of a new model."""
    prompt: Literal["react", "compact"] | None = None
    """By default compact for a new model, and a checkpoint's own otherwise."""
    reply_tokens: Count | None = None
    """By default what the prompt's replies need."""
    seed: int = 0
    device: Word = "auto"
    """cpu, cuda, cuda:N or mps. By default, the best one present."""


class TrainSettings(Trained, Machine, World):
    model: Name = "starter-causal"
    """A hub id, a folder, starter-causal or starter-diffusion."""
    out: Path | None = None
    """The run folder. Repeating a command with the same one resumes it."""
    method: Word = "r3l"
    """r3l, grpo, gspo, dapo, opmd, raft, reflect-grpo, critique-grpo or grpo-amplified."""
    steps: Count = 100
    tokens: Count | None = None
    """Stop sooner, once this many tokens have been generated. It gives methods equal budgets."""
    tasks: Annotated[int, Field(ge=1, le=65536)] | None = None
    """Tasks in a step: by default 16 for a model trained here from scratch; for any other 96, or 4 with no GPU."""
    group: Annotated[int, Field(ge=1, le=1024)] = 8
    """The budget of episodes for a task. R3L spends half of it on bases."""
    lr: Positive | None = None
    """By default 1e-6; for a model trained here from scratch 5e-4 if causal and 1e-4 if not. Ten times that with
    LoRA."""
    lora: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Train LoRA adapters of this rank, in place of the full weights."""
    seed: int = 0
    protocol: Word | None = None
    """r3l, agentboard or native: by default the first of these that the environment has."""
    labels: Path | None = None
    """AgentBoard's subgoal labels, for an environment whose tasks come from them."""
    max_steps: Count | None = None
    """An episode's step budget: by default the protocol's, or 30 where it has none."""

    temperature: Positive = 1.0
    """Of the rollouts. Evaluation uses 0.4."""
    reply_tokens: Count | None = None
    """The longest reply: by default the model's own, or 512; for questions 4,096, up to a quarter of the context."""
    turns: Count | None = None
    """The most recent turns that the prompt shows; by default all."""
    context: Count | None = None
    """The most tokens of prompt and reply together, if fewer than the model takes."""
    sync: Count = 1
    """The sampler takes the trainer's weights once in this many steps."""
    cache_gb: Positive | None = None
    """The bound on the sampler's cache: by default 2 GB, or half of a GPU's free memory."""

    reflect: bool = True
    """R3L's reflection and retry. Without them a group is all bases."""
    credit: bool = True
    """R3L's pivotal credit: the turns before a pivot are not trained."""
    positive: bool = True
    """R3L's positive amplification."""
    alpha: Positive = 3.0
    """The amplification."""
    top: Positive | None = None
    """The advantage of a success under amplification; by default alpha. The authors' code has 1."""
    pivot: Pivot | None = None
    """Where r3l retries from: the turn that the reflection names (a causal model's default), the one where the reverse
    score falls (a diffusion model's), a random one, or the start."""
    goal_share: Share | None = None
    """The share of successes that also teach the goal, so that reverse scoring survives. By default 0.25 for a
    diffusion model or an evidence pivot, and otherwise 0."""
    repeat_penalty: Weight = 0.0
    """Above 0, a turn that counts as a retry in the retry rate gets minus this as its advantage, however its episode
    ends. Only for worlds in which repeating an action is never right."""
    reflection_tokens: Count | None = None
    """The longest reflection: by default a fifth of the context, up to 4,096."""
    fresh_reflection: bool = False
    """Reflect in a conversation of its own, as in the paper, and not in the episode's cached context."""
    check_reward: bool = False
    """Retry exactly the failures, and reflect on no success. By default the reflection's verdict decides."""

    normalize: bool | None = None
    """Divide advantages by the group's standard deviation. By default as the method does."""
    mean: Literal["token", "trajectory"] | None = None
    """What the loss is a mean over. By default as the method does."""
    ratio: bool = False
    """Add a clipped importance ratio to a method that has none."""
    kl: Weight | None = None
    """The weight of a KL term to the starting model. By default the method's: 0 for r3l, 0.01 for grpo."""
    tau: Weight | None = None
    """OPMD's τ, which divides the loss by 1 + τ. By default 1 for opmd, and otherwise 0."""
    free_tokens: Count = 112
    """The length of a reply at which dapo's penalty starts."""

    eval_split: str | None = None
    """Held-out tasks to watch: by default the environment's validation split."""
    eval_tasks: Count | None = None
    """At most this many of them: by default 200, or 20 for a pretrained model with no GPU."""
    eval_every: Count = 20
    """Steps between evaluations."""
    save_every: Count = 10
    """Steps between checkpoints. The last three are kept."""

    agent_names: ClassVar[tuple[str, ...]] = ("prompt", "reply_tokens", "turns", "context")

    def agent_settings(self) -> dict[str, Any]:
        return self.model_dump(include=set(self.agent_names), exclude_none=True)

    def resolved_method(self) -> Method:
        method = method_named(self.method)
        if self.method != "r3l" and not (self.reflect and self.credit and self.positive):
            raise InputError(f"reflect, credit and positive switch off parts of r3l, and the method is {self.method}")
        changes = self.model_dump(include={"normalize", "mean", "kl", "tau"}, exclude_none=True)
        changes |= {part: False for part in ("credit", "positive") if not getattr(self, part)}
        changes |= {} if self.reflect else {"explorer": "bases"}
        if self.ratio and method.loss == "imitation":
            raise InputError("raft is supervised, and takes no ratio")
        changes |= {"loss": "token-ratio"} if self.ratio and method.loss == "plain" else {}
        method = replace(method, **changes)
        if self.pivot and method.explorer != "reflect-retry":
            raise InputError("pivot says where r3l retries from, and this method has no such retries")
        if method.explorer == "reflect-retry" and self.group % 2:
            raise InputError(f"r3l needs an even group, half of it for bases, not {self.group}")
        return method
