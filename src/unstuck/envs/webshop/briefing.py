"""The rules and one worked example, for models that were never trained here."""

from unstuck.envs.base import Briefing, Turn

_RULES = """\
You are in an online shop, and must buy the one product that best fits an instruction. The commands are:
- search[WORDS]: on the search page, list the products that match, ten to a page
- click[LABEL]: press a button, a product's id or an option on the page that you see
On the results, click an id to open that product, or "Next >" and "< Prev" to turn the pages. On a product's page, \
click each option that the instruction asks for, such as a colour and a size; "Description" and "Features" tell more. \
"< Prev" goes back one page, and "Back to Search" starts again.
click[Buy Now] ends the episode. The score is the share of the attributes, options and price limit that you met."""

_GOAL = "i need a blue steel water bottle that is leak proof, and price lower than 30.00 dollars"
_HEAD = f"Instruction: [SEP] {_GOAL} [SEP] Back to Search [SEP] "
_RESULTS = (
    f"{_HEAD}Page 1 (Total results: 2) [SEP] Next > [SEP] B000000001 [SEP] Glass Water Bottle [SEP] $12.5 [SEP] "
    "B000000002 [SEP] Leak Proof Steel Water Bottle [SEP] $18.99"
)
_ITEM = (
    f"{_HEAD}< Prev [SEP] color [SEP] blue [SEP] red [SEP] Leak Proof Steel Water Bottle [SEP] Price: $18.99 [SEP] "
    "Rating: N.A. [SEP] Description [SEP] Features [SEP] Reviews [SEP] Buy Now"
)
_EXAMPLE = (
    Turn("search[leak proof steel water bottle]", _RESULTS, "I search for the product and its attributes."),
    Turn("click[B000000002]", _ITEM, "The second is steel, leak proof and cheap enough."),
    Turn("click[blue]", _ITEM, "It has to be blue."),
    Turn("click[Buy Now]", "Thank you for shopping with us!", "The page looks the same, but blue is chosen."),
)


def briefing(protocol: str, step_limit: int | None) -> Briefing:
    rules = _RULES + (f" You have {step_limit} steps." if step_limit else "")
    if protocol == "r3l":  # whose agents get no example
        ends = "The same command twice in a row ends the episode, unless it searches or turns a page."
        return Briefing(f"{rules}\n{ends}", form="first action")
    opening = f"WebShop [SEP] Instruction: [SEP] {_GOAL} [SEP] Search"
    return Briefing(rules, _GOAL, opening, _EXAMPLE, form="first action")
