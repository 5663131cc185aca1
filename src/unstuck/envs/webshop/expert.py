"""A shopper who knows which product a goal was written for, and gets to it through the pages."""

from typing import NamedTuple

from rapidfuzz.fuzz import ratio

from unstuck.envs.base import one_line
from unstuck.envs.webshop.catalogue import Catalogue
from unstuck.envs.webshop.files import Product
from unstuck.envs.webshop.goals import Goal, value_of
from unstuck.envs.webshop.pages import BUY, HOME, MAX_ACTION, NEXT, PER_PAGE, PREVIOUS, Place, label, option_groups
from unstuck.envs.webshop.reward import satisfies, score


class Plan(NamedTuple):
    """Depends on the goal alone, so following it from any page cannot go in circles."""

    query: str
    number: int
    asin: str
    options: dict[str, str]


def make_plan(catalogue: Catalogue, place: int) -> Plan:
    """The goal's own words come first, because a pupil can see them. The title is for when they fail."""
    goal = catalogue.goal(place)
    product = goal.product
    found: dict[int, str] = {}  # products, each with the first query that lists it
    for text in goal.request, product.title, f"{product.title} {product.description}":
        query = one_line(text, MAX_ACTION // 4).replace("[", "(").replace("]", ")")
        found |= {number: query for number in catalogue.index.search(query) if number not in found}
        if goal.number in found:
            return Plan(query, goal.number, product.asin, choose_options(goal, product))

    # Fifty near copies can hide a product from every search.
    plans = []
    for number, query in found.items():
        options = choose_options(goal, other := catalogue.product(number))
        plans.append((score(goal, other, options.values()), Plan(query, number, other.asin, options)))
    if not plans:
        raise LookupError(f"no search finds a product for {goal.request!r}")
    return max(plans, key=lambda scored: scored[0])[1]


def choose_options(goal: Goal, product: Product) -> dict[str, str]:
    """Each option that the goal names, or else the nearest that the reward accepts."""
    groups = option_groups(product)
    chosen = {groups[text]: text for text in map(value_of, goal.options) if text in groups}
    for wanted in goal.options:
        if (text := value_of(wanted)) not in chosen.values():
            near = [value for value, group in groups.items() if group not in chosen and satisfies(value, wanted)]
            if near:
                _, best = max((ratio(value, text), value) for value in near)
                chosen[groups[best]] = best
    return {name: chosen[name] for name in product.options if name in chosen}


def act(plan: Plan, place: Place) -> tuple[str, str]:
    if place.hits is None:
        return "I start by searching for the product.", f"search[{plan.query}]"
    thought, button = _click(plan, place, place.hits)
    return thought, f"click[{button}]"


def _click(plan: Plan, place: Place, hits: tuple[int, ...]) -> tuple[str, str]:
    if plan.number not in hits:
        return "This search did not find what I need.", HOME
    if place.detail:
        return "I have read enough.", PREVIOUS
    if place.item == plan.number:
        for name, value in plan.options.items():
            if (name, value) not in place.chosen:
                return f"I still have to choose the {name}.", label(value)
        return "It fits, and nothing is left to choose.", BUY
    if place.item is not None:
        return "This is not the right product.", PREVIOUS
    page = hits.index(plan.number) // PER_PAGE + 1
    if page == place.page:
        return f"{plan.asin} fits the instruction.", plan.asin
    return "The right product is not on this page.", NEXT if page > place.page else PREVIOUS
