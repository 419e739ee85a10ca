"""A response's id is its home and a secret. An item's id names its response, so nothing needs an index."""

import secrets

from unmask.request import Json

HOME = "unmask.home"  # in a request's scope: what decides its replica, where there are several
_HOME_DIGITS = 8


def new_home(digest: str = "") -> str:
    return digest[:_HOME_DIGITS] or secrets.token_hex(_HOME_DIGITS // 2)


def new_id(home: str | None) -> str:
    return f"resp_{home or new_home()}{secrets.token_hex(16)}"


def item_id(prefix: str, response_id: str, index: int) -> str:
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def response_of(name: str) -> str:
    """`name` is the id of an item, or of the response itself."""
    return f"resp_{name.partition('_')[2].partition('_')[0]}"


def home_of(name: str) -> str:
    home = response_of(name).removeprefix("resp_")[:_HOME_DIGITS]
    return home if home.isascii() and home.isalnum() else ""


def referred_to(item: Json) -> str | None:
    """The id of a stored item, if this one only stands for it."""
    is_reference = item.get("type") == "item_reference" or item.keys() == {"id"}
    return str(item.get("id")) if is_reference else None
