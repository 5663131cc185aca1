"""The report in a real browser. Every test also fails on a console message, a dialog or a request."""

import json

import pytest

from tests.analysis.made import CHROMIUM, chromium, crashed, episode, evaluation, step, training, turn
from unstuck.analysis.report import report

expect = pytest.importorskip("playwright.sync_api", reason="playwright is not installed").expect
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")

MARKUP = '</script><script>document.title = "ran"</script><img src=x onerror="alert(1)"><!-- {{ 7 }} $\\frac{$'
REFLECTION = {"trajectory_outcome": "failure", "improvement_suggestion": "Open it first", "retry_from_step": 2}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    played = [
        episode(f"t{i}", "abc", i % 3 == 0, select=select, kind=("heat", "cool")[i % 2])
        for select in ("one-pass", "reverse")
        for i in range(60)
    ]
    weighed = {"candidates": ["go", "wait"], "votes": [3, 16], "scores": [-0.25, -1.5], "probabilities": [0.9, 0.1]}
    torn = turn("go", "A Needle (1+1).", proposals=["mumble"], matches=[None], **weighed)
    played.append(episode("stuck", ["look", "go", torn, "go", "take"], seed=22))
    odd = [turn(MARKUP, MARKUP, thought=MARKUP), turn(MARKUP, "\0\ud800 日本語", scores=[float("nan")])]
    played += [episode("markup", odd, goal=MARKUP, kind=MARKUP + "\0\ud800日本語", opening=MARKUP), crashed("broken")]
    attempt = {"step": 1, "group": 0, "attempt": 0, "pivot": 2, "review": json.dumps(REFLECTION), "trained_from": 2}
    forked = [
        episode("fork", ["go", "look", "take"], role="base", advantage=-0.5, select="sample", **attempt),
        episode("fork", ["go", "look", "open", "take"], True, role="retry", advantage=3.0, select="sample", **attempt),
    ]
    runs = [evaluation(folder / "eval", played), training(folder / "train", [step(1), step(2)], forked)]
    return report(runs, folder / "report.html")


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture
def page(browser, written):
    page, heard = browser.new_page(offline=True), []
    expect.set_options(timeout=30_000)
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda what: heard.append(what))
    page.on("request", lambda request: request.url.startswith(("data:", written.as_uri())) or heard.append(request))
    page.goto(written.as_uri())
    yield page
    page.close()
    assert heard == []


def visit(page, view):
    page.locator("nav").get_by_text(view).click()
    expect(page.locator("nav [aria-current]")).to_have_text(view)


def test_every_view_shows_and_every_figure_loads(page):
    expect(page.locator("nav a")).to_have_text(["Evaluations", "Training", "Episodes", "Base and retry", "Runs"])
    for view, text in (("Evaluations", "Paired differences"), ("Training", "Reflections"), ("Runs", "123 episodes")):
        visit(page, view)
        expect(page.locator("main:visible")).to_contain_text(text)
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 9
    visit(page, "Training")
    by_tokens = page.locator("#training-on-household-curves-by-tokens-figure")
    expect(by_tokens).to_be_hidden()
    page.locator("button:visible", has_text="by tokens").first.click()
    expect(by_tokens).to_be_visible()


def test_filters_and_search_narrow_the_list(page):
    visit(page, "Episodes")
    count, entries = page.locator("#count"), page.locator("#list button")
    expect(count).to_have_text("125 episodes")
    expect(entries).to_have_count(100)
    page.click("#more")
    expect(entries).to_have_count(125)
    for name, value, left in (("selectors", "reverse", 63), ("task types", "heat", 30), ("endings", "success", 10)):
        page.get_by_label(name).select_option(value)
        expect(count).to_have_text(f"{left} episodes")
    page.fill("#search", "t54")
    expect(count).to_have_text("1 episode")
    expect(page.locator("#episode h2")).to_have_text("do t54")
    page.fill("#search", "needle (1+")
    expect(page.locator("#episode")).to_have_text("No episode matches.")
    for name in ("task types", "endings"):
        page.get_by_label(name).select_option(index=0)
    expect(count).to_have_text("1 episode")
    expect(page.locator("mark")).to_have_text("Needle (1+")
    page.fill("#search", "")
    page.check("#looped")
    expect(count).to_have_text("3 episodes")


def test_an_episode_shows_its_loop_and_its_candidates(page):
    visit(page, "Episodes")
    page.locator("#list button", has_text="do stuck").click()
    expect(page.locator(".looped > .muted")).to_have_text(["2", "3"])
    expect(page.locator(".candidates td")).to_have_text(["go", "3", "-0.250", "0.900", "wait", "16", "-1.500", "0.100"])
    expect(page.locator(".chosen td").first).to_have_text("go")
    expect(page.locator("#episode")).to_contain_text("1 × mumble")
    page.locator("#list button", has_text="do broken").click()
    expect(page.locator(".error")).to_have_text("Boom")


def test_markup_in_a_run_stays_text(page):
    expect(page.locator("#household-test-commonest-loops-table")).to_contain_text(MARKUP)
    visit(page, "Episodes")
    page.fill("#search", "<script>")
    expect(page.locator("#count")).to_have_text("1 episode")
    expect(page.locator(".turn").first.locator(".thought, .action, .facts + .text")).to_have_text([MARKUP] * 3)
    assert page.title() == "eval, train · unstuck"
    assert page.locator("main script, #episode img, img[src=x]").count() == 0


def test_a_base_stands_beside_its_retry(page):
    visit(page, "Base and retry")
    expect(page.locator("#count")).to_have_text("1 retry")
    expect(page.locator(".shared .action")).to_have_text(["go", "look"])
    expect(page.locator(".shared .trained")).to_have_count(0)
    expect(page.locator(".base .trained .action")).to_have_text(["take"])
    expect(page.locator(".retry .trained .action")).to_have_text(["open", "take"])
    expect(page.locator(".base")).to_contain_text("advantage -0.5")
    expect(page.locator(".review")).to_contain_text("Open it first")
    base, review, retry = (page.locator(name).bounding_box()["x"] for name in (".base", ".review", ".retry"))
    assert base < review < retry


def test_tables_and_figures_download(page):
    for part, label, start in (
        ("results-table", "CSV", "\ufeffrun,model".encode()),
        ("results-table", "Markdown", b"| run | model"),
        ("rates-figure", "SVG", b"<?xml"),
        ("rates-figure", "PNG", b"\x89PNG"),
    ):
        with page.expect_download() as download:
            page.locator(f"#household-test-{part}").get_by_text(label, exact=True).click()
        assert download.value.path().read_bytes().startswith(start)
