"""Run folders made up to order, and a browser to open their reports in."""

import json
import shutil
from contextlib import contextmanager

from unstuck.evaluation.metrics import count_retries

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


def turn(action, observation="Nothing happens.", **fields):
    chosen = {"action": action, "thought": "", "fault": None, "proposals": [action], "matches": [action]}
    weighed = {"candidates": [action], "votes": [1], "scores": None, "beta": None, "probabilities": [1.0]}
    seen = {"valid_actions": [action], "observation": observation, "progress": 0.0}
    return chosen | weighed | seen | {"cost": {"proposal_tokens": 7, "scoring_tokens": 3, "seconds": 0.5}} | fields


def episode(task, turns, success=False, **fields):
    """`turns` are records, or bare actions."""
    turns = [turn(one) if isinstance(one, str) else one for one in turns]
    played = {
        "select": "reverse",
        "seed": 12,
        "task": task,
        "kind": "place",
        "goal": f"do {task}",
        "opening": "A room.",
    }
    ended = {"end": "success" if success else "out of steps", "reason": None, "error": None, "success": success}
    scored = {"reward": float(success), "progress": turns[-1]["progress"] if turns else 0.0}
    return played | ended | scored | {"retries": count_retries(one["action"] for one in turns), "turns": turns} | fields


def crashed(task, **fields):
    return episode(task, "aaaa", end="error", error="Boom", reward=None, progress=None, **fields) | {"success": None}


def attempt(pivot, turns, success=False, review=None, **fields):
    """One of an episode's "later"."""
    whole = episode("", turns, success, diverged=False, **fields)
    kept = ("end", "reason", "error", "reward", "success", "progress", "diverged", "turns")
    return {"pivot": pivot, "review": review} | {key: whole[key] for key in kept}


def step(number, **fields):
    played = {"reward": 0.5, "episodes": 6, "errors": 0, "ends": {"success": 2, "repetition": 2}, "mean_steps": 3.0}
    reflected = {"reviews": 4, "valid_reflections": 3, "missed_failures": 1, "retried_successes": 0, "pivots": [1, 2]}
    rates = {"retry_trigger_rate": 0.5, "improvement_rate": 0.5, "entropy": 0.2, "grad_norm": 1.0}
    return {"step": number, "tokens_generated": 100} | played | reflected | rates | fields


def evaluation(folder, episodes, model="starter-diffusion", data="tasks-1", **settings):
    world = {"env": "household", "protocol": "agentboard", "split": "test", "limit": None, "max_steps": 30}
    player = {"select": ["one-pass", "reverse"], "seeds": [12, 22], "temperature": 0.9}
    return _folder(folder, "eval", model, data, world | player | settings, episodes=episodes)


def training(folder, steps, episodes=(), model="starter-causal", explorer="reflect-retry", rates=None, **settings):
    """`rates` are held-out success by step."""
    world = {"env": "household", "protocol": "r3l", "split": "train", "eval_split": "test", "max_steps": 25}
    method = {"method": "r3l", "reflect": True, "credit": True, "positive": True, "alpha": 3.0, "steps": len(steps)}
    sizes = {"lora": None, "tasks": 96, "group": 8, "lr": 1e-6, "sync": 1}
    watched = [
        {"step": number, "episodes": 20, "errors": 0, "success_rate": rate, "reward": rate}
        for number, rate in (rates or {0: 0.25, len(steps): 0.75}).items()
    ]
    logs = {"episodes": episodes, "metrics": steps, "evaluations": watched}
    return _folder(folder, "train", model, "tasks-1", world | method | sizes | settings, explorer, **logs)


def _folder(folder, command, model, data, settings, explorer=None, **logs):
    folder.mkdir(parents=True)
    config = {"format": 1, "command": command, "settings": settings, "method": {"explorer": explorer}}
    config |= {"versions": {"model": model, "data": data}, "sources": {"model": model}, "packages": {}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "summary.json").write_text("{}")
    for name, lines in logs.items():
        with (folder / f"{name}.jsonl").open("w") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)
    return folder
