"""Goals and prices. WebShop draws prices anew in each run; here they are keyed by the product."""

from collections.abc import Sequence
from math import prod
from random import Random
from typing import NamedTuple

from unstuck.envs.webshop.files import Product
from unstuck.seeds import derive_seed

# Places in the shuffled goals: WebShop's three splits, R3L's two, and the goals after those to watch training on.
_SPLITS = {
    "test": (0, 500),
    "validation": (500, 1500),
    "train": (1500, None),
    "r3l_train": (0, 4096),
    "r3l_test": (4096, 4196),
    "r3l_validation": (4196, 4296),
}
ENOUGH = 4296
"""The goals that fill every split."""

Option = str | tuple[str, str]
"""A human goal names a value; a synthetic one names a group and its value."""


class Goal(NamedTuple):
    number: int
    """Of the product that it was written for."""
    product: Product
    request: str
    attributes: Sequence[str]
    options: Sequence[Option]
    price_limit: int | None

    @property
    def instruction(self) -> str:
        return self.request + (f", and price lower than {self.price_limit:.2f} dollars" if self.price_limit else "")


def splits(goals: int) -> dict[str, range]:
    """With too few goals, all shrink in proportion."""
    size = min(goals, ENOUGH)
    return {
        name: range(start * size // ENOUGH, stop * size // ENOUGH if stop else goals)
        for name, (start, stop) in _SPLITS.items()
    }


def value_of(option: Option) -> str:
    return option if isinstance(option, str) else option[1]


def price(product: Product) -> float:
    return Random(derive_seed("price", product.asin)).uniform(product.prices[0], product.prices[-1])


def count_synthetic(product: Product) -> int:
    """One goal for each combination of options."""
    return prod(map(len, product.options.values())) if product.synthetic else 0


def synthetic_goal(number: int, product: Product, which: int) -> Goal:
    assert product.synthetic is not None
    request, attributes = product.synthetic
    options: list[tuple[str, str]] = []
    for name, values in sorted(product.options.items(), reverse=True):
        which, place = divmod(which, len(values))
        options.insert(0, (name, values[place]))
    if options:
        request += " with " + ", and ".join(f"{name}: {value}" for name, value in options)
    return Goal(number, product, request, attributes, options, _price_limit(product, 0))


def human_goal(number: int, product: Product, which: int) -> Goal:
    return Goal(number, product, *product.human[which], _price_limit(product, which))


def _price_limit(product: Product, which: int) -> int | None:
    """The higher of two among the next four tens."""
    cost = price(product)
    tens = [ten for ten in range(10, 1000, 10) if ten > cost][:4]
    return max(Random(derive_seed("limit", product.asin, which)).sample(tens, 2)) if len(tens) > 1 else None
