"""A real server runs the real thing. The mock is there for faults, and for the one call that the real one lacks."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Lock, Thread

import pytest

from unstuck import Agent, InputError, Server, evaluate, train
from unstuck.cli import main
from unstuck.models import server as module
from unstuck.models.locate import locate
from unstuck.runs.folder import read_log

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLE = f"{Path(__file__).parents[2] / 'examples/guess.py'}:Guess"


@pytest.fixture(scope="module")
def real():
    try:
        folder = str(locate(SMOL))
    except InputError as error:
        pytest.skip(str(error))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", folder, "--host", "127.0.0.1"]
    command += ["--port", str(port), "--device", "cpu", "--dtype", "float32"]
    with subprocess.Popen(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}", folder
        finally:
            process.kill()


def test_a_real_server_writes_what_the_same_weights_write_here(real, from_hub):
    settings = {"env": EXAMPLE, "limit": 1, "seeds": 0, "max_steps": 1, "temperature": 0, "reply_tokens": 12}
    summary = evaluate(real[0], served_model=real[1], out="served", **settings)
    evaluate(from_hub(SMOL), out="local", **settings)
    (served,), (local,) = (next(read_log(Path(run, "episodes.jsonl")))["turns"] for run in ("served", "local"))
    assert served["proposals"] == local["proposals"] != [""]
    assert summary["results"][0]["tokens_per_decision"] > 12


def test_a_real_server_without_log_probabilities_is_refused_up_front(real):
    with pytest.raises(InputError, match="reverse scoring needs /completions with echo and logprobs"):
        evaluate(real[0], served_model=real[1], select="vote,reverse", out="run")
    assert not Path("run").exists()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(200, {"data": [{"id": "mock"}]})

    def do_POST(self):
        mock, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with mock.lock:
            mock.requests.append((time.monotonic(), self.headers["Authorization"], body))
            number, mock.open = len(mock.requests), mock.open + 1
            mock.most_open = max(mock.most_open, mock.open)
        fault = mock.fault(number, body)
        with mock.lock:
            mock.open -= 1
        if fault == "gone":
            self.connection.close()
        else:
            self.send(*fault or (200, self.chat(body) if "messages" in body else self.echo(body["prompt"])))

    def chat(self, body):
        message = {"content": f"<action>{body['seed'] % 16 + 1}</action>", "reasoning_content": "hm"}
        return {"choices": [{"message": message, "finish_reason": "stop"}], "usage": {"total_tokens": 9}}

    def echo(self, prompt):
        """As vLLM answers: a start token, the prompt's, then the server's own. A word costs the last action's value."""
        tokens, action = ["<s>", *re.findall(r"\s*\S+", prompt), " more"], re.findall(r"Action: (\d+)", prompt)
        log_probs = [None, *[-float([1, *action][-1])] * (len(tokens) - 2), -99.0]
        choice = {"logprobs": {"tokens": tokens, "token_logprobs": log_probs}}
        return {"choices": [choice], "usage": {"completion_tokens": 1, "total_tokens": len(tokens)}}

    def send(self, status, body, headers=()):
        self.send_response(status)
        for header in [("Content-Type", "application/json"), *headers]:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def mock(monkeypatch):
    monkeypatch.setattr(module, "RETRIES", 1)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.open, server.most_open, server.lock = [], 0, 0, Lock()
        server.fault, server.handle_error = lambda *_: None, lambda *_: None
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_reverse_scores_are_the_goals_own_tokens(mock):
    decision = Agent(mock.url, "reverse", proposals=8).decide("Find the number.", [("9", "Lower.")], seed=0)
    assert decision.thought == "hm"
    assert len(decision.candidates) > 3
    assert (decision.scores, decision.beta) == ([-float(action) for action in decision.candidates], 3)
    prompt = mock.requests[-1][2]["prompt"]
    assert prompt.endswith("Goal: Find the number.")
    assert prompt.count("Find the number") == 1


def test_concurrency_is_bounded_and_no_torch_is_loaded(mock):
    mock.fault = lambda *_: time.sleep(0.05)
    code = "import sys, unstuck; unstuck.evaluate(sys.argv[1], limit=9, max_steps=1, concurrency=3); "
    subprocess.run([sys.executable, "-c", code + "assert 'torch' not in sys.modules", mock.url], check=True)
    assert (len(mock.requests), mock.most_open) == (27, 3)


def test_429_is_waited_out_and_a_request_that_hangs_is_sent_again(mock):
    faults = {1: lambda: (429, {}, [("Retry-After", "1")]), 3: lambda: time.sleep(30)}
    mock.fault = lambda number, _: faults.get(number, lambda: None)()
    agent = Agent(Server(mock.url, timeout=2))
    assert [agent.decide("Win.").fault for _ in range(2)] == [None, None]
    assert len(mock.requests) == 4
    assert mock.requests[1][0] - mock.requests[0][0] >= 1


def test_a_server_that_goes_away_loses_no_finished_episode_and_the_run_resumes(mock, capsys):
    command = ["eval", "--model", mock.url, "--env", EXAMPLE, "--limit", "12", "--seeds", "0", "--concurrency", "2"]
    assert main([*command, "--out", "whole"]) == 0
    needed = len(mock.requests)
    mock.fault = lambda number, _: "gone" if number > 1.6 * needed else None
    assert main([*command, "--out", "broken"]) == 1
    assert "does not answer" in capsys.readouterr().err
    kept = list(read_log(Path("broken/episodes.jsonl")))
    assert 0 < len(kept) < 12

    mock.fault, mock.requests = lambda *_: None, []
    assert main([*command, "--out", "broken"]) == 0
    assert len(mock.requests) == needed - sum(len(record["turns"]) for record in kept)
    whole, resumed = (
        sorted(
            (one["task"], [turn["action"] for turn in one["turns"]]) for one in read_log(Path(run, "episodes.jsonl"))
        )
        for run in ("whole", "broken")
    )
    assert resumed == whole


def test_a_full_context_ends_a_sampled_episode_and_shortens_any_other(mock):
    too_long = 400, {"error": {"message": "This model's maximum context length is 100 tokens."}}
    mock.fault = lambda _, body: too_long if len(body["messages"]) > 4 else None
    evaluate(mock.url, select="sample,one-pass", limit=1, seeds=0, max_steps=4, proposals=1, out="run")
    ends = [(record["end"], len(record["turns"])) for record in read_log(Path("run/episodes.jsonl"))]
    assert ends == [("out of context", 2), ("out of steps", 4)]


def test_a_key_goes_to_its_server_and_nowhere_else(mock, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    evaluate(mock.url, limit=1, max_steps=1, out="run")
    assert mock.requests[0][1] == "Bearer sk-secret"
    assert not any("secret" in path.read_text() for path in Path("run").iterdir())
    assert module._key_for("https://models.example/v1") == ""

    mock.fault = lambda *_: (400, {"error": "sk-secret may not"})
    for url in (mock.url, mock.url.replace("//", "//me:secret@"), mock.url + "?key=secret"):
        with pytest.raises(InputError) as caught:
            evaluate(url, limit=1, out="other")
        assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [((401, {}), "UNSTUCK_API_KEY"), ((404, {"error": "no such model"}), "no such model"), ((200, []), "end in /v1")],
)
def test_a_refusal_gives_its_cause(mock, answer, cause):
    mock.fault = lambda *_: answer
    with pytest.raises(InputError, match=cause):
        Agent(mock.url).decide("Win.")


def test_a_served_model_cannot_be_trained(mock):
    with pytest.raises(InputError, match="needs a model's weights"):
        train(mock.url)
