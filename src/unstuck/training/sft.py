"""Teaches a masked diffusion model from an expert's play.

The loss is the masked-diffusion bound of the reply or of the goal, per token. Steps come in rounds; a round's
examples depend on the seed and its number alone, and a checkpoint follows each, so a resumed run is exact.
"""

import shutil
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from random import Random
from time import perf_counter
from typing import Any

import torch

from unstuck.agent.layouts import LAYOUTS
from unstuck.agent.prompter import Prompter
from unstuck.agent.settings import AgentSettings
from unstuck.envs import data_version, make_env
from unstuck.errors import InputError
from unstuck.models import locate
from unstuck.models.diffusion import DiffusionModel
from unstuck.models.linear import has_fast_bfloat16
from unstuck.models.load import choose_device, load_model
from unstuck.models.network import Network, Rows
from unstuck.models.scratch import new_model
from unstuck.runs.folder import append, default_folder, open_run, read_log, rewrite_log
from unstuck.seeds import derive_seed
from unstuck.training.demonstrations import Demonstrations, Example
from unstuck.training.optimizer import Optimizer
from unstuck.training.settings import SftSettings

ROUND = 200
_SORTED_BATCHES = 6
_SURVEY = 10_000  # moments from which a new tokenizer and the reply's length are chosen


def sft(*, progress: Callable[[int, int, str], None] | None = None, **settings: Any) -> Path:
    """Train, and return the folder of the finished model. Keywords are the fields of `SftSettings`."""
    s = SftSettings.of(settings)
    if s.model is not None and s.model_fields_set & {"width", "layers"}:
        raise InputError("width and layers shape a new model; leave them out when starting from --model")
    envs = [make_env(s.env, data=s.data, protocol=protocol) for protocol in s.protocols]
    split = s.split or envs[0].training_split
    data = Demonstrations(envs, envs[0].tasks(split), s.slips, s.goal_share, s.decoys)
    model, agent = _prepare_model(s, data)
    identity = {
        "settings": s.model_dump(mode="json", exclude={"out", "model", "data", "device"}) | {"split": split},
        "versions": {"model": model.folder and locate.version(model.folder), "data": data_version(data.tasks)},
    }
    out = s.out or default_folder(f"sft-{s.env}", identity)
    with open_run(out, "sft", identity, {"model": s.model, "data": s.data}):
        if not (out / "final").exists():
            _train(model, Prompter(model, agent), data, s, out, progress)
            shutil.rmtree(out / "final.partial", ignore_errors=True)
            model.save(out / "final.partial")
            (out / "final.partial").rename(out / "final")
        (out / "checkpoint.safetensors").unlink(missing_ok=True)
    return out / "final"


def _prepare_model(s: SftSettings, data: Demonstrations) -> tuple[DiffusionModel, AgentSettings]:
    """The model in float32, in which small updates are not lost, with the agent settings that it will be taught."""
    model = None if s.model is None else load_model(s.model, dtype="float32", device=s.device)
    # A β that was tuned for the old weights says nothing about the new.
    taught = {key: value for key, value in (model.agent_defaults if model else {}).items() if key != "betas"}
    prompt = s.prompt or taught.get("prompt", "react" if model else "compact")
    layout = LAYOUTS[prompt]
    survey = list(islice(data.moments(derive_seed(s.seed, "survey")), min(_SURVEY, s.steps * s.batch)))
    if model is None:
        texts = ("".join(text for _, text in layout.pieces(m.situation)) + layout.write(m.advice) for m in survey)
        model = new_model(texts, s.width, s.layers, s.seed, choose_device(s.device))
    if taught.get("prompt") != prompt:
        taught = {"prompt": prompt} | ({"turns": 30} if prompt == "compact" else {})
    if s.reply_tokens:
        taught["reply_tokens"] = s.reply_tokens
    elif model.chat is not None and (prompt == "compact" or model.network.traits.family == "scratch"):
        longest = max(len(model.chat.encode(layout.write(m.advice))) for m in survey)
        taught["reply_tokens"] = max(longest + 1, taught.get("reply_tokens", 0))
    model.agent_defaults = taught
    agent = AgentSettings.of(taught)
    prompter = Prompter(model, agent)
    for moment in survey:
        if len(prompter.chat.encode(layout.write(moment.advice))) >= agent.reply_tokens:
            raise InputError(f"the reply {layout.write(moment.advice)!r} is too long; raise reply_tokens")
    return model, agent


def _train(
    model: DiffusionModel,
    prompter: Prompter,
    data: Demonstrations,
    s: SftSettings,
    out: Path,
    progress: Callable[[int, int, str], None] | None,
) -> None:
    network, checkpoint, metrics = model.network, out / "checkpoint.safetensors", out / "metrics.jsonl"
    small = network.traits.family == "scratch"
    peak = s.lr or (4e-3 if small else 2e-5)
    optimizer = Optimizer(network.module, muon=small)
    step = optimizer.load(checkpoint) if checkpoint.exists() else 0
    rewrite_log(metrics, [line for line in read_log(metrics) if line["step"] <= step])
    while step < s.steps:
        for batch in _round(data, prompter, s, step):
            started = perf_counter()
            losses = _backward(network, batch)
            warmup = min(100, s.steps // 10 + 1)
            lr = peak * min((step + 1) / warmup, 1.0, (s.steps - step) / (0.7 * s.steps))
            norm = optimizer.step(lr)
            step += 1
            tokens, seconds = sum(len(example.ids) for example in batch), perf_counter() - started
            append(metrics, {"step": step, **losses, "lr": lr, "grad_norm": norm, "tokens": tokens, "seconds": seconds})
            if progress:
                progress(step, s.steps, f"loss {losses['loss']:.3f}")
        optimizer.save(checkpoint, step)


def _round(data: Demonstrations, prompter: Prompter, s: SftSettings, step: int) -> Iterator[list[Example]]:
    rng = Random(derive_seed(s.seed, "masks", step))
    moments = islice(data.moments(derive_seed(s.seed, "play", step)), min(ROUND, s.steps - step) * s.batch)
    examples = [data.example(moment, prompter, rng) for moment in moments]
    rng.shuffle(examples)
    # Batches of similar length waste little on padding. Sorting only a few at a time keeps each of them varied.
    for first in range(0, len(examples), _SORTED_BATCHES * s.batch):
        window = sorted(examples[first : first + _SORTED_BATCHES * s.batch], key=lambda example: len(example.ids))
        batches = [window[start : start + s.batch] for start in range(0, len(window), s.batch)]
        yield from rng.sample(batches, len(batches))


def _backward(network: Network, batch: Sequence[Example]) -> dict[str, float | None]:
    """Add the gradient of the batch's mean loss, a pass's worth of examples at a time."""
    device = network.device
    losses = torch.zeros(len(batch), device=device)
    for part in network.batches([len(example.ids) for example in batch]):
        rows = Rows.of([batch[i].ids for i in part], device)
        row, column = torch.tensor([(r, c) for r, i in enumerate(part) for c in batch[i].masked], device=device).T
        targets = rows.ids[row, column]
        rows.ids[row, column] = network.traits.mask_id
        with torch.autocast(device.type, torch.bfloat16, enabled=has_fast_bfloat16(device)):
            log_probs = network.log_probs(network.hidden(rows)[row, network.predictor(column)], targets)
        loss = -torch.zeros(len(part), device=device).index_add(0, row, log_probs) / row.bincount()
        (loss.sum() / len(batch)).backward()
        losses[part] = loss.detach()
    of_goal = torch.tensor([example.of_goal for example in batch], device=device)
    kinds = {"loss": losses, "reply_loss": losses[~of_goal], "goal_loss": losses[of_goal]}
    return {name: float(values.mean()) if len(values) else None for name, values in kinds.items()}
