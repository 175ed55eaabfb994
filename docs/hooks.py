"""What MkDocs adds to the pages, so that they can stay plain Markdown in the repository.

The README, the changelog and the example scripts become pages, and links to them follow. Each name
in a table of `api.md` gets its docstring below that table.
"""

import os
import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
# The page that stands for each file outside this folder.
OUTSIDE = {
    ROOT / "README.md": "index.md",
    ROOT / "CHANGELOG.md": "changelog.md",
    **{script: f"examples/{script.stem}.md" for script in sorted(ROOT.glob("examples/*.py"))},
}
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+(?=(?:#[\w.-]+)?\))")
TABLE = re.compile(r"(?:^\|.*\n)+", re.MULTILINE)
NAME_IN_TABLE = re.compile(r"^\| \[`([\w.]+)`\]\([^)]*\)", re.MULTILINE)
# Users get `Episodes` from `load` and the like, so its constructor is not shown.
OPTIONS = {"Episodes": "    options: {merge_init_into_class: false}\n"}

griffe.stdlib_decorators["jaxtraj._base.lazy.cached_property"] = {"property"}


def on_files(files, config):
    for source, page in OUTSIDE.items():
        text = source.read_text("utf-8")
        if source.suffix == ".py":
            text = f"# examples/{source.name}\n\n````python\n{text}````\n"
        files.append(File.generated(config, page, content=text))


def on_page_markdown(markdown, page, config, files):
    uri = page.file.src_uri
    if uri == "api.md":
        markdown = TABLE.sub(with_docstrings, markdown)
    source = next((source for source in OUTSIDE if OUTSIDE[source] == uri), DOCS / uri)
    if source.suffix == ".py":
        return markdown

    def relinked(link):
        target = (source.parent / link[0]).resolve()
        target = DOCS / OUTSIDE[target] if target in OUTSIDE else target
        return Path(os.path.relpath(target, (DOCS / uri).parent)).as_posix()

    return LINK.sub(relinked, markdown)


def with_docstrings(table):
    """The table with its names linked to their docstrings, not their source, and then those."""
    names = NAME_IN_TABLE.findall(table[0])
    blocks = [f"\n::: jaxtraj.{name}\n{OPTIONS.get(name, '')}" for name in names]
    return NAME_IN_TABLE.sub(r"| [`\1`][jaxtraj.\1]", table[0]) + "".join(blocks)
