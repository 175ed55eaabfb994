"""Finding the datasets that a path, folder, glob or list names, and their format."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from jaxtraj._base.arguments import one_of
from jaxtraj._base.errors import FormatError, listing, printable
from jaxtraj._base.paths import natural_key
from jaxtraj._formats import READERS
from jaxtraj._formats.reader import Probe, Reader
from jaxtraj._io.locations import Location
from jaxtraj._io.metadata import wrong_content
from jaxtraj._load.problems import Problems

PathArgument = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Found = tuple[type[Reader], str]

# Inside a folder, a file with such a name that is not readable is reported, not passed over.
_DATA_SUFFIXES = (".h5", ".hdf5", ".hdf", ".zarr.zip")
_CLUTTER = ("__MACOSX", "__pycache__", "lost+found", "System Volume Information", "$RECYCLE.BIN")


def discover(path: PathArgument, format: str | None, problems: Problems) -> list[Found]:
    """Datasets of one format. A list keeps its order; folders and globs are in natural order."""
    one_of("format", format, [None, *(reader.format for reader in READERS)])
    names = _names(path)
    search = _Search(format, problems)
    found = [dataset for name in names for dataset in search.under(name)]
    problems.require_survivors(len(found))
    examples = {reader.format: file for reader, file in reversed(found)}
    if len(examples) > 1:
        lines = "".join(f"\n  {name}: {file}" for name, file in examples.items())
        raise FormatError(
            f"{listing(names)} holds datasets of {len(examples)} formats, such as:{lines}\n"
            "Choose one with `format=`, a glob or a list of files. To train on several, load "
            "each and join them with `jaxtraj.concat`."
        )
    return found


def _names(path: Any) -> list[str]:
    single = isinstance(path, str | bytes | os.PathLike) or not isinstance(path, Iterable)
    items = [path] if single else list(path)
    if not items or any(item == "" for item in items):
        raise ValueError("`path` is empty. Give a file, a folder, a glob or a list of these.")
    for item in items:
        if not isinstance(item, str | bytes | os.PathLike):
            raise TypeError(f"`path` must be a path or a list of paths, not {item!r}.")
    names = [os.fsdecode(item) for item in items]
    return sorted(names, key=natural_key) if isinstance(path, set | frozenset) else names


class _Search:
    def __init__(self, format: str | None, problems: Problems) -> None:
        self._format = format
        self._problems = problems

    def under(self, name: str) -> list[Found]:
        path = name if os.path.exists(name) else os.path.expanduser(name)
        if os.path.exists(path) and not os.path.isdir(path):
            return list(self._file(os.path.abspath(path), is_named=True))
        matches = [path] if os.path.exists(path) else _glob(path)
        if not matches:
            raise FileNotFoundError(printable(_why_missing(name)))
        skipped_before = len(self._problems.skipped)
        visited: set[str] = set()
        found = [d for match in matches for d in self._walk(os.path.abspath(match), visited)]
        if not found and len(self._problems.skipped) == skipped_before:
            members = sorted(os.listdir(path)) if os.path.isdir(path) else matches
            formats = [self._format] if self._format else [r.format for r in READERS]
            raise FormatError(
                f"found no dataset among {listing(members)}. Looked for "
                f"{listing(formats)}. For data of another kind, see `jaxtraj.from_episodes`.",
                file=name,
            )
        return found

    def _walk(self, path: str, visited: set[str]) -> Iterator[Found]:
        if (real := os.path.realpath(path)) in visited:  # A link would double its episodes.
            return
        visited.add(real)
        if not os.path.isdir(path):
            yield from self._file(path, is_named=False)
        else:
            with self._problems.guard(path):
                if not os.access(path, os.R_OK | os.X_OK):
                    raise FormatError("not a readable folder. Check its permissions.", file=path)
                if reader := _recognise(Probe(Location(path))):
                    if self._format in (None, reader.format):
                        yield reader, path
                    return
                for name in sorted(os.listdir(path), key=natural_key):
                    if not name.startswith(".") and name not in _CLUTTER:
                        yield from self._walk(os.path.join(path, name), visited)

    def _file(self, path: str, is_named: bool) -> Iterator[Found]:
        is_expected = is_named or path.lower().endswith(_DATA_SUFFIXES)
        with self._problems.guard(path):
            if not (os.path.isfile(path) and os.access(path, os.R_OK)):
                if is_expected:
                    raise FormatError(
                        "not a readable file. Check its permissions, and that a link "
                        "leads somewhere.",
                        file=path,
                    )
                return
            probe = Probe(Location(path))
            reader = _recognise(probe)
            if reader is None:
                is_other_format = probe.hdf5_names and self._format and not is_named
                if (is_expected or probe.is_hdf5) and not is_other_format:
                    raise FormatError(_why_unknown(probe), file=path)
            elif self._format in (None, reader.format):
                yield reader, path
            elif is_named:
                raise FormatError(
                    f"its format is {reader.format!r}, not {self._format!r}. Leave out `format`.",
                    file=path,
                )


def _recognise(probe: Probe) -> type[Reader] | None:
    return next((reader for reader in READERS if reader.recognises(probe)), None)


def _glob(pattern: str) -> list[str]:
    # The part that exists is a name, not a pattern, even if it has brackets.
    folder, rest = pattern, ""
    while folder and not os.path.isdir(folder) and folder != os.path.dirname(folder):
        folder, name = os.path.split(folder)
        rest = os.path.join(name, rest) if rest else name
    matches = glob.glob(os.path.join(glob.escape(folder), rest), recursive=True)
    existing = (match for match in matches if os.path.exists(match) or match != pattern)
    return sorted(existing, key=lambda match: [natural_key(part) for part in match.split(os.sep)])


def _why_missing(name: str) -> str:
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", name):
        return (
            f"{name} is a URL, and jaxtraj reads local files. Download it first (with "
            "`hf download`, `gcloud storage cp -r`, `aws s3 cp` or `curl -LO`) and pass that path."
        )
    if os.path.islink(name):
        return f"{name} is a symbolic link to {os.readlink(name)}, which does not exist."
    if glob.has_magic(name):
        return f"No file matches {name} (looked from {os.getcwd()})."
    message = f"No such file or folder: {os.path.abspath(os.path.expanduser(name))}."
    if re.fullmatch(r"[\w-]+/[\w.-]+", name) and not name.lower().endswith(_DATA_SUFFIXES):
        message += (
            " If this is a dataset on the Hugging Face Hub, download it first: "
            f"hf download {name} --repo-type dataset --local-dir {name}"
        )
    return message


def _why_unknown(probe: Probe) -> str:
    if cause := wrong_content(probe.head):
        return cause
    formats = listing(reader.format for reader in READERS)
    if not probe.is_hdf5:
        return (
            f"not a dataset file of a known format ({formats}); it begins with "
            f"{probe.head[:16]!r}. If it is an archive, unpack it. If it is one part of a "
            "dataset, pass the dataset's data file or folder."
        )
    if not probe.hdf5_names:
        return "this HDF5 file holds no episodes: it is empty. Record or download it again."
    return (
        f"an HDF5 file of an unknown layout. It holds "
        f"{listing(sorted(probe.hdf5_names, key=natural_key), 12)}; the known formats are "
        f"{formats}. Read it with h5py and pass the arrays to `jaxtraj.from_episodes`. To pass "
        "over it in a folder, give `format=`."
    )
