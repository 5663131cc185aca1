"""What rooms hold and where things are kept: general knowledge for `household` and for the expert.

The types and what may hold what are ALFRED's (Shridhar et al., MIT licence). Frequencies are rounded from the
200 games of ALFWorld's `valid_train` split, and from no other.
"""

from typing import NamedTuple


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


_DISHES = "bowl cup mug pan plate pot"
_CUTLERY = "butterknife fork knife ladle spatula spoon"
_FRESH = "apple egg lettuce potato tomato"
_POCKET = "cellphone creditcard keychain"
_WASHING = "cloth dishsponge handtowel soapbar"
_TOILETRIES = f"{_WASHING} candle soapbottle spraybottle tissuebox toiletpaper"
_SOFT = f"{_POCKET} book box laptop newspaper pillow remotecontrol"
_DECOR = f"{_POCKET} book bowl box candle cd newspaper pen pencil remotecontrol statue tissuebox vase watch wateringcan"
_KITCHEN = (
    f"{_DISHES} {_CUTLERY} {_FRESH} bread dishsponge glassbottle kettle papertowelroll peppershaker saltshaker "
    "soapbottle spraybottle winebottle"
)
_DESK = f"{_DECOR} alarmclock basketball cloth desklamp laptop mug tennisracket"
_PANTRY = "cup glassbottle kettle mug peppershaker plate pot saltshaker winebottle"

TRAITS = {
    "openable": _words("cabinet drawer fridge microwave safe"),
    "isreceptacleobject": _words(f"{_DISHES} box"),
    "cleanable": _words(f"{_DISHES} {_CUTLERY} {_FRESH} cloth dishsponge kettle soapbar"),
    "coolable": _words(f"{_DISHES} {_FRESH} bread winebottle"),
    "heatable": _words("apple bread cup egg mug plate potato tomato"),
    "sliceable": _words(f"{_FRESH} bread"),
    "toggleable": ("desklamp",),
}
FIXED = ("desklamp", "houseplant", "television")


class Receptacle(NamedTuple):
    pull: float
    """An object lies in each receptacle that can hold it with odds in proportion to this."""
    holds: frozenset[str]


RECEPTACLES = {
    name: Receptacle(pull, frozenset(_words(holds)))
    for name, (pull, holds) in {
        "armchair": (5.2, f"{_SOFT} cloth"),
        "bathtubbasin": (13.6, _WASHING),
        "bed": (41.5, "baseballbat basketball book cellphone laptop pillow teddybear tennisracket"),
        "cabinet": (1.8, f"{_TOILETRIES} {_PANTRY} book bowl box cd ladle newspaper pan plunger vase wateringcan"),
        "cart": (9.8, f"{_TOILETRIES} plunger"),
        "coffeemachine": (14.9, "mug"),
        "coffeetable": (12.6, f"{_DECOR} houseplant laptop plate"),
        "countertop": (10.0, f"{_KITCHEN} {_TOILETRIES} book cellphone creditcard houseplant pen pencil statue vase"),
        "desk": (13.6, _DESK),
        "diningtable": (17.9, f"{_KITCHEN} {_DECOR} alarmclock baseballbat houseplant laptop"),
        "drawer": (
            1.8,
            f"{_TOILETRIES} {_CUTLERY} {_POCKET} book cd newspaper pen pencil peppershaker remotecontrol saltshaker "
            "watch wateringcan",
        ),
        "dresser": (14.9, f"{_DESK} spraybottle television toiletpaper"),
        "fridge": (14.0, f"{_DISHES} {_FRESH} bread glassbottle winebottle"),
        "garbagecan": (
            3.8,
            f"{_WASHING} {_FRESH} bread cd newspaper papertowelroll pen pencil soapbottle spraybottle tissuebox "
            "toiletpaper winebottle",
        ),
        "handtowelholder": (200.0, "handtowel"),
        "laundryhamper": (1.0, "cloth"),
        "microwave": (5.0, "apple bowl bread cup egg glassbottle mug plate potato tomato"),
        "ottoman": (8.2, _SOFT),
        "safe": (7.8, f"{_POCKET} cd"),
        "shelf": (3.7, f"{_DECOR} {_TOILETRIES} {_PANTRY} alarmclock"),
        "sidetable": (6.7, f"{_KITCHEN} {_DESK} {_TOILETRIES} baseballbat houseplant"),
        "sinkbasin": (4.1, f"{_DISHES} {_CUTLERY} {_FRESH} {_WASHING} glassbottle kettle"),
        "sofa": (15.1, _SOFT),
        "stoveburner": (28.0, "kettle pan pot"),
        "toaster": (1.0, ""),
        "toilet": (7.1, _TOILETRIES),
        "toiletpaperhanger": (3.9, "toiletpaper"),
        "towelholder": (6.3, "towel"),
        "tvstand": (10.6, "television tissuebox"),
    }.items()
}


class Room(NamedTuple):
    receptacles: dict[str, tuple[float, int, int]]
    """Type -> the chance that the room has any, then the least and the most."""
    usual: tuple[str, ...]
    """Objects in nearly every such room."""
    occasional: tuple[str, ...]


_ONE = (1.0, 1, 1)
ROOMS = {
    "kitchen": Room(
        dict.fromkeys(_words("coffeemachine fridge garbagecan microwave sinkbasin toaster"), _ONE)
        | {"cabinet": (1.0, 2, 27), "countertop": (1.0, 1, 4), "diningtable": (0.5, 1, 2), "drawer": (1.0, 1, 14)}
        | {"shelf": (0.25, 1, 4), "sidetable": (0.1, 1, 1), "stoveburner": (1.0, 4, 6)},
        _words(
            f"{_DISHES} {_FRESH} bread butterknife dishsponge fork knife peppershaker saltshaker soapbottle "
            "spatula spoon"
        ),
        _words(
            "book cellphone creditcard glassbottle houseplant kettle ladle papertowelroll pen pencil "
            "spraybottle statue vase winebottle"
        ),
    ),
    "living room": Room(
        {"armchair": (1.0, 1, 2), "cabinet": (0.15, 1, 8), "coffeetable": (0.8, 1, 2), "diningtable": (0.5, 1, 2)}
        | {"drawer": (0.6, 1, 14), "dresser": (0.3, 1, 2), "garbagecan": _ONE, "ottoman": (0.2, 1, 1)}
        | {"shelf": (0.5, 1, 14), "sidetable": (0.8, 1, 5), "sofa": (1.0, 1, 2), "tvstand": (0.4, 1, 2)},
        _words("box creditcard keychain laptop newspaper pillow remotecontrol statue vase"),
        _words(
            "book bowl candle cellphone desklamp houseplant pen pencil plate television tissuebox watch wateringcan"
        ),
    ),
    "bedroom": Room(
        {"armchair": (0.3, 1, 3), "bed": (1.0, 1, 2), "cabinet": (0.2, 1, 4), "desk": (0.7, 1, 2)}
        | {"diningtable": (0.1, 1, 1), "drawer": (1.0, 2, 16), "dresser": (0.5, 1, 2), "garbagecan": _ONE}
        | {"laundryhamper": (0.3, 1, 1), "safe": (0.3, 1, 1), "shelf": (0.5, 1, 12), "sidetable": (0.7, 1, 2)},
        _words("alarmclock book cd cellphone creditcard desklamp keychain laptop pen pencil pillow"),
        _words(
            "baseballbat basketball bowl box cloth houseplant mug remotecontrol statue teddybear tennisracket "
            "tissuebox vase"
        ),
    ),
    "bathroom": Room(
        dict.fromkeys(_words("garbagecan toilet toiletpaperhanger"), _ONE)
        | {"bathtubbasin": (0.4, 1, 1), "cabinet": (0.5, 2, 5), "cart": (0.15, 1, 1), "countertop": (0.8, 1, 2)}
        | {"drawer": (0.4, 1, 8), "dresser": (0.05, 1, 1), "handtowelholder": (1.0, 1, 3), "shelf": (0.2, 1, 4)}
        | {"sidetable": (0.1, 1, 1), "sinkbasin": (1.0, 1, 2), "towelholder": (1.0, 1, 2)},
        _words("candle cloth handtowel soapbar soapbottle spraybottle toiletpaper towel"),
        _words("dishsponge papertowelroll plunger tissuebox"),
    ),
}
