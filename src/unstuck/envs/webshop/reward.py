"""WebShop's score for a purchase, with two departures: see `satisfies` and `nouns`."""

import re
from collections.abc import Collection

from rapidfuzz.fuzz import token_set_ratio

from unstuck.envs.webshop.files import Product
from unstuck.envs.webshop.goals import Goal, Option, price, value_of
from unstuck.envs.webshop.search import STOP_WORDS

# WebShop's list. The first that occurs in an option, even inside a word, stands for the whole option.
_COLOUR_WORDS = """
alabaster apricot aqua ash asphalt azure banana beige black blue blush bordeaux bronze brown burgundy camel camo caramel
champagne charcoal cheetah chestnut chocolate christmas coffee cognac copper coral cranberry cream crystal dark denim
eggplant elephant espresso fuchsia gold granite grape graphite grass gray green grey heather indigo ivory ivy khaki
lavender lemon leopard light lilac lime magenta maroon mauve merlot midnight mint mocha multicolor mushroom mustard
natural navy nude olive orange peach pewter pink plum purple rainbow red rose royal rust sand sapphire seashell silver
skull slate steel stone stonewash sunflower tan taupe teal tiger turquoise violet walnut wheat white wine yellow
"""
COLOURS = tuple(_COLOUR_WORDS.split())
_NOT_NOUNS = STOP_WORDS | {"all", "can", "each", "from", "more", "one", "out", "up", "your"}
_NOUN = re.compile(r"(?<![\w'’])[^\W\d]\w*")
_LATIN_1 = dict.fromkeys(range(128, 256))


def score(goal: Goal, product: Product, chosen: Collection[str]) -> float:
    """From 0 to 1, for buying `product` with these option values."""
    texts = [text.lower() for text in (product.title, " ".join(product.bullets), product.description)]
    met = sum(
        any(_alike(own, wanted) for own in product.attributes) or any(wanted in text for text in texts)
        for wanted in goal.attributes
    )
    met += sum(any(satisfies(value, wanted) for value in chosen) for wanted in goal.options)
    met += goal.price_limit is None or price(product) <= goal.price_limit
    return met / (len(goal.attributes) + len(goal.options) + 1) * type_match(goal.product, product)


def satisfies(value: str, wanted: Option) -> bool:
    """The very value that was asked for always counts. WebShop can refuse it: it reads "rectangular" as "tan"."""
    return value == value_of(wanted) or _alike(_colour(value), _colour(wanted))


def type_match(target: Product, product: Product) -> float:
    """How far the product is the kind of thing that was asked for."""
    wanted = nouns(target.title)
    share = len({*wanted} & {*nouns(product.title)}) / len(wanted) if wanted else 0.2
    if share < 0.1:
        return 0.1 if share else 0.0
    related = share > 0.2 or product.query == target.query or len(_levels(product) & _levels(target)) >= 2
    return 1.0 if related else 0.5


def nouns(title: str) -> list[str]:
    """WebShop asks spaCy, which takes nearly every word of a listing's title for a noun or a name."""
    return [word for word in _NOUN.findall(title.lower()) if word not in _NOT_NOUNS]


def _levels(product: Product) -> set[str]:
    return {level.strip() for level in product.levels.split("›")}


def _colour(option: Option) -> str:
    """In a synthetic goal's pair a colour must be the whole value; otherwise the group's name is compared too."""
    return next((colour for colour in COLOURS if colour in option), str(option))


def _alike(one: str, other: str) -> bool:
    return round(token_set_ratio(_plain(one), _plain(other))) > 85


def _plain(text: str) -> str:
    """As `thefuzz`, which WebShop matches with, prepares a text."""
    return re.sub(r"\W", " ", text.translate(_LATIN_1)).lower()
