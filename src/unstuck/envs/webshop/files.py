"""WebShop's product files. The largest is one JSON list of 5 GB, so each is read an entry at a time."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from unstuck.errors import InputError, first_line

MAX_ENTRY = 4_000_000
"""Characters of JSON."""
_GAP = re.compile(r"[\s,:]*")
_REMEDY = "download WebShop's data (see docs/webshop.md), then name its folder with --data"


class Files(NamedTuple):
    products: Path
    attributes: Path
    human: Path | None


class Product(NamedTuple):
    """Holds only what JSON can, because the catalogue stores it as such."""

    asin: str
    title: str
    description: str
    bullets: list[str]
    prices: list[float]
    """One price, or the two ends of a range."""
    options: dict[str, list[str]]
    category: str
    levels: str
    """The path of categories, joined by `›`."""
    query: str
    """The search by which WebShop's makers found it."""
    attributes: list[str]
    synthetic: tuple[str, list[str]] | None
    """An instruction, and the attributes that it asks for."""
    human: list[tuple[str, list[str], list[str]]]
    """Instructions, each with the attributes and options that it asks for."""


def find_files(data: Path | None) -> Files:
    """Users name the data folder, WebShop's checkout, or one product file. The full catalogue comes first."""
    if data is None:
        raise InputError(f"webshop needs its product files; {_REMEDY}")
    folders = data, data / "data"
    places = [data, *(folder / f"items_shuffle{size}.json" for folder in folders for size in ("", "_1000"))]
    products = next((path.absolute() for path in places if path.is_file()), None)
    if products is None or not products.name.startswith("items_shuffle"):
        where = "at" if data.exists() else "at the missing path"
        raise InputError(f"no items_shuffle.json or items_shuffle_1000.json {where} {data}; {_REMEDY}")
    attributes = products.with_name(products.name.replace("items_shuffle", "items_ins_v2"))
    if not attributes.is_file():
        raise InputError(f"{products} needs {attributes.name} beside it; {_REMEDY}")
    human = products.with_name("items_human_ins.json")
    return Files(products, attributes, human if human.is_file() else None)


def read_products(files: Files) -> Iterator[Product]:
    """In the file's order, without those that WebShop drops: repeats, and ids that are no ASIN."""
    # As JSON text, a million products' notes take a fraction of the memory of the lists.
    notes: dict[str, str] = {}
    for asin, entry in _members(files.attributes):
        with _reading(files.attributes, asin):
            wanted = _texts(entry.get("instruction_attributes"))
            synthetic = (text, wanted) if (text := _text(entry.get("instruction"))) and wanted else None
            notes[asin] = json.dumps([_texts(entry.get("attributes")), synthetic])
    human = dict(_human(files.human)) if files.human else {}

    seen = {"", "nan"}
    for number, entry in enumerate(_values(files.products, "[]"), 1):
        with _reading(files.products, f"product {number}"):
            asin = _text(entry["asin"]).strip()
            if asin in seen or len(asin) > 10:
                continue
            seen.add(asin)
            attributes, synthetic = json.loads(notes.pop(asin, "[[], null]"))
            product = Product(
                asin,
                _text(entry["name"]),
                _text(entry["full_description"]),
                _texts(entry["small_description"]),
                _prices(_text(entry.get("pricing")).strip()),
                _options(entry["customization_options"] or {}),
                _text(entry["category"]),
                _text(entry["product_category"]),
                _text(entry["query"]).lower().strip(),
                attributes,
                synthetic,
                human.get(asin, []),
            )
        yield product


def _human(path: Path) -> Iterator[tuple[str, list[tuple[str, list[str], list[str]]]]]:
    for asin, entries in _members(path):
        with _reading(path, asin):
            instructions = [
                (_text(entry["instruction"]).strip("."), wanted, _texts(entry["instruction_options"]))
                for entry in entries
                if (wanted := _texts(entry["instruction_attributes"]))
            ]
        yield asin, instructions


def _prices(pricing: str) -> list[float]:
    """WebShop charges 100 dollars for a product without a price."""
    amounts = [re.sub(r"[^\d.]", "", part) for part in pricing.split("$")[1:3]]
    try:
        return [float(amount) for amount in amounts or [pricing or "100"]]
    except ValueError:
        raise ValueError(f"the price {pricing[:40]!r} is not like $9.99 or $5.00 - $9.99") from None


def _options(groups: dict[str, Any]) -> dict[str, list[str]]:
    return {
        _text(name).lower(): [_text(choice["value"]).strip().replace("/", " | ").lower() for choice in choices]
        for name, choices in groups.items()
        if choices is not None
    }


def _text(value: Any) -> str:
    if isinstance(value, dict | list):
        raise ValueError(f"expected text, and found {str(value)[:40]}")
    # Half of an emoji is valid JSON, but no tokenizer takes it.
    return "" if value is None else str(value).encode(errors="replace").decode()


def _texts(value: Any) -> list[str]:
    return [_text(one) for one in value] if isinstance(value, list) else [_text(value)] if value else []


@contextmanager
def _reading(path: Path, entry: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise InputError(f"{path}, {entry}: the field {error} is missing") from None
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{path}, {entry}: not in WebShop's format ({first_line(error)})") from None


def _members(path: Path) -> Iterator[tuple[str, Any]]:
    values = _values(path, "{}")
    return ((str(key).strip(), next(values, None)) for key in values)


def _values(path: Path, brackets: str) -> Iterator[Any]:
    """The entries of a JSON list, or an object's keys and values in turn."""
    decoder = json.JSONDecoder(parse_constant=lambda _: None, strict=False)
    try:
        with path.open(encoding="utf-8-sig") as file:
            text, line = file.read(2 * MAX_ENTRY), 1
            if not text.lstrip().startswith(brackets[0]):
                raise InputError(f"{path} is not a JSON {'list' if brackets == '[]' else 'object'}; {_REMEDY}")
            at = text.index(brackets[0]) + 1
            while True:
                if len(text) - at < MAX_ENTRY and (more := file.read(2 * MAX_ENTRY)):
                    text, at, line = text[at:] + more, 0, line + text.count("\n", 0, at)
                gap = _GAP.match(text, at)
                assert gap is not None
                if text.startswith(brackets[1], at := gap.end()):
                    if text[at + 1 :].strip():
                        raise json.JSONDecodeError("text after the end", text, at)
                    return
                value, at = decoder.raw_decode(text, at)
                yield value
    except json.JSONDecodeError as error:
        cause = f"cut short, not valid JSON, or an entry of over {MAX_ENTRY:,} characters ({error.msg})"
        raise InputError(f"{path}, line {line + error.lineno - 1}: {cause}; download it again") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply; {_REMEDY}") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text; save it in UTF-8, or download it again") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or first_line(error)}") from None
