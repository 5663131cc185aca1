import itertools
import json
import logging
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from math import log
from random import Random

import numpy as np
import pytest

import unstuck
from unstuck.envs import data_version
from unstuck.envs.base import NO_ACTION
from unstuck.errors import InputError

bm25s = pytest.importorskip("bm25s")

from Stemmer import Stemmer  # noqa: E402

from unstuck.envs.webshop import catalogue, expert, files, goals, reward, search  # noqa: E402


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UNSTUCK_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
        yield folder


@pytest.fixture(scope="module")
def real(shared):
    return shared / "data/webshop"


@pytest.fixture(scope="module")
def stock(real):
    return catalogue.Catalogue(files.find_files(real))


def item(asin, name, pricing="$12.50", options=None, **fields):
    groups = {group: [{"value": value} for value in values] for group, values in (options or {}).items()}
    entry = {"asin": asin, "name": name, "pricing": pricing, "customization_options": groups or ""}
    texts = {"full_description": "Keeps tea warm.", "small_description": ["Dishwasher safe ", "Light"]}
    return entry | texts | {"category": "home", "product_category": "Home › Cups", "query": "Mugs"} | fields


MUG = item("B000000MUG", "Stone Tea Mug", options={"Size": ["Small", "12/16 oz [tall]"], "Color": ["Navy Blue", "Red"]})
ITEMS = [MUG, *(item(f"B0000000{n:02}", f"Tea Kettle {n}", "$1,020.00 - $1,030.00") for n in range(12))]
NOTES = {
    MUG["asin"]: {"attributes": ["hand made"], "instruction": "Find me mugs", "instruction_attributes": ["hand made"]}
}
ASKED = {
    "instruction": "a red tea mug.",
    "instruction_attributes": ["hand made", "dishwasher safe"],
    "instruction_options": ["red"],
}


def write_shop(folder, items=ITEMS, notes=NOTES, human=None):
    folder.mkdir(exist_ok=True)
    for name, value in ("items_shuffle", items), ("items_ins_v2", notes), ("items_human_ins", human):
        if value is not None:
            (folder / f"{name}.json").write_text(json.dumps(value))
    return folder


@pytest.fixture
def shop(tmp_path):
    """Opens a shop whose every goal is `ASKED`, at the start of an episode."""

    def start(protocol="native", items=ITEMS, **options):
        folder = write_shop(tmp_path / "shop", items, human={MUG["asin"]: [ASKED] * 50})
        env = unstuck.make_env("webshop", data=folder, protocol=protocol, **options)
        task = env.tasks(env.default_split)[0]
        return env, task.goal, env.reset(task)

    return start


def play(env, *actions):
    return [env.step(action) for action in actions][-1]


def finish(env, most=15):
    for _ in range(most):
        before = env.snapshot()
        _, action = env.expert(None)
        assert env.snapshot() == before
        assert action in env.actions() or not env.actions()
        if (step := env.step(action)).terminated:
            return step
    pytest.fail("the expert bought nothing")


def test_native_pages(shop):
    env, goal, first = shop()
    assert goal in [f"a red tea mug, and price lower than {limit}.00 dollars" for limit in (30, 40, 50)]
    assert first.observation == f"WebShop [SEP] Instruction: [SEP] {goal} [SEP] Search"
    assert env.choices() == []

    def page(action):
        strings = env.step(action).observation.split(" [SEP] ")
        assert strings[:3] == ["Instruction:", goal, "Back to Search"]
        return "; ".join(strings[3:])

    results = "Page 1 (Total results: 1); Next >; B000000MUG; Stone Tea Mug; $12.5"
    assert page("search[MUGS]") == results
    assert env.actions() == ["click[Back to Search]", "click[Next >]", "click[B000000MUG]"]
    assert page("click[next >]") == "Page 2 (Total results: 1); < Prev; Next >"
    assert page("click[< Prev]") == page("click[Buy Now]") == page("buy it") == page("search[ ]") == results
    product = (
        "< Prev; size; small; 12 | 16 oz [tall]; color; navy blue; red; Stone Tea Mug; Price: $12.5; Rating: N.A.; "
        "Description; Features; Reviews; Buy Now"
    )
    assert page("click[b000000mug]") == page("click[Red]") == product
    for detail, text in ("Description", "; Keeps tea warm."), ("Features", "; Dishwasher safe; Light"), ("Reviews", ""):
        assert page(f"click[{detail}]") == f"< Prev{text}"
        assert page("click[< prev]") == product
    assert page("search[kettle]").count("$1020.0 to $1030.0") == 10
    assert page("click[Next >]").count("Tea Kettle") == 2
    assert env.step("click[Back to Search]").observation == first.observation


def test_rich_pages(shop):
    env, goal, first = shop("r3l")
    assert first.observation == f"WebShop\nInstruction: \n{goal}\n[button] Search [button_]\nhas_search_bar: True"
    step = play(env, "search[mug]", "click[B000000MUG]", "click[navy blue]", "click[12 | 16 oz [tall]]", "click[red]")
    assert step.observation == (
        f"You have clicked red.\nYou have clicked 12 | 16 oz [tall].\nInstruction:\n{goal}\n"
        "[button] Back to Search [button_]\n[button] < Prev [button_]\n"
        "size\n  [button] small [button_]\n  [clicked button] 12 | 16 oz [tall] [clicked button_]\n"
        "color\n  [button] navy blue [button_]\n  [clicked button] red [clicked button_]\n"
        "Stone Tea Mug\nPrice: $12.5\nRating: N.A.\n[button] Description [button_]\n[button] Features [button_]\n"
        "[button] Reviews [button_]\n[button] Buy Now [button_]\nhas_search_bar: False"
    )
    assert "\n\n[clicked button] B000000MUG [clicked button_]\n" in env.step("click[< Prev]").observation
    assert "clicked" not in play(env, "click[Back to Search]", "search[mug]").observation


@pytest.mark.parametrize(
    ("clicks", "score"),
    [
        (["red"], 1),
        ([], 3 / 4),
        (["red", "navy blue"], 3 / 4),
        (["red", "Features", "< Prev"], 1),
        (["red", "< Prev", "B000000MUG"], 3 / 4),
    ],
)
def test_a_purchase_is_scored_once_on_the_options_that_stand(shop, clicks, score):
    env, *_ = shop()
    step = play(env, "search[mug]", *(f"click[{label}]" for label in ["B000000MUG", *clicks, "Buy Now"]))
    assert (step.reward, step.progress, step.success, step.terminated) == (score, score, score == 1, True)
    again = play(env, "search[mug]", "click[B000000MUG]", "click[Buy Now]")
    assert (again.reward, again.progress, again.terminated) == (0, score, True)


def test_another_product_earns_its_share(shop):
    env, *_ = shop()
    # Of two attributes, an option and the price, the kettle has one attribute, in its bullets.
    assert play(env, "search[kettle]", "click[B000000003]", "click[Buy Now]").reward == 1 / 4


@pytest.mark.parametrize(
    ("shared_nouns", "query", "levels", "factor"),
    [
        (0, "q", "A › B", 0),
        (1, "q", "A › B", 0.1),
        (4, "other", "A › X", 0.5),
        (4, "q", "A › X", 1),
        (4, "other", "B › A", 1),
        (5, "other", "X", 1),
    ],
)
def test_type_match(shared_nouns, query, levels, factor):
    nouns = [f"noun{n}" for n in range(20)]
    target = files.Product("A", f"2 {' for '.join(nouns)}", "", [], [1.0], {}, "", "A › B › C", "q", [], None, [])
    other = target._replace(title=f"2 for {' '.join(nouns[:shared_nouns]).upper()}", query=query, levels=levels)
    assert reward.type_match(target, other) == factor


@pytest.mark.parametrize(
    ("value", "wanted", "accepted"),
    [
        ("sky blue", "navy blue", True),
        ("navy blue", ("color", "navy blue"), True),
        ("red", ("color", "blue"), False),
        ("x-large", "large", True),
        ("x-large", ("size", "large"), False),
        ("rectangular", ("shape", "rectangular"), True),
        ("small", "medium", False),
    ],
)
def test_option_matching(value, wanted, accepted):
    assert reward.satisfies(value, wanted) is accepted


def test_r3l_aborts_and_errors(shop):
    env, *_ = shop("r3l", max_steps=4)
    start = env.snapshot()

    def outcome(*actions):
        env.restore(start)
        step = play(env, *actions)
        return step.reward, step.terminated, step.truncated, step.reason

    assert outcome(NO_ACTION) == (-0.1, True, False, "bad format")
    assert outcome("click[x]", "click[x]") == (-0.1, True, False, "repetition")
    assert outcome("search[tea]", "click[Next >]", "click[Next >]") == (0, False, False, None)
    assert outcome("search[tea]", "a", "b", "click[Next >]") == (0, False, True, None)
    assert outcome("search[tea]", "a", "b", "c") == (-0.1, False, True, None)
    assert outcome("search[mug]", "click[B000000MUG]", "click[red]", "click[Buy Now]") == (1, True, False, None)
    env.restore(start)
    assert "no search bar" in play(env, "search[mug]", "search[kettle]").observation
    assert "click[B000000MUG]" in env.choices()


@pytest.mark.parametrize("text", ["", "tea " * 25_000, "a\nb", "\0", "\ud83d", "茶 ☕"], ids=range(6))
@pytest.mark.parametrize("protocol", ["native", "r3l"])
def test_odd_actions_are_survived(shop, protocol, text):
    env, *_ = shop(protocol)
    for action in f"click[{text}]", text, f"search[{text}]":
        assert 0 < len(env.step(action).observation.encode()) < 2000
    assert finish(env).success


def test_the_expert_buys_the_best_copy_of_a_product_that_no_search_finds(shop):
    copies = [MUG | {"asin": f"C{n}"} for n in range(search.HITS)]
    env, *_ = shop(items=[*copies, MUG])
    assert finish(env).reward == 3 / 4  # only the original is hand made


def test_goals_are_webshops_in_webshops_order(real):
    notes, plain = json.loads((real / "items_ins_v2_1000.json").read_text()), []
    for entry in json.loads((real / "items_shuffle_1000.json").read_text()):
        if request := notes[entry["asin"]].get("instruction"):
            groups = {name.lower(): own for name, own in (entry["customization_options"] or {}).items() if own}
            named = [
                [f"{name}: {one['value'].strip().replace('/', ' | ').lower()}" for one in groups[name]]
                for name in sorted(groups)
            ]
            plain += [request + " with " * bool(own) + ", and ".join(own) for own in itertools.product(*named)]
    Random(233).shuffle(plain)

    env = unstuck.make_env("webshop", data=real)
    splits = [env.tasks(name) for name in ("test", "validation", "train")]
    assert list(map(len, splits)) == [500, 1000, 5410]
    tasks = list(itertools.chain(*splits))
    assert [task.goal.partition(", and price lower")[0] for task in tasks] == plain
    assert len({task.id for task in tasks}) == 6910
    r3l = unstuck.make_env("webshop", data=real, training=True)
    assert list(r3l.tasks("r3l_train")) == tasks[:4096]
    assert list(r3l.tasks("r3l_test")) == tasks[4096:4196]
    assert list(r3l.tasks("r3l_validation")) == tasks[4196:4296]


def test_every_goals_own_product_scores_one(stock):
    for goal in map(stock.goal, range(stock.goals)):
        assert reward.score(goal, goal.product, expert.choose_options(goal, goal.product).values()) == 1, goal.request
        assert min(goal.product.prices) <= goals.price(goal.product) <= max(goal.product.prices)


def test_every_human_goals_own_product_scores_one(stock):
    products = list(map(stock.product, range(stock.size)))
    human = [goals.human_goal(0, product, which) for product in products for which in range(len(product.human))]
    assert len(human) >= 10
    for goal in human:
        assert reward.score(goal, goal.product, expert.choose_options(goal, goal.product).values()) == 1, goal.request


@pytest.mark.parametrize("protocol", ["native", "r3l"])
def test_the_expert_wins_through_the_pages(real, protocol):
    env = unstuck.make_env("webshop", data=real, protocol=protocol)
    for task in env.tasks(env.default_split):
        env.reset(task)
        assert finish(env).success, task.goal


def test_the_expert_recovers_and_clones_replay(real):
    env = unstuck.make_env("webshop", data=real)

    def wander(task):
        own, rng = env.clone(), Random(task.id)
        own.reset(task)
        start, actions, steps = own.snapshot(), [], []
        for _ in range(rng.randrange(12)):
            clicks = [action for action in own.actions() if action != "click[Buy Now]"] or ["search[black set]"]
            actions.append(rng.choice([rng.choice(clicks), own.expert(None)[1].replace("Buy Now", "Reviews")]))
            steps.append(own.step(actions[-1]))
        other = env.clone()
        other.restore(start)
        assert [other.step(action) for action in actions] == steps
        assert finish(own).success
        return steps

    tasks = env.tasks("validation")[:200]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(wander, tasks)) == list(map(wander, tasks))


def terms(text):
    stemmer = Stemmer("porter")
    return [term for word in search.words(text) if (term := search.term(word, stemmer))]


def test_words_are_split_and_stemmed_as_lucene_does():
    text = "The Men's 1,000.5 U.S.A. T-Shirts, running.Fast 2.x as us"
    assert " ".join(terms(text)) == "men 1,000.5 u.s.a t shirt running.fast 2 x us"


def test_the_batched_index_equals_bm25s_own(tmp_path, monkeypatch):
    rng, vocabulary = Random(0), [f"w{n}" for n in range(60)]
    # Lucene stores lengths below 40 exactly. With 4,000 texts the search cuts at a sample's last hit, amid ties.
    texts = [rng.choices(vocabulary, range(1, 61), k=rng.randrange(40)) for _ in range(4000)]
    monkeypatch.setattr(search, "BATCH", 300)
    search.write_index(map(" ".join, texts), tmp_path)
    ours, theirs = search.Index(tmp_path, len(texts)), bm25s.BM25(k1=0.9, b=0.4)
    theirs.index(texts, show_progress=False)
    for query in (rng.choices(vocabulary, k=size) for size in range(1, 30)):
        scores = ours.scores(" ".join(query))
        np.testing.assert_allclose(scores, theirs.get_scores(query), rtol=1e-5)
        assert list(ours.search(" ".join(query))) == np.argsort(-scores, kind="stable")[:50].tolist()
    assert ours.search("the unheard") == ours.search("?") == ()
    monkeypatch.setattr(search, "MAX_TERMS", 2)
    assert ours.search("w59 w1 w2") == ours.search("w1 w2")


def test_search_equals_plain_bm25_on_real_products(stock):
    texts = [Counter(terms(search.indexed_text(stock.product(number)))) for number in range(stock.size)]
    holders, mean = Counter(itertools.chain(*texts)), np.mean([text.total() for text in texts])

    def weight(term, text):
        length = text.total()
        if length > 24:
            bits = f"{length - 24:b}"
            length = 24 + int(bits[:4].ljust(len(bits), "0"), 2)
        idf = log(1 + (len(texts) - holders[term] + 0.5) / (holders[term] + 0.5))
        return idf * text[term] / (text[term] + 0.9 * (0.6 + 0.4 * length / mean))

    for query in (stock.goal(place).instruction for place in range(20)):
        wanted = terms(query)
        plain = [sum(weight(term, text) for term in wanted if term in text) for text in texts]
        np.testing.assert_allclose(stock.index.scores(query), plain, rtol=1e-5)


def test_human_goals_are_used_where_there_are_enough(tmp_path):
    sizes = MUG | {"customization_options": {"Size": [{"value": str(n)} for n in range(5000)]}}
    for asked, kind in (goals.ENOUGH - 1, "5000 synthetic"), (goals.ENOUGH, "4296 human"):
        human = {MUG["asin"]: [ASKED] * asked + [ASKED | {"instruction_attributes": []}]}
        env = unstuck.make_env("webshop", data=write_shop(tmp_path / kind, [sizes], human=human))
        assert env.describe()["goals"] == kind


def test_the_index_is_built_once_and_follows_the_data(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("UNSTUCK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(catalogue, "_SLOW_BYTES", 0)
    folder = write_shop(tmp_path / "shop")
    with caplog.at_level(logging.WARNING):
        first, again = (unstuck.make_env("webshop", data=folder) for _ in range(2))
    assert caplog.text.count("indexing") == 1
    assert list(first.tasks("train")) == list(again.tasks("train"))

    write_shop(folder, [MUG | {"name": "Clay Cup"}])
    changed = unstuck.make_env("webshop", data=folder)
    assert data_version(changed.tasks("train")) != data_version(first.tasks("train"))
    with pytest.raises(InputError, match="other product files"):
        changed.reset(first.tasks("train")[0])
    (index,) = (tmp_path / "cache/webshop").glob("*/*")
    assert len(list(folder.iterdir())) == 2

    (index / "terms.npy").write_bytes(b"")
    with pytest.raises(InputError, match=f"delete {index}"):
        unstuck.make_env("webshop", data=folder)
    monkeypatch.setenv("UNSTUCK_CACHE", str(folder / "items_shuffle.json"))
    with pytest.raises(InputError, match="set UNSTUCK_CACHE"):
        unstuck.make_env("webshop", data=folder)


def test_processes_that_start_together_agree(real, tmp_path, monkeypatch):
    expected = data_version(unstuck.make_env("webshop", data=real).tasks("test"))
    monkeypatch.setenv("UNSTUCK_CACHE", str(tmp_path))
    code = "import sys, unstuck.envs as e; print(e.data_version(e.make_env('webshop', data=sys.argv[1]).tasks('test')))"
    runs = [subprocess.Popen([sys.executable, "-c", code, real], stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert [run.communicate()[0].strip() for run in runs] == [expected] * 3


def test_files_are_streamed_however_they_were_saved(tmp_path, monkeypatch):
    folder = write_shop(tmp_path / "shop")
    clean = list(files.read_products(files.find_files(folder)))
    assert [product.asin for product in clean] == [entry["asin"] for entry in ITEMS]
    dropped = [MUG | {"name": "again"}, item("nan", ""), item(float("nan"), ""), item("B0000000001", "")]
    text = json.dumps(ITEMS + dropped, indent=2, ensure_ascii=False)
    (folder / "items_shuffle.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    monkeypatch.setattr(files, "MAX_ENTRY", 800)
    assert len(text) > 6 * files.MAX_ENTRY
    assert list(files.read_products(files.find_files(folder))) == clean


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("items_shuffle", None, "no items_shuffle.json"),
        ("items_ins_v2", None, "needs items_ins_v2.json"),
        ("items_shuffle", b"<html>Quota exceeded", "not a JSON list"),
        ("items_shuffle", json.dumps(ITEMS).encode()[:-1], "line 1: cut short"),
        ("items_shuffle", json.dumps(ITEMS).encode("utf-16"), "not UTF-8"),
        ("items_shuffle", b'[{"asin": "B1"}]', "product 1: the field 'name' is missing"),
        ("items_shuffle", json.dumps([MUG | {"pricing": "cheap"}]).encode(), "product 1: .*'cheap'"),
        ("items_shuffle", b"[]", "no product"),
        ("items_ins_v2", b"{}", "no product"),
        ("items_human_ins", b'{"B1": 3}', "B1: not in WebShop's format"),
    ],
    ids=range(10),
)
def test_bad_files_are_named(tmp_path, cache, name, content, message):
    path = write_shop(tmp_path / "shop") / f"{name}.json"
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        unstuck.make_env("webshop", data=path.parent)
    assert not list(cache.glob("*/*/draft"))
