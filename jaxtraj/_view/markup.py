"""HTML as a tree of elements, in which a string can only be text, and the table of `Episodes`."""

import functools
from collections.abc import Sequence
from importlib import resources
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from jaxtraj._arrays.array import TEXT
from jaxtraj._base.errors import shortened
from jaxtraj._base.memory import format_bytes
from jaxtraj._episodes.episodes import Episodes, facts_of, leaves_of

_MOST_LEAVES = 16
_EPISODES_AT_EACH_END = 4
_META_KEYS = ("dataset", "name", "length", "success", "task")
_NUMBERS = ("", "length", "decoded")
_LONGEST_CELL, _LONGEST_TOOLTIP = 60, 1000


def tag(name: str, classes: str = "", *content: Element | str, **attributes: str) -> Element:
    """Its content is elements, or one string. `aria_label` gives the attribute `aria-label`."""
    element = Element(name, {"class": classes} if classes else {})
    element.attrib |= {key.replace("_", "-"): value for key, value in attributes.items()}
    for item in content:
        if isinstance(item, str):
            element.text = item
        else:
            element.append(item)
    return element


def widget(classes: str, *content: Element) -> Element:
    """The root of an output, with our styles. Jupyter would typeset `$x$` in it, unless told."""
    classes = f"jaxtraj {classes} tex2jax_ignore mathjax_ignore"
    return tag("div", classes, tag("style", "", asset("style.css")), *content)


def heading(title: str, facts: list[str]) -> Element:
    return tag("div", "jt-head", tag("b", "", title), tag("span", "jt-muted", " · ".join(facts)))


def as_html(element: Element) -> str:
    """In ASCII, so that it reads the same in a page of any encoding."""
    return ElementTree.tostring(element, "us-ascii", method="html").decode()


@functools.lru_cache(maxsize=2)
def asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_bytes().decode()


def episodes_table(episodes: Episodes) -> str:
    """For a notebook. It goes by metadata alone, and reads no leaf."""
    facts = [shortened(fact, _LONGEST_CELL) for fact in facts_of(episodes)]
    tables = tag("div", "jt-tables", _leaves(episodes), _episodes(episodes))
    return as_html(widget("jt-episodes", heading("Episodes", facts), tables))


def _leaves(episodes: Episodes) -> Element:
    leaves = list(leaves_of(episodes).items())
    rows: list[Sequence[object] | str] = []
    for path, leaf in leaves[:_MOST_LEAVES]:
        column, is_text = leaf.column, leaf.column.dtype == TEXT
        size = None if is_text else format_bytes(column.row_bytes * episodes.num_steps)
        rows.append((path, column.row_shape, "text" if is_text else column.dtype, size))
    if len(leaves) > len(rows):
        rows.append(f"and {len(leaves) - len(rows):,} more; see .paths")
    return _table(("key", "shape", "dtype", "decoded"), rows)


def _episodes(episodes: Episodes) -> Element:
    meta, count, end = episodes.meta, len(episodes), _EPISODES_AT_EACH_END
    numbers = range(count) if count <= 2 * end + 1 else [*range(end), *range(count - end, count)]
    keys = [key for key in _META_KEYS if any(meta[n].get(key) is not None for n in numbers)]
    rows: list[Sequence[object] | str] = [(n, *map(meta[n].get, keys)) for n in numbers]
    if len(rows) < count:
        rows.insert(end, f"{count - len(rows):,} more; see .meta")
    return _table(("", *keys), rows)


def _table(names: Sequence[str], rows: Sequence[Sequence[object] | str]) -> Element:
    """A row that is one string is a note across the table."""

    def row(cell: str, values: Sequence[object] | str) -> Element:
        if isinstance(values, str):
            return tag("tr", "", tag(cell, "jt-muted", values, colspan=str(len(names))))
        return tag("tr", "", *(_cell(cell, name, value) for name, value in zip(names, values)))

    body = tag("tbody", "", *(row("td", values) for values in rows))
    return tag("table", "", tag("thead", "", row("th", names)), body)


def _cell(kind: str, name: str, value: object) -> Element:
    whole = shortened("" if value is None else value, _LONGEST_TOOLTIP)
    text = shortened(whole, _LONGEST_CELL)
    tooltip = {} if text == whole else {"title": whole}
    return tag(kind, "jt-number" if name in _NUMBERS else "", text, **tooltip)
