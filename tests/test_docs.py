import re
import shlex
import tomllib
from pathlib import Path

import pytest

from unstuck.cli import app
from unstuck.training.settings import SftSettings, TrainSettings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}
COMMANDS = [
    shlex.split(line, comments=True)
    for page in PAGES
    for block in re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    for line in re.findall(r"(?:^|bin/|-m )unstuck (.*)", block.replace("\\\n", ""), re.MULTILINE)
]


def test_each_command_parses_and_names_recipes_that_exist():
    assert len(COMMANDS) > 30
    for words in COMMANDS:
        app.parse_args(words, exit_on_error=False, print_error=False)
        assert all((ROOT / word).exists() for word in words if word.startswith("recipes/"))


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("recipes/*.toml")), ids=lambda recipe: recipe.stem)
def test_each_of_our_own_recipes_suits_the_command_in_its_first_line(recipe):
    text = recipe.read_text("utf-8")
    command = re.search(rf"unstuck (\w+) --config recipes/{recipe.name}", text.partition("\n")[0])[1]
    values = tomllib.loads(text)
    assert {"sft": SftSettings, "train": TrainSettings}[command].of(values).steps == values["steps"]


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_example_runs_and_prints(name, capsys):
    exec(EXAMPLES[name], {})
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]+)(?:#([^)]+))?\)", page.read_text("utf-8")):
        assert (page.parent / target).exists()
        headings = anchor and re.findall(r"^#+ (.*)", (page.parent / target).read_text("utf-8"), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]
