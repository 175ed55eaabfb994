"""Imports point down the table in the architecture page."""

import ast
import collections
import functools
import graphlib
import re
from pathlib import Path

from helpers import ROOT

ARCHITECTURE = (ROOT / "docs/architecture.md").read_text("utf-8")
LAYERS = re.findall(r"^\| `(_\w+|openpi)` \|", ARCHITECTURE, re.M)


# Public methods whose work lies in a higher layer, which they import when they are called.
REACHING_UP = {"jaxtraj._episodes.episodes": {"save", "show", "_repr_html_"}}


@functools.cache
def modules():
    """The syntax tree of each module, by its dotted name."""
    trees = {}
    for path in (ROOT / "jaxtraj").rglob("*.py"):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        trees[name] = ast.parse(path.read_text("utf-8"))
    return trees


def imports_of(module):
    """Our modules that it imports anywhere, also in a function or for type checkers alone."""
    found, unvisited = set(), [modules()[module]]
    while unvisited:
        node = unvisited.pop()
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import."
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                found.add(inner if inner in modules() else node.module)
        elif getattr(node, "name", None) not in REACHING_UP.get(module, ()):
            unvisited.extend(ast.iter_child_nodes(node))
    return found & modules().keys()


def test_every_package_is_in_the_table_and_imports_only_from_below():
    packages = {path.parent.name for path in (ROOT / "jaxtraj").glob("*/__init__.py")}
    assert packages == set(LAYERS)
    for rank, layer in enumerate(LAYERS):
        for module in modules():
            if module.split(".")[1:2] == [layer]:
                imported = {name.split(".")[1] for name in imports_of(module) - {"jaxtraj"}}
                assert imported <= set(LAYERS[rank:]), module


def test_no_imports_go_in_a_circle():
    graph = {module: imports_of(module) for module in modules()}
    graphlib.TopologicalSorter(graph).prepare()  # Its error names the modules of a circle.


def test_no_class_shares_its_name_with_another_or_with_an_alias():
    homes = collections.defaultdict(list)
    for module, tree in modules().items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(module)
    for module, tree in modules().items():
        targets = [node.targets[0] for node in tree.body if isinstance(node, ast.Assign)]
        for name in {getattr(target, "id", "").lstrip("_") for target in targets} & set(homes):
            if module not in homes[name]:
                homes[name].append(module)
    assert {name: found for name, found in homes.items() if len(found) > 1} == {}


def test_only_the_thread_pool_starts_threads():
    for name, text in sources(*LAYERS).items():
        starters = re.findall(r"\b(?:Thread|Timer|ThreadPoolExecutor)\(", text)
        assert name == "_base/threads.py" or not starters, name


def sources(*layers):
    paths = (path for layer in layers for path in (ROOT / "jaxtraj" / layer).rglob("*.py"))
    return {str(path.relative_to(ROOT / "jaxtraj")): path.read_text("utf-8") for path in paths}


# Calls by their last name, which would reach the file system.
TOUCHING = {
    *("stat", "lstat", "fstat", "listdir", "scandir", "access", "readlink", "realpath"),
    *("isfile", "isdir", "islink", "lexists", "getsize", "samefile", "iglob", "pread", "preadv"),
    *("OSFile", "memory_map", "mmap", "memmap", "fromfile", "FileIO", "File"),
    *("read_text", "write_bytes", "write_text", "iterdir", "rglob"),
}
TOUCHING_IN_FULL = {
    "open",
    "os.open",
    "os.walk",
    "io.open",
    "os.path.exists",
    "glob.glob",
    "np.load",
}
# These are about the machine, a file that the user asked to have written, or checkpoints.
NOT_ABOUT_DATASETS = {"_base/memory.py", "_base/threads.py", "_cli/main.py", "openpi/_loader.py"}


def test_only_the_door_touches_files():
    found = set()
    for name, text in sources(*(layer for layer in LAYERS if layer != "_io")).items():
        calls = (ast.unparse(n.func) for n in ast.walk(ast.parse(text)) if isinstance(n, ast.Call))
        found |= {
            (name, call)
            for call in calls
            if call in TOUCHING_IN_FULL or call.rpartition(".")[2] in TOUCHING
            if name not in NOT_ABOUT_DATASETS
        }
    # HDF5 follows links and takes locks by itself, so it gets a path, through `File.by_path`.
    # For writing it gets a stream, a `AtomicFile`.
    given_a_stream = {("_formats/saved/summary.py", call) for call in ("h5py.File", "np.load")}
    hdf5 = {(f"_containers/hdf5/{n}.py", "h5py.File") for n in ("library", "writing")}
    assert found == hdf5 | given_a_stream


def without_docstrings(text):
    tree = ast.parse(text)
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    return ast.unparse(tree)


def test_only_the_formats_know_a_format():
    keys = "env_states|frame_index|episode_ends"
    words = f"{keys}|maniskill|robomimic|lerobot|rlds|aloha|minari"
    layers = ("_containers", "_arrays", "_io", "_base", "_episodes", "_sampling", "_batches")
    for name, text in sources(*layers, "_devices").items():
        is_only_types = name == "_base/arguments.py"
        assert is_only_types or not re.findall(words, without_docstrings(text), re.I), name
    # These may name a format in advice to the user, but act on none of its keys.
    for name, text in sources("_load", "_stats", "_normalize", "_checks", "_cli").items():
        assert not re.findall(keys, text), name


def test_containers_stand_alone():
    for name, text in sources("_containers").items():
        imported = re.findall(r"^\s*from jaxtraj\._containers\.(\w+)", text, re.M)
        # A bag may hold video. `codings.py` is no container, and describes them.
        allowed = {*Path(name).parts, *(["video"] if "/bags/" in name else [])}
        assert set(imported) <= allowed or name == "_containers/codings.py", name


def test_other_packages_keep_out_of_episodes():
    for name, text in sources(*(layer for layer in LAYERS if layer != "_episodes")).items():
        assert not re.findall(r"(?<!self)\._(?:leaves|with|tasks|meta)\b", text), name


def test_other_modules_know_a_source_by_its_plan_and_a_sampler_by_its_order():
    for name, text in sources(*LAYERS).items():
        if name != "_sampling/sources.py":
            assert not re.findall(r"(?:source|sampler)\._(?:plan|order)\b", text), name
