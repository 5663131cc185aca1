from dataclasses import replace
from difflib import SequenceMatcher

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.tiny import FAMILIES, write_checkpoint
from unstuck import Agent, InputError, make_env
from unstuck.agent import local
from unstuck.agent.episodes import EXPERT_POLICY, Episode, play
from unstuck.agent.selection import match
from unstuck.agent.settings import SELECTORS
from unstuck.models.sampler import Samples

GOAL = "put a mug in desk."
VALID = ["go to desk 1", "go to shelf 1", "look"]


@pytest.fixture(scope="module")
def situations():
    env = make_env("household")
    episodes = play(env, EXPERT_POLICY, [Episode(task, 0) for task in env.tasks("train")[:4]], 30, 4)
    return [situation for episode in episodes for situation in episode.situations]


@pytest.fixture
def script(starter, monkeypatch):
    """Makes the model write the given replies, in order."""

    def set_replies(*texts):
        replies = (list(starter.chat.encode(text)) for text in texts)
        monkeypatch.setattr(
            local,
            "sample",
            lambda _, __, seeds, *___: [Samples([next(replies) for _ in own], 1) for own in seeds],
        )

    return set_replies


@given(st.text("abc 1", max_size=12), st.lists(st.text("abc 1", min_size=1, max_size=12), min_size=1, max_size=6))
def test_matching_is_difflibs_best_ratio_above_a_half(action, valid):
    best = max(valid, key=lambda other: SequenceMatcher(None, action, other).ratio())
    assert match(action, tuple(valid)) == (best if SequenceMatcher(None, action, best).ratio() > 0.5 else None)


@pytest.mark.parametrize(
    ("select", "actions", "probabilities"),
    [
        ("sample", {"zzz"}, [1.0]),
        ("one-pass", {"go to shelf 1"}, [1.0]),
        ("vote", {"go to desk 1"}, [0.0, 1.0]),
        ("uniform", {"go to shelf 1", "go to desk 1"}, [0.5, 0.5]),
    ],
)
def test_the_selectors_that_use_no_score(starter, script, select, actions, probabilities):
    chosen = set()
    for seed in range(20):
        script("zzz", "", "goto shelf", "go to desk 1", "go to the desk")
        decision = Agent(starter, select, proposals=5).decide(GOAL, actions=VALID, seed=seed)
        chosen.add(decision.action)
    assert (chosen, decision.probabilities, decision.scores) == (actions, probabilities, None)


def test_a_decision_records_what_it_saw_and_what_it_cost(starter, script):
    script("zzz", "goto shelf", "go to desk 1", "go to the desk")
    agent = Agent(starter, "reverse", proposals=4, beta=None, masks=8, exact=True)
    decision = agent.decide(GOAL, actions=VALID, seed=3)
    assert decision.proposals == ["zzz", "goto shelf", "go to desk 1", "go to the desk"]
    assert decision.matches == [None, "go to shelf 1", "go to desk 1", "go to desk 1"]
    assert (decision.candidates, decision.votes) == (["go to shelf 1", "go to desk 1"], [1, 2])
    assert decision.beta == len(starter.chat.encode(f" {GOAL}"))
    assert len(decision.scores) == 2
    assert min(decision.cost.proposal_tokens, decision.cost.scoring_tokens, decision.cost.seconds) > 0


@pytest.mark.parametrize(
    ("replies", "action"), [(("look", "look"), "look"), (("", "zzz"), "zzz"), (("", ""), "(no action)")]
)
def test_nothing_is_scored_without_a_choice(starter, script, replies, action):
    script(*replies)
    decision = Agent(starter, "reverse", proposals=2).decide(GOAL, actions=VALID)
    assert (decision.action, decision.scores, decision.cost.scoring_tokens) == (action, None, 0)


@pytest.mark.parametrize("select", SELECTORS)
def test_a_batch_of_decisions_equals_one_at_a_time(starter, situations, select):
    agent = Agent(starter, select, temperature=1.5, block=2)
    together = agent.decide_all(situations, range(len(situations)))
    for seed, (situation, decision) in enumerate(zip(situations, together, strict=True)):
        history = [turn[:3] for turn in situation.history]
        alone = agent.decide(situation.goal, history, situation.actions, opening=situation.opening, seed=seed)
        assert alone.scores == pytest.approx(decision.scores, abs=1e-4)
        same = {key: getattr(decision, key) for key in ("scores", "probabilities")}
        assert replace(alone, **same, cost=replace(alone.cost, seconds=decision.cost.seconds)) == decision


def test_the_starter_plays_in_a_users_own_loop(starter):
    env, agent, wins = make_env("household", protocol="native"), Agent(starter), 0
    for task in env.tasks("train")[-20:]:
        step, history = env.reset(task), []
        while not step.terminated and len(history) < 30:
            action = agent.decide(goal=task.goal, history=history, actions=env.actions()).action
            step = env.step(action)
            history.append((action, step.observation))
        wins += step.success
    assert wins >= 12


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_decides_with_the_react_prompt(tmp_path, family):
    write_checkpoint(tmp_path, family)
    decision = Agent(tmp_path, proposals=3, reply_tokens=8).decide(GOAL, [("look", "A room.")], VALID)
    assert (decision.action, len(decision.proposals)) == ("(no action)", 3)  # random weights write no labels


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda model: Agent(model, "revers"), "did you mean 'reverse'"),
        (lambda model: Agent(model, temprature=1), "unknown setting 'temprature'"),
        (lambda model: Agent(model, beta=float("nan")), "beta"),
        (lambda model: Agent(model).decide(GOAL, history=["go"]), "each entry of history"),
        (lambda model: Agent(model).decide(GOAL, actions="look"), "list of strings"),
        (lambda model: Agent(model).decide(GOAL, [("look", None)]), "must be strings"),
    ],
)
def test_misuse_is_explained(starter, call, cause):
    with pytest.raises(InputError, match=cause):
        call(starter)
