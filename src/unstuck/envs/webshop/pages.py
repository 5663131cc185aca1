"""The shop's pages: what each shows, and where its buttons lead."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from unstuck.envs.base import one_line
from unstuck.envs.webshop.catalogue import Catalogue
from unstuck.envs.webshop.files import Product

SEARCH, HOME, PREVIOUS, NEXT, BUY = "Search", "Back to Search", "< Prev", "Next >", "Buy Now"
DETAILS = "Description", "Features", "Reviews"
PER_PAGE = 10
MAX_ACTION = 2000


class Place(NamedTuple):
    """Where the shopper is. Never changed in place."""

    hits: tuple[int, ...] | None = None
    """None on the search page."""
    page: int = 1
    item: int | None = None
    detail: str | None = None
    chosen: tuple[tuple[str, str], ...] = ()
    """Groups of options, each with its value."""
    visited: frozenset[int] = frozenset()


class Piece(NamedTuple):
    """One visible string of a page."""

    text: str
    kind: Literal["text", "button", "product", "option"] = "text"
    to: Place | None = None
    """Where a click leads; None for text, and for the button that buys."""
    clicked: bool = False


def label(text: str) -> str:
    """What a click is compared by."""
    return one_line(text, MAX_ACTION).lower()


def option_groups(product: Product) -> dict[str, str]:
    """The values that can be clicked, each with the group that it sets: the last, where several have it."""
    buttons = {"", *map(label, (SEARCH, HOME, PREVIOUS, BUY, *DETAILS))}
    return {value: name for name, values in product.options.items() for value in values if label(value) not in buttons}


def lay_out(catalogue: Catalogue, instruction: str, place: Place) -> list[Piece]:
    if place.hits is None:
        return [Piece("WebShop"), Piece("Instruction: "), Piece(instruction), Piece(SEARCH, "button", place)]
    head = [Piece("Instruction:"), Piece(instruction), Piece(HOME, "button", Place())]
    if place.item is None:
        return head + _results(catalogue, place, place.hits)
    product = catalogue.product(place.item)
    if place.detail is None:
        return head + _item(product, place)
    # WebShop's data has no reviews.
    texts = {"Description": [product.description], "Features": [f" {bullet}" for bullet in product.bullets]}
    back = Piece(PREVIOUS, "button", place._replace(detail=None))
    return [*head, back, *(Piece(text) for text in texts.get(place.detail, []) if text)]


def _results(catalogue: Catalogue, place: Place, hits: tuple[int, ...]) -> list[Piece]:
    pieces = [Piece(f"Page {place.page} (Total results: {len(hits)})")]
    if place.page > 1:
        pieces.append(Piece(PREVIOUS, "button", place._replace(page=place.page - 1)))
    pieces.append(Piece(NEXT, "button", place._replace(page=place.page + 1)))  # even past the last result
    for number in hits[(place.page - 1) * PER_PAGE : place.page * PER_PAGE]:
        product, opened = catalogue.product(number), place._replace(item=number, visited=place.visited | {number})
        link = Piece(product.asin, "product", opened, number in place.visited)
        pieces += [link, Piece(product.title), Piece(_price_tag(product))]
    return pieces


def _item(product: Product, place: Place) -> list[Piece]:
    pieces = [Piece(PREVIOUS, "button", place._replace(item=None, chosen=()))]
    groups, chosen = option_groups(product), dict(place.chosen)
    for name, values in product.options.items():
        pieces.append(Piece(name))
        for value in filter(None, values):
            to = place._replace(chosen=tuple((chosen | {groups[value]: value}).items())) if value in groups else None
            pieces.append(Piece(value, "option", to, value in chosen.values()))
    pieces += [Piece(product.title), Piece(f"Price: {_price_tag(product)}"), Piece("Rating: N.A.")]
    return [*pieces, *(Piece(name, "button", place._replace(detail=name)) for name in DETAILS), Piece(BUY, "button")]


def _price_tag(product: Product) -> str:
    return " to ".join(f"${amount}" for amount in product.prices)


def clickables(pieces: Sequence[Piece]) -> dict[str, Piece]:
    """By label, in WebShop's order: buttons, then products or options."""
    buttons = [piece for piece in pieces if piece.kind == "button"]
    return {label(piece.text): piece for piece in buttons + [piece for piece in pieces if piece.to]}


def plain_text(pieces: Sequence[Piece]) -> str:
    return " [SEP] ".join(piece.text.strip() for piece in pieces)


def rich_text(pieces: Sequence[Piece]) -> str:
    lines = [f"You have clicked {piece.text}." for piece in pieces[::-1] if piece.kind == "option" and piece.clicked]
    for text, kind, _, clicked in pieces:
        tag, indent = "clicked button" if clicked else "button", {"product": "\n", "option": "  "}.get(kind, "")
        lines.append(text if kind == "text" else f"{indent}[{tag}] {text} [{tag}_]")
    return "\n".join(lines) + "\n"
