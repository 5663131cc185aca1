import re
import shlex
from pathlib import Path

import pytest

from unstuck.cli import app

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


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_example_runs_and_prints(name, capsys):
    exec(EXAMPLES[name], {})
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]+)(?:#([^)]+))?\)", page.read_text("utf-8")):
        assert (page.parent / target).exists()
        headings = anchor and re.findall(r"^#+ (.*)", (page.parent / target).read_text("utf-8"), re.MULTILINE)
        assert not anchor or anchor in [heading.lower().replace(" ", "-").replace("`", "") for heading in headings]
