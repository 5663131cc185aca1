import json
from itertools import count, islice
from pathlib import Path
from random import Random

import pytest
import torch

from tests.tiny import write_causal, write_checkpoint
from unstuck import Agent, InputError, evaluate, load_model, make_env, sft
from unstuck.agent.reflection import read_reflection
from unstuck.errors import CrashError
from unstuck.runs.folder import read_log
from unstuck.training.coach import Coach
from unstuck.training.courses import masked_backward
from unstuck.training.demonstrations import Demonstrations, Example
from unstuck.training.lessons import Lessons
from unstuck.training.transcripts import Transcripts

SMALL = {"width": 32, "layers": 2, "batch": 4, "device": "cpu"}


def losses(folder):
    return [line["loss"] for line in read_log(Path(folder) / "metrics.jsonl")]


@pytest.mark.parametrize(("kind", "batch"), [("diffusion", 8), ("causal", 2)])
def test_a_new_model_learns_and_names_its_own_prompt(kind, batch):
    final = sft(**SMALL | {"batch": batch}, kind=kind, steps=150, out="run")
    assert load_model(final).network.traits.causal == (kind == "causal")
    assert sum(losses("run")[-20:]) < 0.6 * sum(losses("run")[:20])
    assert sorted(path.name for path in Path("run").glob("[!.]*")) == ["config.json", "final", "metrics.jsonl"]
    assert Agent(final).settings.prompt == Agent("run").settings.prompt == "compact"


@pytest.mark.parametrize("kind", ["diffusion", "causal"])
def test_an_interrupted_run_ends_with_the_same_weights(monkeypatch, kind):
    monkeypatch.setattr("unstuck.training.rounds.ROUND", 4)

    def interrupt(step, *_):
        if step == 7:
            raise KeyboardInterrupt

    whole = sft(**SMALL, kind=kind, steps=10, out="whole")
    with pytest.raises(KeyboardInterrupt):
        sft(**SMALL, kind=kind, steps=10, out="broken", progress=interrupt)
    resumed = []
    final = sft(**SMALL, kind=kind, steps=10, out="broken", progress=lambda step, *_: resumed.append(step))
    assert resumed == [5, 6, 7, 8, 9, 10]
    assert (final / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()
    assert losses("broken") == losses("whole")


@pytest.mark.parametrize("family", ["llada", "Dream", "modernbert"])
def test_a_checkpoint_is_taught_and_stays_its_family(family):
    write_checkpoint("start", family)
    before = load_model("start")
    after = load_model(sft(model="start", steps=6, batch=1, lr=1e-2, goal_share=0, out="run"))
    assert after.network.traits == before.network.traits
    assert Agent(after).settings.prompt == "react"
    assert losses("run")[-1] < losses("run")[0]


def test_a_causal_checkpoint_is_taught_in_its_chat_template():
    write_causal("start", "qwen3", context=32768)
    after = load_model(sft(model="start", steps=3, batch=1, slips=0, lr=1e-2, out="run"))
    assert (after.network.traits, Agent(after).settings.prompt) == (load_model("start").network.traits, "react")
    assert losses("run")[-1] < losses("run")[0]


def test_a_labelled_reflection_points_at_a_departure_and_names_the_experts_action():
    env = make_env(protocol="r3l")
    lessons = [
        one for one in islice(Lessons(Coach([env], env.tasks("train"), 0.2), 0, 0).draw(0), 200) if one.reflection
    ]
    assert {one.base.reason or one.base.end for one in lessons} >= {"success", "invalid action", "out of steps"}
    for one in lessons:
        assert read_reflection(one.reflection.write(), len(one.base.decisions)) == one.reflection
        assert one.reflection.asks_for_retry == (one.base.end != "success") == bool(one.guided)
        if one.base.reason:
            pivot = one.reflection.retry_from_step
            right = env.expert(one.base.situations[pivot])[1]
            assert one.base.decisions[pivot].action != right
            assert one.reflection.improvement_suggestion.endswith(right)


@pytest.mark.parametrize("family", ["llada", "Dream"])
def test_the_loss_is_minus_phi_however_the_batch_is_split(family):
    write_checkpoint("start", family)
    model = load_model("start")
    batch = [
        Example(list(range(10, 10 + n)), masked, False) for n, masked in [(9, [8]), (30, [0, 4, 5]), (14, [3, 13])]
    ]
    phis = [
        model.score_span(ids, (0, len(ids)), [[]], masks=[[i in masked for i in range(len(ids))]], exact=True)[0]
        for ids, masked, _ in batch
    ]
    gradients, log_probs, calls = [], model.network.log_probs, count()

    def short_of_memory_once(*arguments):
        if next(calls) == 2:  # after a part of the second batch has gone backward
            raise torch.OutOfMemoryError
        return log_probs(*arguments)

    model.network.log_probs = short_of_memory_once
    for model.network.pass_tokens in (1000, 10):
        model.network.module.zero_grad()
        assert masked_backward(model.network, batch, torch.float32)["loss"] == pytest.approx(-sum(phis) / 3, abs=1e-4)
        gradients.append([weight.grad.clone() for weight in model.network.module.parameters()])
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("decoys", [0, 1])
def test_only_a_decoy_shows_a_wrong_action(starter, decoys):
    env, prompter, rng = make_env(), Agent(starter).speaker.prompter, Random(0)
    data = Demonstrations(Coach([env], env.tasks("train"), slips=0.5), goal_share=0.5, decoys=decoys)
    for moment in islice(data.moments(0), 200):
        ids, masked, of_goal = data.example(moment, prompter, rng)
        context, _, action = starter.chat.decode(ids).rpartition(" > ")
        assert (action != moment.advice.action) == bool(decoys and of_goal)
        reply_start = len(ids) - prompter.settings.reply_tokens
        first = reply_start - 1 - len(starter.chat.encode(context.rpartition(" goal")[2])) if of_goal else reply_start
        assert set(masked) <= set(range(first, reply_start - 1 if of_goal else len(ids)))


def test_a_diverging_run_stops_without_a_model():
    with pytest.raises(FloatingPointError, match="lower lr"):
        sft(**SMALL, steps=30, lr=1e20, out="run")
    assert not Path("run/final").exists()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"reply_tokens": 3}, "raise reply_tokens"),
        ({"model": "starter-diffusion", "width": 64}, "new model"),
        ({"width": 50}, "width"),
    ],
)
def test_bad_settings_are_refused_before_training(settings, cause):
    with pytest.raises(InputError, match=cause):
        sft(steps=2, out="run", **settings)
    assert not Path("run").exists()


@pytest.mark.parametrize("kind", ["diffusion", "causal"])
def test_transcripts_teach_the_successful_episodes_as_they_were_played(kind):
    def row(word, **more):
        turns = [{"Action": f"say {word}", "observation": "Said."}, {"action": "stop", "observation": "Done."}]
        return json.dumps({"goal": f"utter {word}", "turns": turns, **more})

    Path("log.jsonl").write_text("\n".join([row("red"), row("blue", success=True), row("never", success=False)]))
    agent = Agent(
        sft(**SMALL | {"batch": 8}, transcripts="log.jsonl", kind=kind, steps=300, out="run"), "one-pass", temperature=0
    )
    assert [agent.decide(f"utter {word}").action for word in ("red", "blue")] == ["say red", "say blue"]
    assert agent.decide("utter red", [("say red", "Said.")]).action == "stop"
    assert len(agent.model.chat.encode(" never")) > 1


def test_a_run_folder_is_a_transcript_and_the_environment_gives_its_rules():
    evaluate(env="countdown", select="expert", limit=3, seeds=0, out="played")
    recorded = Transcripts(Path("played"), make_env("countdown"))
    recorded.reset(recorded.tasks("train")[0])
    assert recorded.briefing().form == "any answer"
    assert recorded.expert(None)[1] == next(read_log(Path("played/episodes.jsonl")))["turns"][0]["action"]
    Path("bad.jsonl").write_text('{"goal": "g", "turns": [{"action": "a"}]}\n{"goal": "g", "turns": [{}]}')
    with pytest.raises(InputError, match="line 2: the field 'action'"):
        sft(transcripts="bad.jsonl")


def test_a_crash_costs_one_episode_and_a_broken_simulator_stops_the_run():
    class Flaky:
        share = 4

        def reset(self, seed):
            self.broken = seed % self.share == 0
            return "Say go."

        def step(self, action):
            return "Gone.", 1 / (not self.broken), True

        def expert(self):
            return "go"

    sft(**SMALL, env=Flaky, steps=4, out="run")
    assert sum(line["errors"] for line in read_log(Path("run/metrics.jsonl"))) > 0
    Flaky.share = 1
    with pytest.raises(CrashError, match=r"10 episodes in a row failed.*ZeroDivisionError"):
        sft(**SMALL, env=Flaky, steps=4, out="other")
