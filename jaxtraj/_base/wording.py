"""Counts and shortened text, for what is printed, drawn or put in a page."""

from jaxtraj._base.errors import printable


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def shortened(text: object, most: int) -> str:
    shown = printable(str(text)[: most + 1])
    return shown if len(shown) <= most else shown[: most - 3] + "..."
