"""HTML as a tree of elements, in which a string can only ever be text."""

import functools
from importlib import resources
from xml.etree import ElementTree
from xml.etree.ElementTree import Element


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
