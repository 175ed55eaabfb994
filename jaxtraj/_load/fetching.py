"""Which files of a remote dataset or a zip are fetched whole, and when: the same for all formats.

Listing and choosing read by ranges. After that, the files behind the chosen leaves of the chosen
episodes are downloaded. Ranges are slow, so a file that is sure to be among those comes at once.
"""

import itertools
from collections.abc import Iterable, Sequence

from jaxtraj._formats.reader import Entry, Reader
from jaxtraj._io.locations import Location
from jaxtraj._io.remote.download import download
from jaxtraj._io.remote.remotes import CannotStream
from jaxtraj._io.urls import is_url
from jaxtraj._load.discover import Found
from jaxtraj._load.request import Request

# A batch of any other would take a request for each row.
_STREAMED = ("rlds", "lerobot")


def fetch_datasets(request: Request, found: Sequence[Found]) -> None:
    """Before listing: datasets that are one file each, if each will give an episode."""
    for reader, location in found if request.has_urls and not request.downloads else ():
        if is_url(location.path) and reader.format not in _STREAMED:
            raise CannotStream(f"{location.path} has the format {reader.format!r}")
    is_choosy = request.split or request.limit or request.where or request.success_only
    if request.fetches_files and (len(found) == 1 or not is_choosy):
        _download(request, (location for _, location in found))


def fetch_episodes(request: Request, candidates: Iterable[tuple[Reader, Entry]]) -> None:
    """Before describing: the files of the episodes in the split, if no more is asked of those."""
    if request.fetches_files and not (request.where or request.success_only):
        chosen = {e.file: reader for reader, e in itertools.islice(candidates, request.limit)}
        _download(request, (reader.location.locate(file) for file, reader in chosen.items()))


def _download(request: Request, locations: Iterable[Location]) -> None:
    files = (location.find() for location in locations if location.is_remote)
    download(filter(None, files), request.progress)
