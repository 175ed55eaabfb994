"""The manual's form: its reference, links, terms, and what it says of installing."""

import inspect
import re
import tomllib

import pytest
from helpers import ROOT

import jaxtraj

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
# Only JAX and jaxtraj itself call these; mkdocs.yml hides them too.
HIDDEN = {"tree_flatten", "tree_unflatten", "within"}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def text_of(page):
    return page.read_text("utf-8")


def prose_of(page):
    return re.sub(r"^```.*?^```", "", text_of(page), flags=re.DOTALL | re.MULTILINE)


def public_callables():
    for name in jaxtraj.__all__:
        public = getattr(jaxtraj, name)
        if public is not jaxtraj.Episodes:  # Users get one from `load` and the like.
            yield name, public
        for member, function in inspect.getmembers(public, callable):
            is_ours = (getattr(function, "__module__", None) or "").startswith("jaxtraj")
            is_public = not member.startswith("_") or member in ("__call__", "__getitem__")
            if inspect.isclass(public) and is_ours and is_public and member not in HIDDEN:
                yield f"{name}.{member}", function


CALLABLES = dict(public_callables())


def described_in(docstring):
    sections = re.findall(r"^(?:Args|Attributes):\n((?: {4}.*\n)+)", f"{docstring}\n", re.MULTILINE)
    return set(re.findall(r"^ {4}\**(\w+): \S", "".join(sections), re.MULTILINE))


@pytest.mark.parametrize("name", CALLABLES)
def test_every_argument_is_described(name):
    function = CALLABLES[name]
    docstring = inspect.getdoc(function)
    assert docstring, f"{name} has no docstring"
    assert described_in(docstring) == set(inspect.signature(function).parameters) - {"self"}
    assert "Example:" not in docstring, "The site shows only `Examples:` as code."


def test_the_reference_lists_every_name_with_its_source():
    rows = re.findall(r"^\| \[`(\w+)`\]\((.*?)\)", text_of(DOCS / "api.md"), re.MULTILINE)
    assert sorted(name for name, _ in rows) == sorted(jaxtraj.__all__)
    for name, source in rows:
        assert re.search(rf"^(def|class) {name}\b", text_of(DOCS / source), re.MULTILINE), name


@each_page
def test_links_lead_somewhere_in_the_repository(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose_of(target), re.MULTILINE)
            as_on_github = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
            assert anchor in as_on_github, f"{path}#{anchor}"


@pytest.mark.parametrize(
    "term",
    [
        "episode",
        "step",
        "pytree",
        "leaf",
        "key",
        "record",
        "source",
        "window",
        "offset",
        "padding",
        "mask",
        "batch",
        "epoch",
    ],
)
def test_the_first_page_defines_a_term_where_it_first_uses_it(term):
    prose = re.sub(r"`.*?`|\]\(.*?\)|^#.*", "", prose_of(DOCS / "start.md"), flags=re.MULTILINE)
    assert re.search(rf"(\*\*)?\b{term}s?\b", prose)[1]


@each_page
def test_nothing_is_installed_by_our_name_alone(page):
    """On PyPI that name finds nothing, or a stranger's package."""
    assert not re.findall(r"""pip install ["']?jaxtraj(?!(?:\[[\w,]+\])? @ git\+)""", text_of(page))


def test_only_the_python_versions_of_ci_are_claimed():
    [matrix] = re.findall(r"python: \[(.*)\]", text_of(ROOT / ".github" / "workflows" / "ci.yml"))
    for page in (ROOT / "README.md", DOCS / "start.md"):
        claims = " ".join(
            re.findall(r"Python\s+(3\.\d+(?:,?\s+(?:and\s+)?3\.\d+)*)", text_of(page))
        )
        assert set(re.findall(r"3\.\d+", claims)) == set(re.findall(r"3\.\d+", matrix))


def test_every_extra_is_listed():
    extras = tomllib.loads(text_of(ROOT / "pyproject.toml"))["project"]["optional-dependencies"]
    cells = re.findall(r"^\| (`.*?) \|", text_of(DOCS / "start.md"), re.MULTILINE)
    assert sorted(re.findall(r"`(\w+)`", " ".join(cells))) == sorted(extras)
