"""Runs a command's own function on each worker of Ray Train. The workers must see the same files as the caller."""

import logging
import os
import secrets
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Any, TypeVar

from unstuck.envs.workers import cores
from unstuck.errors import CrashError, InputError, first_line, require
from unstuck.runs.ranks import own_rank
from unstuck.settings import Launched

Result = TypeVar("Result")
Progress = Callable[[int, int, str], None]


def for_the_leader(progress: Progress | None) -> Progress:
    return progress if progress and own_rank() == 0 else lambda *_: None


def launch(
    function: Callable[..., Result], s: Launched, arguments: dict[str, Any], progress: Progress | None
) -> Result:
    """Returns the leading worker's result. `arguments` are the function's, with or without `workers` and `ray`."""
    if s.workers is None:
        raise InputError("ray says where the workers run; give their number with --workers")
    if "RANK" in os.environ:
        raise InputError("this process is already a rank of a job; leave --workers out under torchrun")
    require("ray", "ray")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_worker_niceness", "0")  # by default they starve beside any other job
    if s.ray is None and "ray" not in sys.modules:  # a local Ray would otherwise run code for anyone who reaches it
        os.environ.setdefault("RAY_AUTH_MODE", "token")
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))

    import ray

    own = {key: value for key, value in arguments.items() if key not in ("workers", "ray")}
    started = not ray.is_initialized()
    try:
        if started:
            _start(ray, s.ray, s.workers)
        result: Result = _fit(ray, function, own, s.workers, s.ray is None and started, progress)
        return result
    finally:
        if started:
            ray.shutdown()


def _start(ray: Any, address: str | None, workers: int) -> None:
    local = {"address": "local", "num_cpus": max(cores(), workers), "include_dashboard": False}
    try:
        ray.init(**{"address": address} if address else local, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"cannot reach Ray at {address}: {first_line(error)}") from None


def _fit(
    ray: Any,
    function: Callable[..., Any],
    arguments: dict[str, Any],
    workers: int,
    local: bool,
    progress: Progress | None,
) -> Any:
    from ray.train import RunConfig, ScalingConfig, TrainingFailedError
    from ray.train.torch import TorchTrainer
    from ray.util.queue import Queue

    resources = ray.cluster_resources()
    use_gpu = bool(resources.get("GPU")) and arguments.get("device") != "cpu"
    if (present := int(resources.get("GPU" if use_gpu else "CPU", 0))) < workers:  # Ray would wait for ever
        raise InputError(f"Ray has {present} {'GPUs' if use_gpu else 'CPUs'}, too few for {workers} workers")
    news, folder, paths = Queue(actor_options={"num_cpus": 0}), Path.cwd(), list(map(os.path.abspath, sys.path))
    heard: dict[str, Any] = {}

    def work() -> None:
        os.chdir(folder)
        sys.path[:0] = [path for path in paths if path not in sys.path]
        try:
            result = function(**arguments, progress=lambda *told: news.put(("progress", told)))
        except (InputError, CrashError, OSError, FloatingPointError) as error:
            news.put(("error", error))
            raise
        if own_rank() == 0:
            news.put(("result", result))

    def listen() -> None:
        with suppress(ray.exceptions.RayError):  # Ray itself has gone, which `fit` reports
            for kind, value in iter(news.get, None):
                heard.setdefault(kind, value)
                if kind == "progress" and progress:
                    progress(*value)

    listener, failure = Thread(target=listen, daemon=True), None
    listener.start()
    threads = {"CPU": max(cores() // workers, 1) if local else 1}
    with TemporaryDirectory(prefix="unstuck-") as storage:  # Ray's own records; the run folder has all that matters
        scaling = ScalingConfig(num_workers=workers, use_gpu=use_gpu, resources_per_worker=threads)
        try:
            TorchTrainer(work, scaling_config=scaling, run_config=RunConfig(storage_path=storage)).fit()
        except TrainingFailedError as error:
            failure = CrashError(f"a worker failed: {' '.join(str(error).split())[-500:]}")
    news.put(None)
    listener.join()
    if failure:
        raise heard.get("error", failure)
    return heard["result"]
