from dataclasses import replace

import pytest
import torch

from tests.tiny import CAUSAL, TEMPLATES, stock_log_probs, write_causal
from unstuck import Agent, evaluate, load_model
from unstuck.agent.settings import SELECTORS
from unstuck.agent.speaker import Question
from unstuck.envs.base import Briefing, Situation, Turn

GOAL = "put a mug in desk."
HISTORY = (Turn("look", f"Your task: {GOAL.upper()}", "I want the mug"), Turn("go to shelf 1", "A pen."))
SITUATION = Situation(GOAL, f"A room. {GOAL}", HISTORY, ("look", "go to desk 1"), Briefing(f"Rules, as in: {GOAL}"))
CANDIDATES = ["look", "go to desk 1", "go to desk 12"]


@pytest.mark.parametrize("span", ["goal", "action"])
@pytest.mark.parametrize(("kind", "template"), list(zip(CAUSAL, [*TEMPLATES] * 2, strict=False)))
def test_scores_equal_one_stock_pass_for_each_candidate(kind, template, span):
    stock = write_causal("model", kind, template=template)
    speaker = Agent(load_model("model", dtype="float32"), "reverse").speaker
    situations = [SITUATION, replace(SITUATION, history=HISTORY[:1])]
    results = speaker.score([Question(situation, CANDIDATES, 0) for situation in situations], span)
    ask = speaker.prompter.explanations if span == "goal" else speaker.prompter.bare_actions
    for situation, scores in zip(situations, results, strict=True):
        branches = ask(situation, CANDIDATES)
        with torch.no_grad():
            plain = [float(stock_log_probs(stock, context, reply).mean()) for context, reply, _ in branches]
        assert scores.means == pytest.approx(plain, abs=1e-4)
        assert len(set(scores.means)) == 3
        assert kind == "gpt2" or scores.tokens < 1.5 * len(branches[0].context)


@pytest.mark.parametrize("prompt", ["react", "compact"])
def test_the_goal_comes_last_and_nowhere_else(prompt):
    write_causal("model")
    agent = Agent("model", "reverse", prompt=prompt)
    (branch,) = agent.speaker.prompter.explanations(SITUATION, ["go to desk 1"])
    context, goal = map(agent.model.chat.decode, branch[:2])
    assert "mug" not in context.lower()
    assert context.index("go to shelf 1") < context.index("go to desk 1")
    assert goal.split()[-3:] == (GOAL if prompt == "react" else GOAL[:-1]).split()[-3:]


def test_a_long_history_loses_its_oldest_turns_for_all_candidates_alike():
    write_causal("model", context=1024)
    agent = Agent("model", "reverse")
    history = tuple(Turn(f"act {i}.", "x" * 100) for i in range(500))
    branches = agent.speaker.prompter.explanations(Situation(GOAL, "y" * 50, history), ["a", "b" * 200])
    first, second = (agent.model.chat.decode(branch.context).rpartition("Action:")[0] for branch in branches)
    assert first == second
    assert "act 499." in first
    assert "act 0." not in first
    assert max(len(context) + len(reply) for context, reply, _ in branches) <= 1024


def test_every_selector_plays_with_the_causal_starter(causal_starter):
    results = evaluate(causal_starter, select=SELECTORS, limit=2, seeds=0, max_steps=4, proposals=6)["results"]
    assert [(result["select"], result["errors"]) for result in results] == [(select, 0) for select in SELECTORS]


def test_the_causal_starter_has_learnt_which_action_explains_a_goal(causal_starter):
    speaker = Agent(causal_starter, "reverse").speaker
    things = ["mug", "pen", "book", "cd"]
    seen = "On the desk 1, you see a book 1, a cd 1, a mug 1, and a pen 1."
    actions = [f"take {thing} 1 from desk 1" for thing in things]
    situations = [
        Situation(f"put a {thing} in shelf.", "a desk 1, a shelf 1", (Turn("go to desk 1", seen),)) for thing in things
    ]
    scores = speaker.score([Question(situation, actions, 0) for situation in situations], "goal")
    assert [own.means.index(max(own.means)) for own in scores] == [0, 1, 2, 3]
