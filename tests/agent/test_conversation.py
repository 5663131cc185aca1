import json
from dataclasses import replace

import pytest

from tests.tiny import TEMPLATES, VOCABULARY, write_causal
from unstuck import Agent, InputError, load_model, make_env
from unstuck.agent.episodes import EXPERT_POLICY, Episode, play
from unstuck.agent.layouts import Reply
from unstuck.agent.reflection import Reviewer, read_reflection
from unstuck.envs.base import Briefing, Env, Guidance, Situation, Step, Task, Turn
from unstuck.models.engine import Forced

REPLY = "<think>hm</think><action>wait</action>"


class Talker(Env):
    """Says the given things, then ends in a win."""

    default_split = "train"

    def __init__(self, *observations):
        self.observations, self.at = observations, 0

    def tasks(self, split):
        return [Task("0", "win")]

    def reset(self, task):
        self.at = 0
        return Step(self.observations[0])

    def step(self, action):
        self.at += 1
        won = self.at == len(self.observations) - 1
        return Step(self.observations[self.at], float(won), None, won, won)

    def actions(self):
        return []

    def snapshot(self):
        return self.at

    def restore(self, saved):
        self.at = saved

    def expert(self, situation):
        return "", "wait"


def scripted(reply, template="keeps thoughts", context=4096, stop=(2,), **settings):
    """An agent that always samples `reply`, whose "|" parts tokens, and the prompts that it gets."""
    write_causal("model", context=context, template=template)
    model, prompts = load_model("model"), []
    ids, sample = (
        [*(token for part in reply.split("|") for token in model.chat.encode(part)), *stop],
        model.engine.sample,
    )

    def forced(asked, seeds, limit, temperature):
        prompts.extend(asked)
        return sample(asked, seeds, limit, temperature, [Forced(ids, VOCABULARY) for _ in asked])

    model.engine.sample = forced
    return Agent(model, **{"reply_tokens": 60} | settings), prompts


def episode(agent, env):
    return next(play(env, agent.decide_all, [Episode(env.tasks("test")[0], 0)], 30, 1))


def test_a_reply_keeps_the_ids_that_were_sampled():
    agent, prompts = scripted("<think>hel|lo</think><action>wait</action>")
    first = episode(agent, Talker("a", "b", "c")).decisions[0]
    assert len(agent.model.chat.encode("hello")) == 1
    assert first.thought == "hello"
    assert first.reply != agent.speaker.prompter.reply(Reply("hello", "wait"), Briefing())
    assert prompts[1][: len(prompts[0]) + len(first.reply)] == [*prompts[0], *first.reply]


@pytest.mark.parametrize("template", TEMPLATES)
def test_each_prompt_is_what_the_template_would_render(template):
    # No token of this tokenizer spans "><", as with a template that drops thoughts none does.
    agent, prompts = scripted(REPLY.removeprefix("<think>" * (template == "opens a thought")), template)
    played = episode(agent, Talker("a", "b", "c", "d"))
    assert [decision.action for decision in played.decisions] == ["wait"] * 3
    tokenizer = agent.model.chat.tokenizer
    messages = [{"role": "system", "content": agent.speaker.prompter.layout.system(Briefing())}]
    for prompt, situation in zip(prompts, played.situations, strict=True):
        text = tokenizer.decode(prompt)
        messages.append({"role": "user", "content": text.rpartition("user\n")[2].partition("<|im_end|>")[0]})
        assert text == tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        assert agent.speaker.prompter.prompt(situation) == prompt  # which is what the trainer asks for
        messages.append({"role": "assistant", "content": REPLY})


def test_smollm2s_template_with_guidance(from_hub):
    model = from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    situation = Situation("win", "a", (Turn("wait", "<|im_end|>b", "hm"),), guidance=Guidance(1, "REVIEW", "advice"))
    ids = Agent(model).speaker.prompter.prompt(situation)
    parts = model.chat.tokenizer.decode(ids).split("<|im_start|>")[1:]
    assert [part.partition("\n")[0] for part in parts] == ["system", "user", "assistant", "user", "system", "assistant"]
    assert "REVIEW" in parts[4]
    assert ids.count(2) == 5  # an observation cannot spell the end of a turn


@pytest.mark.parametrize(
    ("long_at", "end", "reward"), [(0, "out of context", 0), (3, "out of context", 0), (4, "success", 1)]
)
def test_an_observation_past_the_context_ends_that_episode_with_a_reason(long_at, end, reward):
    agent, _ = scripted("wait", context=256, prompt="compact", reply_tokens=16)
    played = episode(agent, Talker(*("x" * (300 if i == long_at else 1) for i in range(5))))
    assert (played.end, played.reward, len(played.decisions), played.error) == (end, reward, long_at, None)


@pytest.mark.parametrize(
    ("reply", "stop", "reason"),
    [
        ("<action>look</action>", (1,), "bad format"),
        (REPLY + "<action>look</action>", (2,), "bad format"),
        ("<think>" + "m" * 90, (), "cut off"),
        (REPLY, (1,), "invalid action"),
        ("<think></think><action>look</action>", (2,), "repetition"),
    ],
)
def test_the_r3l_protocol_ends_an_episode_and_says_why(reply, stop, reason):
    played = episode(scripted(reply, context=16384, stop=stop, reply_tokens=80)[0], make_env(protocol="r3l"))
    assert (played.end, played.reason, played.reward) == ("failure", reason, 0)
    assert len(played.decisions) == (3 if reason == "repetition" else 1)


def test_a_window_or_a_matching_selector_drops_the_oldest_turns_and_keeps_the_goal():
    history = [("wait", f"seen {i}") for i in range(40)]
    for settings in ({"turns": 2}, {"select": "one-pass"}):
        agent, prompts = scripted(REPLY, context=1500, **settings)
        assert agent.decide("the aim", history).action == "wait"
        text = agent.model.chat.decode(prompts[0])
        assert ("the aim" in text, "seen 39" in text, "seen 30" in text) == (True, True, False)
    with pytest.raises(InputError, match="no room"):
        scripted(REPLY, context=1500)[0].decide("the aim", history)


def test_a_users_own_loop_plays_as_ours_does(causal_starter):
    env, agent = make_env(protocol="r3l"), Agent(causal_starter, temperature=0)
    for task in env.tasks("test")[:5]:
        step, history = env.reset(task), []
        opening = step.observation
        while not (step.terminated or step.truncated):
            action = agent.decide(task.goal, history, env.actions(), opening=opening).action
            step = env.step(action)
            history.append((action, step.observation))
        (ours,) = play(env, agent.decide_all, [Episode(task, 0)], 25, 1)
        assert [action for action, _ in history] == [decision.action for decision in ours.decisions]


@pytest.mark.parametrize("fresh", [False, True])
def test_even_random_weights_reflect_in_valid_json_with_a_pivot_in_range(fresh):
    write_causal("model", context=8192)
    agent, env = Agent("model"), Talker(*"abcdefghijklm")
    played = [next(play(env, EXPERT_POLICY, [Episode(Task("0", "win"), n)], n % 12 + 1, 1)) for n in range(36)]
    reviews = Reviewer(agent.model, agent.speaker.prompter, 230, 1.0, fresh).reflect(played)
    assert {review.reflection.trajectory_outcome for review in reviews} == {
        "success",
        "success_but_inefficient",
        "failure",
    }
    for one, review in zip(played, reviews, strict=True):
        assert json.loads(review.text)["retry_from_step"] in (None, *range(len(one.decisions)))
        assert review.reply[-1] in (1, 2)
        context = agent.speaker.prompter.prompt(one.situations[-1])
        assert (review.prompt[: len(context)] == context) != fresh
        assert f"Step {len(one.decisions) - 1}: wait" in agent.model.chat.decode(review.prompt)


def test_an_episode_that_is_not_whole_in_its_context_is_reviewed_from_a_log():
    write_causal("model", context=3000)
    end = Situation("win", "first", tuple(Turn("wait", f"seen {i} " + "x" * 900) for i in range(6)))
    for settings, situation in [({}, end), ({"turns": 1}, replace(end, history=(Turn("wait", "seen 0"),) * 3))]:
        conversation = Agent("model", **settings).speaker.prompter
        ids = conversation.request(situation, "It is over.", 300, fresh=False)
        assert len(ids) <= 2700
        assert all(part in conversation.chat.decode(ids) for part in ("You review", "first", "seen 0", "It is over."))


@pytest.mark.parametrize(
    ("change", "pivot"),
    [({}, 1), ({"retry_from_step": "2"}, 2)]
    + [({"retry_from_step": bad}, None) for bad in (3, -1, None, "two", 1.5)]
    + [({key: bad}, None) for key, bad in [("improvement_suggestion", None), ("trajectory_outcome", "Failure")]],
)
def test_a_pivot_is_normalised_once_and_never_clamped(change, pivot):
    fields = {"trajectory_summary": "a", "root_cause_analysis": None, "trajectory_outcome": "failure"}
    text = json.dumps(fields | {"improvement_suggestion": "b", "retry_from_step": 1} | change)
    reflection = read_reflection(f"Here: {text} Done.", 3)
    assert (reflection and reflection.retry_from_step) == pivot
