import csv
import json
from io import StringIO
from pathlib import Path

import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unstuck import InputError, make_env
from unstuck.envs import tasks_of
from unstuck.envs.tables import read_rows

PAIRS = [("Who is Bond?", "007"), ('Halve 1; say "it",\nnow', "1/2"), ("Ten hundreds", "1,000"), ("Größe", "27.0")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]


def delimited(separator, header=("question", "answer"), rows=PAIRS):
    text = StringIO()
    csv.writer(text, delimiter=separator).writerows([header, *rows])
    return text.getvalue()


def lines(rows=ROWS):
    return "\n".join(map(json.dumps, rows))


def read(name, text=None, split="test", **options):
    if text is not None:
        Path(name).write_bytes(text.encode())
    return [(task.goal, task.answer) for task in tasks_of(make_env("math", data=name, **options), split)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", lines()),
        ("a.JSONL", "\ufeff\n" + lines().replace("}\n", "}\r\n\r\n") + "\n"),
        ("a.jsonl", lines().replace('"27.0"', "27.0")),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", json.dumps({"version": 1, "data": ROWS})),
        ("a.json", lines([{"Problem": q, "Final Answer": [a]} for q, a in PAIRS])),
        ("a.csv", delimited(",")),
        ("a.csv", "\ufeffMy tasks;\r\n;\r\n" + delimited(";", (" Question ", "ANSWER")) + ";\r\n\r\n"),
        ("a.csv", "sep=;\n" + delimited(";")),
        ("a.csv", delimited(",", rows=PAIRS[:2]) + delimited(",", rows=PAIRS[2:])),
        ("a.csv", delimited(",", ("", "answer", "question", ""), [(i, a, q, "") for i, (q, a) in enumerate(PAIRS)])),
        ("a.tsv", delimited("\t")),
        ("a.txt", delimited("\t")),
    ],
)
def test_every_form_gives_the_same_tasks_with_answers_as_written(name, text):
    assert read(name, text) == PAIRS


def test_parquet_in_dapos_layout_loses_its_wrapping_and_its_copies():
    before = "Solve the following math problem step by step. The last line of your response should be so.\n\n"
    rows = [
        {
            "prompt": [{"role": "user", "content": f"{before}{q}\n\nRemember to put your answer on its own line."}],
            "reward_model": {"ground_truth": a},
            "extra_info": {"index": f"id-{i}"},
        }
        for i, (q, a) in enumerate(PAIRS)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows * 3), "a.parquet")
    assert read("a.parquet") == PAIRS


def test_columns_can_be_named():
    text = delimited(";", ("Frage", "Lösung"))
    with pytest.raises(InputError, match="--question-column"):
        read("a.csv", text)
    assert read("a.csv", question_column="frage", answer_column="LÖSUNG") == PAIRS


@given(
    st.lists(st.tuples(*[st.text('ab,;\t"\n 0').map(lambda text: f"x{text}x")] * 2), min_size=1),
    st.sampled_from(",;\t"),
)
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, rows, separator):
    path = tmp_path_factory.getbasetemp() / "property.csv"
    path.write_bytes(delimited(separator, rows=rows).encode())
    assert [tuple(row.cells.values()) for row in read_rows(path, [["question"], ["answer"]])] == rows


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.jsonl", " \n", "holds no rows"),
        ("a.jsonl", lines()[:-5], "line 4: not valid JSON"),
        ("a.jsonl", lines() + '\n\n{"question": "q"}', "line 6: the field 'answer' is missing"),
        ("a.jsonl", lines([{"question": {"a": 1}, "answer": 1}]), "line 1: expected text"),
        (
            "a.jsonl",
            lines([{"question": "q", "answer": "", "solution": "I gave up."}]),
            "line 1: the field 'answer' is missing",
        ),
        ("a.jsonl", lines([{"question": "q", "solution": "So on " * 9}]), "line 1: there is no answer"),
        ("a.json", json.dumps([*ROWS, 5], indent=1), "line 18: expected an object"),
        ("a.json", json.dumps(ROWS)[:-1], "cut short"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.csv", "question,answer\nTen hundreds,1,000\n", "line 2: more cells"),
        ("a.csv", "Title\n" + delimited(",") + "q,\n", "line 8: the field 'answer' is missing"),
        ("a.csv", 'question,answer\n"open,1\nq,2\n', "line 2: a quoted cell"),
        ("a.csv", "question,answer,Answer\nq,1,2\n", "two columns"),
        ("a.parquet", "text", "cannot read"),
    ],
)
def test_a_bad_row_is_named_by_its_line(name, text, cause):
    with pytest.raises(InputError, match=cause):
        read(name, text)


def test_a_folder_has_splits_and_shards_and_a_single_file_serves_as_any():
    for name, rows in {"main/train-00000-of-00002": ROWS[:1], "main/train-00001-of-00002": ROWS[1:3]}.items():
        for path, own in ((name, rows), ("main/test", ROWS[3:]), ("other/test", ROWS)):
            Path("set", path).parent.mkdir(parents=True, exist_ok=True)
            Path("set", f"{path}.jsonl").write_text(lines(own))
    assert (read("set", split="train"), read("set")) == (PAIRS[:3], PAIRS[3:])
    assert read("set/other", split="train[1:-1]") == read("set/other/test.jsonl", split="any[1:3]") == PAIRS[1:3]
    with pytest.raises(InputError, match="unknown split"):
        read("set", split="dev")
    Path("set/main").rename("set/first")
    with pytest.raises(InputError, match="several test sets"):
        read("set")


def test_a_hub_id_fetches_task_files_and_no_script(monkeypatch):
    asked = []
    Path("hub/main").mkdir(parents=True)
    Path("hub/main/test-00000-of-00001.jsonl").write_text(lines())
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *args, **more: asked.append((args, more)) or "hub")
    assert read("GSM8K") == read("openai/gsm8k") == PAIRS
    (name,), options = asked[0]
    assert (name, options["repo_type"]) == ("openai/gsm8k", "dataset")
    assert all(pattern.startswith("main/") and not pattern.endswith("py") for pattern in options["allow_patterns"])
    for missing in ("hub/gone", "gone/test.jsonl", "gone"):
        with pytest.raises(InputError, match="does not exist"):
            read(missing)
    assert len(asked) == 2
