"""WebShop at its full size, on generated products.

Generating, indexing and measuring each run in a fresh process. Products and index stay in --folder, so a second run
only measures. The text is a little heavier than that of WebShop's 1,000 products: 83 distinct indexed words a product
against 69, and a commonest word in 64% of them against 49%. It is drawn word by word, so it says nothing about the
quality of the search.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
from itertools import count, islice, product
from pathlib import Path
from time import perf_counter

import numpy as np

VOCABULARY = 3_000_000
GOALS = 12_087
FILLERS = ["the", "and", "for", "with", "of", "to"]


def vocabulary():
    """Commonest first. No word is a stop word, and none loses a letter to the stemmer."""
    syllables = [first + vowel for first in "bdfgklmnprtvz" for vowel in "aou"]
    words = ("".join(parts) for length in count(2) for parts in product(syllables, repeat=length))
    return np.array(list(islice(words, VOCABULARY)), dtype=object)


def draws(rng, words):
    """An endless text under Zipf's law, steeper in its tail as real text is."""
    ranks = np.arange(len(words))
    weights = np.cumsum(1 / (ranks + 12) / (1 + ranks / 2500) ** 0.6)
    while True:
        drawn = words[weights.searchsorted(rng.random(1_000_000) * weights[-1])]
        # A listing repeats itself, and a fifth of it is stop words.
        again = np.flatnonzero(rng.random(len(drawn)) < 0.36)
        drawn[again] = drawn[again - rng.integers(1, 30, len(again))]
        fillers = np.flatnonzero(rng.random(len(drawn)) < 0.2)
        drawn[fillers] = rng.choice(np.array(FILLERS, dtype=object), len(fillers))
        yield from drawn.tolist()


def generate(folder, products):
    rng = np.random.default_rng(0)
    stream = draws(rng, vocabulary())

    def text(words):
        return " ".join(islice(stream, words))

    folder.mkdir(parents=True, exist_ok=True)
    draft, human = folder / "draft.json", {}
    with draft.open("w") as items, (folder / "items_ins_v2.json").open("w") as notes:
        for number in range(products):
            asin, title, attributes = f"B{number:09}", text(18), [text(2) for _ in range(4)]
            groups = ["Color", "Size"] if number % 2 else []
            options = {name: [{"value": text(2), "image": None} for _ in range(6)] for name in groups}
            entry = {
                "asin": asin,
                "name": title,
                "full_description": text(int(rng.exponential(85))),
                "small_description": [text(24) for _ in range(5)],
                "pricing": f"${rng.uniform(5, 200):.2f}",
                "customization_options": options,
                "category": f"category {number % 5}",
                "product_category": f"all › part {number % 5} › shelf {number % 300}",
                "query": f"query {number % 300}",
                # The real file has as much again in fields that the shop never shows.
                "images": [f"https://example.com/images/{asin}-{k}-{'x' * 140}.jpg" for k in range(12)],
            }
            note = {"attributes": attributes, "instruction": f"Find me {text(8)}", "instruction_attributes": attributes}
            items.write(("," if number else "[") + json.dumps(entry))
            notes.write(("," if number else "{") + f'"{asin}": {json.dumps(note)}')
            if number < GOALS:
                wanted = [values[0]["value"] for values in options.values()]
                request = " ".join(["i need", *title.split()[:8], attributes[0], *wanted])
                asked = {"instruction_attributes": attributes[:1], "instruction_options": wanted}
                human[asin] = [{"instruction": request, **asked}]
        items.write("]")
        notes.write("}")
    (folder / "items_human_ins.json").write_text(json.dumps(human))
    draft.rename(folder / "items_shuffle.json")


def peak():
    """Pages of mapped files count too."""
    size = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"peak resident memory {size / 1e9:.2f} GB"


def start(folder):
    started = perf_counter()
    import unstuck

    env = unstuck.make_env("webshop", data=folder, protocol="native")
    tasks = list(env.tasks("test"))
    env.reset(tasks[0])
    return env, tasks, perf_counter() - started


def index(folder, _):
    *_, seconds = start(folder)
    print(f"indexing, unless done before: {seconds:.0f} s, {peak()}")


def timed(call, argument):
    started = perf_counter()
    result = call(argument)
    return result, 1e3 * (perf_counter() - started)


def measure(folder, _):
    env, tasks, seconds = start(folder)
    print(f"start-up, from the import to the first reset: {seconds:.2f} s")

    steps, restores, wins = [], [], 0
    for task in tasks:
        step = env.reset(task)
        while not step.terminated:
            restores.append(timed(env.restore, env.snapshot())[1])
            (step, _), took = timed(lambda action: (env.step(action), env.choices()), env.expert(None)[1])
            steps.append(took)
        wins += step.success
    print(f"the expert's episodes: {1e3 / np.mean(steps):.0f} steps a second, {wins} of {len(tasks)} won")
    print(f"restore: {np.mean(restores):.3f} ms")

    common = vocabulary()[:250].tolist()
    searches = {
        "instructions": [task.goal for task in tasks],
        **{f"the {n} commonest words": [" ".join(common[:n])] * 20 for n in (10, 30, 64, 250)},
        "the 10 commonest words, 1 to 10 times each": [" ".join(w for n in range(11) for w in common[:n])] * 20,
    }
    for name, queries in searches.items():
        env.reset(tasks[0])
        times = [timed(env.step, f"search[{query}]")[1] for query in queries]
        print(f"search and its page, {name}: median {np.median(times):.1f} ms, worst {max(times):.1f} ms")
    print(f"{env.describe()['products']:,} products, {peak()}")


def main():
    stages = {stage.__name__: stage for stage in (generate, index, measure)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True, help="for products and index; about 10 GB at full size")
    parser.add_argument("--products", type=int, default=1_181_436)
    parser.add_argument("--stage", choices=stages, help=argparse.SUPPRESS)
    args = parser.parse_args()
    data = args.folder / str(args.products)
    if args.stage:
        os.environ["UNSTUCK_CACHE"] = str(args.folder / "cache")
        stages[args.stage](data, args.products)
        return
    # Run as a file, a stage does not import this package, and so not torch, which would count as the shop's memory.
    for stage in list(stages)[(data / "items_shuffle.json").exists() :]:
        subprocess.run([sys.executable, "-P", __file__, *sys.argv[1:], "--stage", stage], check=True)
    from benchmarks import hardware

    print(hardware())


if __name__ == "__main__":
    main()
