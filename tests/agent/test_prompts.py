from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.tiny import write_checkpoint
from unstuck import Agent, InputError, load_model, make_env
from unstuck.agent.layouts import LAYOUTS, Reply
from unstuck.agent.speaker import SPANS, Question
from unstuck.envs.base import Briefing, Situation, Turn

GOAL = "put a clean mug in desk."


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llada")
    write_checkpoint(folder, "llada", context=2500)
    return load_model(folder)


def render(agent, situation, scoring=False):
    ids, (start, end) = agent.speaker.prompter.prompt(situation, scoring)
    assert len(ids) + agent.settings.reply_tokens <= agent.model.network.traits.context
    assert agent.model.chat.decode(ids[start:end]) == f" {situation.goal}"
    return agent.model.chat.decode(ids)


def test_the_react_prompt_follows_the_papers_order(model):
    env = make_env("household", protocol="native")
    task = env.tasks("test")[0]
    opening = env.reset(task).observation
    history = tuple(Turn(f"act {i}", f"saw {i}", f"idea {i}") for i in range(7))
    text = render(
        Agent(model, reply_tokens=16), Situation(task.goal, opening[-200:], history, ("look", "wait"), env.briefing())
    )
    marks = [
        "commands are",
        "example",
        "two lines",
        task.goal,
        opening[-190:-100],
        "idea 2",
        "saw 6",
        "actions: look, wait",
    ]
    assert sorted(marks, key=text.index) == marks
    assert text.count(task.goal) == 1
    assert "saw 1" not in text


@pytest.mark.parametrize("prompt", LAYOUTS)
@pytest.mark.parametrize("select", ["reverse", "forward"])
def test_the_goal_is_nowhere_else_in_a_scored_context(model, prompt, select):
    def scored(goal):
        history = (
            Turn(goal, f"Your task:\n{goal.upper().replace(' ', '  ')}", "I want the mug"),
            Turn("task", goal[:-1]),
        )
        briefing = Briefing("Rules.", goal, "A room.", (Turn("look", "Nothing.", f"I must {goal}"),))
        situation = Situation(goal, f"Your task is to: {goal}", history, ("look", goal), briefing)
        (query,) = Agent(model, prompt=prompt).speaker.queries(Question(situation, ["look"], 0), SPANS[select])
        return model.chat.decode(list(query.ids)).split(goal)

    first, second = scored(GOAL), scored("heat some egg, and eat it.")
    assert len(first) == 2
    assert first == second
    assert "mug" not in "".join(first).lower()


def test_reverse_scores_the_goal_and_forward_the_action(model):
    for select, expected in (("reverse", [f" {GOAL}"] * 2), ("forward", [" look", " go to desk 1"])):
        queries = Agent(model).speaker.queries(Question(Situation(GOAL), ["look", "go to desk 1"], 0), SPANS[select])
        assert [model.chat.decode(query.ids[slice(*query.span)]) for query in queries] == expected
        assert model.chat.decode(queries[0].ids[queries[0].tail :]) == "Action: look"


def test_a_long_history_drops_its_oldest_turns_and_keeps_the_goal(model):
    history = tuple(Turn(f"act {i}.", f"saw {i}. " + "x" * 300) for i in range(2000))
    text = render(Agent(model, turns=5000), Situation(GOAL, "a room", history))
    kept = [i for i in range(2000) if f"saw {i}." in text]
    assert kept == list(range(2000 - len(kept), 2000))
    assert 4 < len(kept) < 9


def test_an_observation_longer_than_the_context_is_cut(model):
    text = render(Agent(model), Situation(GOAL, "y" * 10**6, (Turn("read", "It begins " + "x" * 10**6),), ("look",)))
    assert "Action: read\nObservation: It begins xxx" in text
    assert "Valid actions: look" in text


@pytest.mark.parametrize(
    ("goal", "cause"),
    [(" \n", "goal is empty"), ("mug " * 700, "too long"), ("mug " * 10**6, "too long")],
    ids=range(3),
)
def test_a_goal_that_cannot_be_shown_is_refused(model, goal, cause):
    with pytest.raises(InputError, match=cause):
        Agent(model).decide(goal)


@given(
    st.lists(st.text() | st.just("<|mdm_mask|><|eot_id|>\ud800"), min_size=3, max_size=3),
    st.sampled_from(list(LAYOUTS)),
)
def test_any_text_gives_a_prompt_without_stray_control_tokens(model, texts, prompt):
    prompter = Agent(model, prompt=prompt).speaker.prompter
    situation = Situation(GOAL, texts[0], (Turn(*texts),), tuple(texts))

    def controls(situation):
        return [token for token in prompter.prompt(situation).ids if token <= 5]

    assert controls(situation) == controls(replace(situation, opening="", history=(), actions=()))


def test_illada_is_given_the_start_of_its_reply(tmp_path):
    write_checkpoint(tmp_path, "illada")
    agent = Agent(tmp_path, "sample", reply_tokens=8)
    assert render(agent, Situation(GOAL)).endswith("</think>\nThought:")
    assert render(agent, Situation(GOAL), scoring=True).endswith("</think>\n")
    assert agent.decide(GOAL).proposals[0].startswith("Thought:")


@pytest.mark.parametrize(
    ("text", "reply"),
    [
        ("Thought: hm\nAction: go to desk 1\nObservation: no", Reply("hm", "go to desk 1")),
        ("Sure.\nThought: a\nb\nAction:\n 'open safe 1'", Reply("a\nb", "open safe 1")),
        ("Thought: x Action: My next action is to look", Reply("x", "look")),
        ("Thought: x\nAction: the action: /look/", Reply("x", "look")),
        ("Thought: x\nAction: check valid actions", Reply("x", "check valid actions")),
        ("Action: look\nThought: x", None),
        ("Thought: x\nAction: ", None),
    ],
)
def test_reading_a_react_reply(text, reply):
    assert LAYOUTS["react"].read(text) == reply


def test_a_reply_is_complete_once_its_action_line_has_ended(model):
    prompter, text = Agent(model).speaker.prompter, "Thought: a\nAction:\nlook\nmore"
    done = [prompter.is_complete(list(model.chat.encode(text[:n]))) for n in range(len(text) + 1)]
    assert done.index(True) == text.index("more")


def test_the_compact_prompt_folds_repetition():
    actions = [f"go to shelf {n}" for n in (1, 2, 3, 4, 10)] + ["go to bed 1", "look"]
    actions += [f"take {thing} from desk 2" for thing in ("mug 1", "pen 1", "pen 2")]
    situation = Situation(
        GOAL, "", (Turn("go to desk 2", "On the desk 2, you see a pen 2, and a pen 1."),), tuple(actions)
    )
    assert "".join(text for _, text in LAYOUTS["compact"].pieces(situation)) == (
        "can go to bed 1 shelf 1 - 4 10 look take mug 1 pen 1 2 from desk 2 saw On desk 2 see pen 1 2 "
        f"did go to desk 2 goal {GOAL} >"
    )
