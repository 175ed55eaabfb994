"""Finding the datasets that a path, folder, glob or list names, and their format."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator

from jaxtraj._base.errors import FormatError, listing, printable
from jaxtraj._base.paths import natural_key
from jaxtraj._formats import FORMATS, READERS, STREAMING_READERS
from jaxtraj._formats.arrays.advice import conversion
from jaxtraj._formats.arrays.reader import ArraysReader
from jaxtraj._formats.reader import Probe, Reader
from jaxtraj._formats.rosbag.reader import RosbagReader
from jaxtraj._formats.saved.manifest import summary_file
from jaxtraj._formats.saved.reader import SavedReader, UnseenReader
from jaxtraj._formats.saved.unfinished import require_finished
from jaxtraj._io.faults import AccessError
from jaxtraj._io.locations import AccessLog, Location, is_clutter
from jaxtraj._io.metadata import wrong_content
from jaxtraj._io.remote.download import CachedRemoteFile
from jaxtraj._io.remote.files import concurrently
from jaxtraj._io.urls import is_url
from jaxtraj._load.request import Problems, Request

Found = tuple[type[Reader], Location]

# Inside a folder, a file with such a name that is not readable is reported, not passed over.
_DATA_SUFFIXES = (".h5", ".hdf5", ".hdf", ".zarr.zip")
_PICKLE_SUFFIXES = (".pkl", ".pickle", ".pt", ".pth")
# Where a look costs a request, files with these names are taken for what they say.
_OTHER_SUFFIXES = (
    ".mp4",
    ".gif",
    ".png",
    ".jpg",
    ".json",
    ".md",
    ".txt",
    ".parquet",
    ".pt",
    ".zip",
)


def discover(request: Request, problems: Problems, access_log: AccessLog) -> list[Found]:
    """Datasets of one format. A list keeps its order; folders and globs are in natural order."""
    names, search = request.paths, _Search(request.format, access_log)
    for name in names:
        if request.defers_looking and UnseenReader.suits(folder := access_log.locate(name)):
            search.known.append((UnseenReader, folder))
        else:
            search.under(name)
    found = search.known or search.plain
    for error, file, is_plain in search.errors:
        if search.known or not is_plain:
            problems.add(error, file)
    if search.known and search.plain and search.known[0][0].format == ArraysReader.format:
        raise FormatError(
            f"{listing(names)} holds both a dataset that jaxtraj saved, {search.known[0][1].path}, "
            f"and other files, such as {search.plain[0][1].path}. Load each, and join them with "
            "`jaxtraj.concat`."
        )
    if search.known and search.only_plain:
        raise search.only_plain[0]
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


def split_pattern(name: str, access_log: AccessLog) -> tuple[Location, str]:
    """The deepest folder of a path that exists, and the rest: nothing, a file's name or a glob.

    The part that exists is a name, not a pattern, even if it has brackets. A zip that the path
    names, or leads into, counts as a folder.
    """
    if name.startswith("~") and not Location(name, access_log).exists():
        name = os.path.expanduser(name)
    if access_log.remotes and name.lower().endswith(".zip"):
        folder, rest = _split(name, AccessLog(remotes=access_log.remotes))  # An index looks inside.
        for location in [folder / rest] if (folder / rest).exists() else folder.glob(rest):
            if _wraps_datasets(location):
                access_log.remotes.open_archive(location)
    return _split(name, access_log)


def _wraps_datasets(location: Location) -> bool:
    """Whether it is a zip to unpack. Some formats are read from a zip as it is."""
    if location.kind() != "file":
        return False
    probe = Probe(location)
    return probe.head.startswith(b"PK") and not any(reader.recognises(probe) for reader in READERS)


def _split(name: str, access_log: AccessLog) -> tuple[Location, str]:
    location = access_log.locate(name)
    if location.is_remote:
        return _split_remote(location)
    # A pattern that ends in a slash matches only folders.
    is_pattern = glob.has_magic(name) and not Location(name, access_log).exists()
    rest = ["."] if is_pattern and name.endswith(("/", os.sep)) else []
    folder = Location(name, access_log)
    while not folder.is_folder() and folder.name:
        name, last = os.path.split(name)
        if last:
            rest.insert(0, last)
        folder = Location(name, access_log)
    return folder, "/".join(rest)


def _split_remote(location: Location) -> tuple[Location, str]:
    """Never asks about a folder above the path, since that would list all that is under it."""
    if not location.can_list and location.kind() != "file":
        for reader in STREAMING_READERS:
            reader.look_for(location)
        location.require_open()
    rest: list[str] = []
    if not location.is_folder():
        is_pattern = location.can_list and not location.exists()
        while location.parent.path != location.path and (
            not rest or (is_pattern and glob.has_magic(location.path))
        ):
            location, rest = location.parent, [location.name, *rest]
    return location, "/".join(rest)


class _Search:
    """Finds the datasets of the known formats, and apart from them, files of plain arrays.

    Those count only where there is nothing else, so that they never change what a folder of a
    known format gives. Until that is settled, errors wait.

    Attributes:
        known: Datasets that a reader recognises.
        plain: HDF5 and `.npz` files that none does, or all of them under `format="arrays"`.
        errors: Each with its file, and whether it is void if the plain files are loaded.
        only_plain: An error for each path that has only those, in case they are not.
    """

    def __init__(self, format: str | None, access_log: AccessLog) -> None:
        self._format = format
        self._access_log = access_log
        self._takes_plain = format in (None, ArraysReader.format)
        self._misnamed: dict[str, bool] = {}
        self.known: list[Found] = []
        self.plain: list[Found] = []
        self.errors: list[tuple[FormatError, str, bool]] = []
        self.only_plain: list[FormatError] = []

    def under(self, name: str) -> None:
        """Adds what one of the user's paths holds, or raises if that is nothing."""
        folder, rest = split_pattern(name, self._access_log)
        is_file = bool(rest) and (folder / rest).exists()
        if self._access_log.remotes and (is_file or not rest or glob.has_magic(rest)):
            self._access_log.remotes.note_loaded(folder / rest if is_file else folder)
        if is_file:
            self._file(folder / rest, is_named=True)
            return
        matches = [] if rest else [folder]
        if glob.has_magic(rest):
            matches = folder.glob(rest)
        if not matches or (not matches[0].exists() and folder.is_remote):
            raise FileNotFoundError(printable(_why_missing(name, folder)))
        before, plain_before = len(self.known) + len(self.errors), len(self.plain)
        known_before = len(self.known)
        visited: dict[str, Location] = {}
        if rest.lower().endswith(".zip"):
            matches = [match.locate(match.path) for match in matches]
        _read_heads(matches)
        for match in matches:
            self._walk(match, match.resolved().path, visited)
        # Bags often lie beside what was converted from them. Then they load only when asked for.
        others = [own for own in self.known[known_before:] if own[0] is not RosbagReader]
        if self._format is None and (others or len(self.plain) > plain_before):
            self.known[known_before:] = others
        if len(self.known) + len(self.errors) > before:
            return
        members = [match.path for match in matches] if rest else folder.names()
        formats = [self._format] if self._format else FORMATS
        message = (
            f"found no dataset among {listing(members)}. Looked for {listing(formats)}. For "
            "data of another kind, see `jaxtraj.from_episodes`."
        )
        if len(self.plain) > plain_before:
            self.only_plain.append(FormatError(message, file=name))
            return
        # A pickle may be the episodes, or only a cache or a checkpoint beside them.
        pickles = (own.path for own in visited.values() if own.path.endswith(_PICKLE_SUFFIXES))
        if path := next(pickles, None):
            message += f" If the episodes are in {path}: {_why_no_pickle(path)}"
        raise FormatError(message, file=name)

    def _walk(self, location: Location, real: str, visited: dict[str, Location]) -> None:
        if real in visited:  # A link would double its episodes.
            return
        visited[real] = location
        try:
            is_folder = location.is_folder()
        except AccessError:  # A link into a closed folder.
            is_folder = False
        if not is_folder:
            self._file(location, is_named=False)
            return
        path = location.path
        with self._guard(path):
            if not location.is_readable():
                raise FormatError("not a readable folder. Check its permissions.", file=path)
            require_finished(location)
            if location.is_remote and summary_file(0) not in location.names():
                _read_heads([location / name for name in location.names()])
            if reader := _recognise(Probe(location)):
                if self._format in (None, reader.format):
                    self.known.append((reader, location))
                return
            for name in location.names():
                if not is_clutter(name):
                    child = location / name
                    is_link = child.link_target() is not None
                    own = child.resolved().path if is_link else os.path.join(real, name)
                    self._walk(child, own, visited)

    def _file(self, location: Location, is_named: bool) -> None:
        """Sorts one file into `known`, `plain` or `errors`, or passes over it.

        A folder holds all sorts of files, so one that is no dataset is not an error. But a damaged
        dataset must not vanish silently. So a file is expected to be one if the user named it, or
        if its suffix says so, and only such a file, or one that is HDF5, is reported.
        """
        path = location.path
        if not is_named and path.lower().endswith(".npz") and not self._is_misnamed(location):
            if self._takes_plain:
                self.plain.append((ArraysReader, location))
            return
        is_expected = is_named or path.lower().endswith((*_DATA_SUFFIXES, ".npz"))
        if location.is_remote and not is_expected and path.lower().endswith(_OTHER_SUFFIXES):
            return
        with self._guard(path):
            if not location.is_readable():
                if is_expected:
                    raise FormatError(
                        "not a readable file. Check its permissions, and that a link leads "
                        "somewhere.",
                        file=path,
                    )
                return
            probe = Probe(location)
            is_forced = self._format == ArraysReader.format and not SavedReader.recognises(probe)
            if is_forced and (probe.is_hdf5 or (is_named and ArraysReader.recognises(probe))):
                self.plain.append((ArraysReader, location))
                return
            reader = _recognise(probe)
            if reader is None:
                self._unknown(probe, is_named, is_expected)
            elif self._format in (None, reader.format):
                self.known.append((reader, location))
            elif is_named:
                raise FormatError(
                    f"its format is {reader.format!r}, not {self._format!r}. Leave out `format`.",
                    file=path,
                )

    def _unknown(self, probe: Probe, is_named: bool, is_expected: bool) -> None:
        """For a file that no reader of a known format takes."""
        if not (is_expected or probe.is_hdf5):
            probe.location.pass_over()
            return
        if probe.hdf5_names and self._format and not is_named:
            return  # `format=` asks for another kind.
        is_plain = self._takes_plain and _holds_arrays(probe)
        if is_plain:
            self.plain.append((ArraysReader, probe.location))
        error = FormatError(_why_unknown(probe), file=probe.path)
        self.errors.append((error, probe.path, is_plain))

    def _is_misnamed(self, location: Location) -> bool:
        """Whether an `.npz` is HDF5. There may be thousands, so a folder's first speaks for all."""
        folder = os.path.dirname(location.path)
        if folder not in self._misnamed:
            self._misnamed[folder] = False
            with contextlib.suppress(FormatError):
                if not location.is_remote and location.is_readable():
                    probe = Probe(location)
                    self._misnamed[folder] = not probe.head.startswith(b"PK") and probe.is_hdf5
        return self._misnamed[folder]

    @contextlib.contextmanager
    def _guard(self, path: str) -> Iterator[None]:
        try:
            yield
        except FormatError as error:
            self.errors.append((error, path, False))


def _read_heads(locations: list[Location]) -> None:
    """All at once, for the many files that will be probed one by one. What is read is kept."""
    wanted = (own for own in locations if is_url(own.path) and own.path.endswith(_DATA_SUFFIXES))
    found = (own.find() for own in wanted)
    files = [file for file in found if isinstance(file, CachedRemoteFile) and file.is_remote]
    concurrently(lambda file: file.head(), files)


def _holds_arrays(probe: Probe) -> bool:
    return bool(probe.hdf5_names) if probe.is_hdf5 else ArraysReader.recognises(probe)


def _recognise(probe: Probe) -> type[Reader] | None:
    known = (reader for reader in READERS if reader is not ArraysReader)
    return next((reader for reader in known if reader.recognises(probe)), None)


def _why_missing(name: str, folder: Location) -> str:
    if not folder.can_list:
        return (
            f"No file at {name}, and no LeRobot, RLDS or saved dataset under it. A web server "
            "cannot list folders, so give the address of each file, or of a zip."
        )
    if folder.is_remote:
        return f"No such file or folder: {name}."
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", name):
        return f"{name} is a URL that has lost a slash. Pass it as a string, not as a `Path`."
    if target := Location(name).link_target():
        return f"{name} is a symbolic link to {target}, which does not exist."
    if glob.has_magic(name):
        return f"No file matches {name} (looked from {os.getcwd()})."
    message = f"No such file or folder: {os.path.abspath(os.path.expanduser(name))}."
    if re.fullmatch(r"[\w-]+/[\w.-]+", name) and not name.lower().endswith(_DATA_SUFFIXES):
        message += f" For the dataset of that name on the Hugging Face hub: hf://datasets/{name}"
    return message


def _why_unknown(probe: Probe) -> str:
    if cause := wrong_content(probe.head):
        return cause
    if _is_pickle(probe):
        return _why_no_pickle(probe.path)
    formats = listing(FORMATS)
    if not probe.is_hdf5 and ArraysReader.recognises(probe):
        return "an .npz file, which loads only apart from other formats, as 'arrays'."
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
        f"{formats}. Load it by itself, as 'arrays', or pass its arrays to "
        "`jaxtraj.from_episodes`. To pass over it in a folder, give `format=`."
    )


def _is_pickle(probe: Probe) -> bool:
    holds_objects = probe.head.startswith(b"\x93NUMPY") and b"'|O'" in probe.head
    has_protocol = re.match(rb"\x80[\x02-\x05]", probe.head) is not None
    return not probe.is_hdf5 and (
        holds_objects or has_protocol or probe.path.endswith(_PICKLE_SUFFIXES)
    )


def _why_no_pickle(path: str) -> str:
    return f"this is a pickle, and jaxtraj never unpickles. {conversion(path)}"
