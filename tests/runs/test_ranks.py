"""Real torchrun and real Ray on loopback, against one process. One job serves most of the tests, since each takes
seconds to start."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

import unstuck
from tests.tiny import write_checkpoint
from unstuck.cli import main
from unstuck.runs.folder import read_log

ROOT = Path(__file__).parents[2]
TRAIN = {"steps": 3, "tasks": 3, "group": 4, "eval_tasks": 3, "save_every": 1, "max_steps": 8, "dtype": "float32"}
SFT = {"steps": 3, "batch": 3, "lr": 1e-3}
JOBS = {
    "eval": ("evaluate", {"select": "reverse,expert", "limit": 5, "seeds": "1", "max_steps": 4, "proposals": 4}),
    "r3l": ("train", TRAIN),
    "r3l-sharded": ("train", TRAIN | {"shard": True}),
    "gspo-sharded": ("train", TRAIN | {"shard": True, "method": "gspo", "sync": 2}),
    "idle-rank-sharded": ("train", TRAIN | {"shard": True, "tasks": 1}),
    "lora": ("train", TRAIN | {"lora": 2, "tasks": 1}),
    "sft-causal": ("sft", SFT | {"kind": "causal", "width": 32, "layers": 1, "batch": 1}),
    "sft-sharded": ("sft", SFT | {"model": "../llada", "prompt": "compact"}),
    "bfloat16-sharded": (
        "train",
        TRAIN | {"shard": True, "dtype": "bfloat16", "method": "grpo-amplified", "tasks": 6, "steps": 1},
    ),
}
PROGRAM = """
import json, sys, torch, unstuck
from unittest.mock import patch
with patch("unstuck.models.linear.has_fast_bfloat16", return_value=False):
    for name, (command, settings) in json.loads(sys.argv[1]).items():
        getattr(unstuck, command)(**settings, out=name)
"""
ENV = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}


def torchrun(*words, ranks=2, nodes=()):
    where = nodes or ["--master-port", free_port()]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", *where]
    return [*launcher, "--nproc-per-node", str(ranks), *words]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return str(free.getsockname()[1])


def flags(settings):
    return [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    root = tmp_path_factory.mktemp("jobs")
    write_checkpoint(root / "llada", "llada")
    (root / "program.py").write_text(PROGRAM)
    words = [str(root / "program.py"), json.dumps(JOBS)]
    for name, command in (("one", [sys.executable, *words]), ("two", torchrun(*words))):
        (root / name).mkdir()
        done = subprocess.run(command, cwd=root / name, env=ENV, capture_output=True, text=True, timeout=500)
        assert done.returncode == 0, done.stderr[-6000:]
    return root


def episodes(run):
    return sorted(
        (line.get("step"), line["select"], line["task"], line["seed"], [turn["action"] for turn in line["turns"]])
        for line in read_log(run / "episodes.jsonl")
    )


def assert_same(ours, theirs):
    assert json.loads((ours / "config.json").read_text()) == json.loads((theirs / "config.json").read_text())
    assert episodes(ours) == episodes(theirs)
    for log in ("metrics.jsonl", "evaluations.jsonl"):
        for a, b in zip(read_log(ours / log), read_log(theirs / log), strict=True):
            for key in a.keys() - {key for key in a if key.endswith(("seconds", "computed", "updated", "tokens"))}:
                assert a[key] == (pytest.approx(b[key], rel=1e-3, abs=1e-4) if isinstance(b[key], float) else b[key]), (
                    key
                )
    for file in ours.glob("final/*.safetensors"):
        a, b = load_file(file), load_file(theirs / "final" / file.name)
        assert a.keys() == b.keys()
        # Adam turns the rounding of a gradient that is nearly 0 into a whole step, so a few weights do differ.
        assert torch.cat([(a[name] - b[name]).flatten() for name in a]).abs().mean() < 2e-6


@pytest.mark.parametrize("name", [name for name in JOBS if "bfloat16" not in name])
def test_two_ranks_play_the_same_episodes_and_end_with_the_same_weights(jobs, name):
    assert_same(jobs / "two" / name, jobs / "one" / name)
    lines = list(read_log(jobs / "two" / name / "metrics.jsonl"))
    assert name == "eval" or any(line["grad_norm"] > 0.01 for line in lines)


def test_sharded_bfloat16_arithmetic_keeps_float32_masters(jobs):
    weights = load_file(jobs / "two/bfloat16-sharded/final/model.safetensors")
    start = unstuck.load_model("starter-causal", device="cpu").network.module.state_dict()
    moved = torch.cat([(weight - start[name]).flatten() for name, weight in weights.items()]).abs()
    assert moved.dtype == torch.float32
    assert 1e-4 < moved.median() <= moved.max() < 8e-4  # one step of Adam, which bfloat16's rounding would dwarf


def test_checkpoints_are_shards_in_safetensors(jobs):
    files = sorted((jobs / "two/r3l-sharded/checkpoints/step-00000002").iterdir())
    assert [file.suffix for file in files] == [".safetensors"] * 2
    assert {len(load_file(file)["weight/model.norm.weight"]) for file in files} == {64}


def test_a_killed_rank_ends_the_job_which_resumes_under_other_numbers_of_ranks(jobs):
    """Two launchers stand in for two machines, so that nothing but our own code can tell the survivor."""
    words, port = ["-m", "unstuck", "train", *flags(TRAIN | {"steps": 8, "out": "run"}), "--shard"], free_port()
    nodes = [["--nnodes", "2", "--node-rank", str(node), "--master-port", port] for node in (0, 1)]
    first, second = (
        subprocess.Popen(torchrun(*words, ranks=1, nodes=own), env=ENV, stderr=subprocess.PIPE, text=True)
        for own in nodes
    )
    while not Path("run/checkpoints/step-00000002").exists():
        assert first.poll() is None, first.stderr.read()
        time.sleep(0.02)
    psutil.Process(second.pid).children()[0].send_signal(signal.SIGKILL)
    assert "another rank of the job has died" in first.communicate(timeout=60)[1]
    assert "SIGKILL" in second.communicate(timeout=60)[1]
    assert first.returncode
    assert not Path("run/final").exists()

    def stop(step, *_):
        if step == 6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        unstuck.train(**TRAIN | {"steps": 8}, device="cpu", out="run", progress=stop)
    done = subprocess.run(torchrun(*words), env=ENV, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout.count("The model is in")) == (0, 1), done.stderr
    unstuck.train(**TRAIN | {"steps": 8}, device="cpu", out="whole")
    assert_same(Path("run"), Path("whole"))


def test_an_evaluation_with_a_killed_rank_loses_and_doubles_no_episode():
    Path("dying.py").write_text(
        (ROOT / "examples/guess.py").read_text()
        + """

class Dying(Guess):
    def reset(self, seed):
        import os, time
        if os.environ.get("RANK") == "0" and seed == 4:
            time.sleep(600)  # in no collective, and deaf to all but the watch
        if os.environ.get("RANK") == "1" and seed == 7:
            time.sleep(1)
            os.kill(os.getpid(), 9)
        return super().reset(seed)
"""
    )
    command, port = (
        [
            "eval",
            "--env",
            "dying:Dying",
            "--select",
            "expert",
            "--limit",
            "10",
            "--seeds",
            "0",
            "--batch",
            "1",
            "--out",
            "run",
        ],
        free_port(),
    )
    job = ENV | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    first, second = (
        subprocess.Popen([sys.executable, "-m", "unstuck", *command], env=job | {"RANK": rank}, stderr=subprocess.PIPE)
        for rank in "01"
    )
    assert b"another rank of the job has died" in first.communicate(timeout=120)[1]
    second.communicate()
    assert len(episodes(Path("run"))) == 5
    assert subprocess.run([sys.executable, "-m", "unstuck", *command], env=ENV).returncode == 0
    assert [task for _, _, task, _, _ in episodes(Path("run"))] == [f"test/{number}" for number in range(10)]


def test_ray_runs_the_same_function(jobs):
    command = [sys.executable, "-m", "unstuck", "train", *flags(TRAIN), "--shard", "--workers", "2", "--out", "run"]
    done = subprocess.run(command, env=ENV, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-6000:]
    assert "3/3 steps" in done.stderr
    assert_same(Path("run"), jobs / "one/r3l")


def test_ray_without_workers_is_refused(capsys):
    assert main(["eval", "--ray", "auto"]) == 2
    assert "--workers" in capsys.readouterr().err
