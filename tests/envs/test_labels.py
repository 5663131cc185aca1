import json

import pytest

from unstuck import InputError, make_env
from unstuck.envs.alfworld.labels import assign
from unstuck.envs.base import Task
from unstuck.envs.labels import read_labels

TASKS = [Task("a/1", "put a mug in desk."), Task("b/2", "put two pen in shelf.")]
SUBGOALS = [[r"a mug \d+", "You pick up the mug"], [r"a pen \d+"]]
ROWS = [
    {"id": i, "goal": task.goal, "subgoals": SUBGOALS[i], "additional_info": {"description": task.id}}
    for i, task in enumerate(TASKS)
]


def lines(rows):
    return "\n".join(map(json.dumps, rows))


def numbered(row):
    text = "".join(f"Subgoal {n}: {pattern}\n" for n, pattern in enumerate(row["subgoals"], 1))
    return {"id": row["id"], "goal": row["goal"], "subgoals": text}


@pytest.mark.parametrize(
    "text",
    [
        lines(ROWS),
        "\ufeff" + lines(ROWS[::-1]).replace("\n", "\r\n\r\n") + "\n \n",
        json.dumps(ROWS, indent=2),
        json.dumps([numbered(row) for row in ROWS]),
        lines([{key.upper(): value for key, value in row.items()} for row in ROWS]),
    ],
)
def test_every_form_gives_the_same_subgoals(tmp_path, text):
    (tmp_path / "labels").write_bytes(text.encode())
    found = assign(read_labels(tmp_path / "labels", "alfworld"), TASKS)
    assert [[pattern.pattern for pattern in found[task.id]] for task in TASKS] == SUBGOALS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no rows"),
        (lines(ROWS)[:-9], "line 2"),
        (lines([ROWS[0], {"id": 1}]), "line 2: the field 'subgoals' is missing"),
        (lines([ROWS[0] | {"subgoals": ["("]}]), "line 1"),
        (lines(ROWS[:1]), "miss 1 of the 2 games"),
        (lines([*ROWS, ROWS[0] | {"subgoals": ["x"]}]), "two different sets"),
        (lines([numbered(ROWS[0] | {"id": 1}), numbered(ROWS[1] | {"id": 0})]), "miss 2 of the 2 games"),
    ],
)
def test_bad_labels_are_refused_with_the_cause(tmp_path, text, cause):
    (tmp_path / "labels").write_text(text)
    with pytest.raises(InputError, match=cause):
        assign(read_labels(tmp_path / "labels", "alfworld"), TASKS)


def test_labels_of_another_split_are_refused(games, labels):
    with pytest.raises(InputError, match="valid_unseen only"):
        make_env("alfworld", data=games, labels=labels).tasks("valid_seen")
