"""The report in a real browser. Every test also fails on a console message, a dialog or a request."""

import json

import pytest

from tests.analysis.made import CHROMIUM, attempt, chromium, crashed, episode, evaluation, step, training, turn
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
    played[1]["later"] = [
        attempt(2, ["b", "c", "d"], review=json.dumps(REFLECTION | {"root_cause": "<b>Haste</b>"})),
        attempt(3, ["b", turn("<i>e</i>", "Solved.")], True, review="<img src=x> Try e"),
    ]
    played[2] |= {"error": "Late boom", "later": [attempt(0, "", end="error", error="Late boom")]}
    shared = {"step": 1, "group": 0, "attempt": 0, "pivot": 2, "review": json.dumps(REFLECTION), "trained_from": 2}
    forked = [
        episode("fork", ["go", "look", "take"], role="base", advantage=-0.5, select="sample", **shared),
        episode("fork", ["go", "look", "open", "take"], True, role="retry", advantage=3.0, select="sample", **shared),
    ]
    evaluated = evaluation(folder / "eval", played, attempts=3, pivot="reflection")
    return report([evaluated, training(folder / "train", [step(1), step(2)], forked)], folder / "report.html")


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
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 10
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


def test_later_attempts_follow_the_first(page):
    visit(page, "Episodes")
    page.get_by_label("later attempts").select_option("solved at attempt 3")
    expect(page.locator("#episode h2")).to_have_text("do t1")
    expect(page.locator(".story > .turn .action")).to_have_text(["a", "b", "c"])
    titles = ["Attempt 2 goes back to turn 2 of attempt 1", "Attempt 3 goes back to turn 3 of attempt 2"]
    expect(page.locator(".pivot")).to_have_text(titles)
    expect(page.locator(".attempt .turn > .muted")).to_have_text(["2", "3", "4", "3", "4"])
    expect(page.locator(".attempt .action")).to_have_text(["b", "c", "d", "b", "<i>e</i>"])
    # Attempt 3 is a, b, b, b, e: its loop runs on from a turn of attempt 2.
    expect(page.locator(".attempt .looped > .muted")).to_have_text(["2", "3"])
    expect(page.locator(".review")).to_contain_text(["<b>Haste</b>", "<img src=x> Try e"])
    assert page.locator(".attempt img, .review b, .action i").count() == 0
    page.get_by_text("attempt 3 (success)").click()
    expect(page.get_by_text("Solved.", exact=True)).to_be_in_viewport()

    page.get_by_label("later attempts").select_option(index=0)
    page.fill("#search", "haste")
    expect(page.locator(".attempt mark")).to_have_text("Haste")
    page.fill("#search", "late boom")
    expect(page.locator("#list .tag")).to_have_text(["error"])
    expect(page.locator(".attempt .error")).to_have_text("Late boom")
    expect(page.locator(".error")).to_have_count(1)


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
