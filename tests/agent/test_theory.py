"""The paper's theory, on random finite tables, through the agent's own selection."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unstuck import Agent
from unstuck.agent import local
from unstuck.models.sampler import Samples
from unstuck.models.scorer import Score

betas = st.floats(0, 6)


@st.composite
def tables(draw):
    """Task 0 is the true one, and the candidates are the first few actions."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    tasks, actions = draw(st.integers(2, 6)), draw(st.integers(2, 7))
    candidates = slice(draw(st.integers(2, actions)))
    prior, mu = rng.dirichlet(np.ones(tasks)), rng.dirichlet(np.ones(actions), tasks)
    epsilon = rng.normal(0, draw(st.floats(0, 8)), actions)
    z = (mu * np.exp(epsilon)).sum(1)
    pi = mu * np.exp(epsilon) / z[:, None]
    posterior = prior[:, None] * pi / (prior @ pi)
    return SimpleNamespace(
        mu=mu[:, candidates],
        pi=pi[0, candidates],
        epsilon=epsilon[candidates],
        m=((prior / z) @ mu)[candidates],
        phi=np.log(posterior[0, candidates]),
    )


def decide(model, phi, beta, seed=0, select="reverse"):
    """A real decision whose proposals and scores are given."""
    actions = [f"go to shelf {i}" for i in range(len(phi))]
    replies = [list(model.chat.encode(f" {action}")) for action in actions]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(local, "sample", lambda *_: [Samples(replies, 0)])
        patch.setattr(local, "score", lambda *_: [Score(float(value), 0) for value in phi])
        return Agent(model, select, beta=beta).decide("put a mug in shelf.", actions=actions, seed=seed)


def rho(model, phi, beta):
    return np.array(decide(model, phi, beta).probabilities)


def normalised(weights):
    return weights / weights.sum()


def distance(p, q):
    return np.abs(normalised(p) - normalised(q)).sum() / 2


def spread(values):
    return np.ptp(np.log(values), axis=-1).max()


@given(t=tables(), beta=betas)
def test_the_corruption_cancels(starter, t, beta):
    assert rho(starter, t.phi, beta) == pytest.approx(normalised((t.mu[0] / t.m) ** beta), abs=1e-9)


@given(t=tables(), beta=betas)
def test_the_policy_is_near_the_faithful_one_whatever_the_corruption(starter, t, beta):
    assert spread(t.m) <= spread(t.mu) + 1e-9
    bound = np.tanh((abs(beta - 1) * spread(t.mu[0]) + beta * spread(t.m)) / 4)
    assert distance(rho(starter, t.phi, beta), t.mu[0]) <= bound + 1e-9


@given(t=tables())
def test_the_forward_policy_is_far_from_it(starter, t):
    forward = np.array(decide(starter, np.log(t.pi), 1.0, select="forward").probabilities)
    gamma = normalised(t.mu[0])[t.epsilon.argmax()]
    decay = np.exp(np.sort(t.epsilon)[-2] - t.epsilon.max())
    bound = gamma * (1 - gamma) * (1 - decay) / (gamma + (1 - gamma) * decay)
    assert distance(t.mu[0], forward) >= bound - 1e-9
    if len(forward) == 2:
        assert distance(t.mu[0], forward) == pytest.approx(bound, abs=1e-9)


@given(t=tables(), beta=betas, delta=st.floats(0, 2), signs=st.lists(st.floats(-1, 1), min_size=7, max_size=7))
def test_score_errors_move_the_policy_little(starter, t, beta, delta, signs):
    noisy = t.phi + delta * np.array(signs[: len(t.phi)])
    assert distance(rho(starter, t.phi, beta), rho(starter, noisy, beta)) <= np.tanh(beta * delta / 2) + 1e-9


def test_actions_are_drawn_from_the_policy(starter):
    counts = Counter(decide(starter, np.log([0.6, 0.3, 0.1]), 1.0, seed).action for seed in range(1000))
    assert [counts[f"go to shelf {i}"] / 1000 for i in range(3)] == pytest.approx([0.6, 0.3, 0.1], abs=0.05)
