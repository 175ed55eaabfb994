"""Finding the datasets that a path, folder, glob or list names, and their format."""

import glob
import os
import re
from collections.abc import Iterator

from jaxtraj._base.errors import FormatError, listing, printable
from jaxtraj._base.paths import natural_key
from jaxtraj._formats import READERS
from jaxtraj._formats.reader import Probe, Reader
from jaxtraj._io.faults import AccessError
from jaxtraj._io.journal import Journal
from jaxtraj._io.locations import Location
from jaxtraj._io.metadata import wrong_content
from jaxtraj._load.problems import Problems

Found = tuple[type[Reader], Location]

# Inside a folder, a file with such a name that is not readable is reported, not passed over.
_DATA_SUFFIXES = (".h5", ".hdf5", ".hdf", ".zarr.zip")
_CLUTTER = ("__MACOSX", "__pycache__", "lost+found", "System Volume Information", "$RECYCLE.BIN")


def discover(
    names: list[str], format: str | None, problems: Problems, journal: Journal
) -> list[Found]:
    """Datasets of one format. A list keeps its order; folders and globs are in natural order."""
    search = _Search(format, problems, journal)
    found = [dataset for name in names for dataset in search.under(name)]
    problems.require_survivors(len(found))
    examples = {reader.format: location.path for reader, location in reversed(found)}
    if len(examples) > 1:
        lines = "".join(f"\n  {name}: {file}" for name, file in examples.items())
        raise FormatError(
            f"{listing(names)} holds datasets of {len(examples)} formats, such as:{lines}\n"
            "Choose one with `format=`, a glob or a list of files. To train on several, load "
            "each and join them with `jaxtraj.concat`."
        )
    return found


def split_pattern(name: str, journal: Journal | None = None) -> tuple[Location, str]:
    """The deepest folder of a path that exists, and the rest: nothing, a file's name or a glob.

    The part that exists is a name, not a pattern, even if it has brackets.
    """
    if name.startswith("~") and not Location(name, journal).exists():
        name = os.path.expanduser(name)
    # A pattern that ends in a slash matches only folders.
    is_pattern = glob.has_magic(name) and not Location(name, journal).exists()
    rest = ["."] if is_pattern and name.endswith(("/", os.sep)) else []
    while not (folder := Location(name, journal)).is_folder() and folder.name:
        name, last = os.path.split(name)
        rest[:0] = [last] if last else []
    return folder, "/".join(rest)


class _Search:
    def __init__(self, format: str | None, problems: Problems, journal: Journal) -> None:
        self._format = format
        self._problems = problems
        self._journal = journal

    def under(self, name: str) -> list[Found]:
        folder, rest = split_pattern(name, self._journal)
        if rest and (folder / rest).exists():
            return list(self._file(folder / rest, is_named=True))
        matches = [folder] if not rest else folder.glob(rest) if glob.has_magic(rest) else []
        if not matches:
            raise FileNotFoundError(printable(_why_missing(name)))
        skipped_before = len(self._problems.skipped)
        visited: set[str] = set()
        found = [dataset for match in matches for dataset in self._walk(match, visited)]
        if not found and len(self._problems.skipped) == skipped_before:
            members = [match.path for match in matches] if rest else folder.names()
            formats = [self._format] if self._format else [r.format for r in READERS]
            raise FormatError(
                f"found no dataset among {listing(members)}. Looked for {listing(formats)}. For "
                "data of another kind, see `jaxtraj.from_episodes`.",
                file=name,
            )
        return found

    def _walk(self, location: Location, visited: set[str]) -> Iterator[Found]:
        try:
            real, is_folder = location.resolved().path, location.is_folder()
        except AccessError:  # A link into a closed folder.
            real, is_folder = location.path, False
        if real in visited:  # A link would double its episodes.
            return
        visited.add(real)
        if not is_folder:
            yield from self._file(location, is_named=False)
            return
        with self._problems.guard(path := location.path):
            if not location.is_readable():
                raise FormatError("not a readable folder. Check its permissions.", file=path)
            if reader := _recognise(Probe(location)):
                if self._format in (None, reader.format):
                    yield reader, location
                return
            for name in location.names():
                if not name.startswith(".") and name not in _CLUTTER:
                    yield from self._walk(location / name, visited)

    def _file(self, location: Location, is_named: bool) -> Iterator[Found]:
        path = location.path
        is_expected = is_named or path.lower().endswith(_DATA_SUFFIXES)
        with self._problems.guard(path):
            if not location.is_readable():
                if is_expected:
                    raise FormatError(
                        "not a readable file. Check its permissions, and that a link leads "
                        "somewhere.",
                        file=path,
                    )
                return
            probe = Probe(location)
            reader = _recognise(probe)
            if reader is None:
                is_other_format = probe.hdf5_names and self._format and not is_named
                if (is_expected or probe.is_hdf5) and not is_other_format:
                    raise FormatError(_why_unknown(probe), file=path)
                if not is_expected and not probe.is_hdf5:
                    location.pass_over()
            elif self._format in (None, reader.format):
                yield reader, location
            elif is_named:
                raise FormatError(
                    f"its format is {reader.format!r}, not {self._format!r}. Leave out `format`.",
                    file=path,
                )


def _recognise(probe: Probe) -> type[Reader] | None:
    return next((reader for reader in READERS if reader.recognises(probe)), None)


def _why_missing(name: str) -> str:
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", name):
        return (
            f"{name} is a URL, and jaxtraj reads local files. Download it first (with "
            "`hf download`, `gcloud storage cp -r`, `aws s3 cp` or `curl -LO`) and pass that path."
        )
    if target := Location(name).link_target():
        return f"{name} is a symbolic link to {target}, which does not exist."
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
