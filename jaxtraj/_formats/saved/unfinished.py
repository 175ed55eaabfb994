"""The folder that a `save` keeps in its dataset, of either format, until that is whole.

It has the job's description, and a *part* for each task that is done.
"""

import dataclasses
import json
import re
from collections.abc import Iterable, Sequence

from jaxtraj._base.errors import FormatError, counted
from jaxtraj._formats.saved.manifest import MALFORMED, MANIFEST
from jaxtraj._io.locations import Location

WORK = "jaxtraj.unfinished"
JOB = f"{WORK}/job.json"
# In each format, what is written last.
LAST_FILES = (MANIFEST, "meta/info.json")
# In a bucket, the dataset that is to replace the one around it.
STAGE = f"{WORK}/new"
PART = re.compile(rf"{re.escape(WORK)}/[0-9]{{6,}}\.[0-9a-f]+\.part")

_VERSION = 1
_MOST_SHOWN = 6


def part_file(digest: str, task: int) -> str:
    """It is named for its job, so that a late one of another job is never taken for it."""
    return f"{WORK}/{task:06}.{digest[:12]}.part"


@dataclasses.dataclass(frozen=True)
class JobFile:
    """The content of `JOB`.

    Attributes:
        digest: Of the data, the options and the tasks.
        edges: Task n has the episodes from `edges[n]` up to `edges[n + 1]`.
    """

    digest: str
    edges: Sequence[int]
    version: int = _VERSION

    def encode(self) -> bytes:
        return json.dumps(vars(self)).encode()

    @classmethod
    def decode(cls, data: bytes | bytearray, folder: str) -> "JobFile":
        try:
            job = cls(**json.loads(data))
            return dataclasses.replace(job, edges=list(map(int, job.edges)))
        except MALFORMED:
            raise FormatError(
                f"it is an unfinished dataset, and its {JOB} is damaged or of another release. "
                "Save it again, with overwrite=True.",
                file=folder,
            ) from None

    def missing(self, names: Iterable[str]) -> list[int]:
        """The tasks whose parts are not among these files."""
        done = set(names)
        return [n for n in range(len(self.edges) - 1) if part_file(self.digest, n) not in done]


def require_finished(folder: Location) -> None:
    file = (folder / JOB).find() if folder.can_list else None
    if file is None or any((folder / name).exists() for name in LAST_FILES):
        return
    job = JobFile.decode(file.read(0, file.size), folder.path)
    missing = job.missing(f"{WORK}/{name}" for name in (folder / WORK).names())
    cause = "its manifest is missing"
    if missing:
        runs: list[list[int]] = []
        for task in missing:
            if not runs or runs[-1][1] != job.edges[task]:
                runs.append([job.edges[task], 0])
            runs[-1][1] = job.edges[task + 1]
        shown = [str(a) if b == a + 1 else f"{a} to {b - 1}" for a, b in runs[:_MOST_SHOWN]]
        cause = (
            f"it lacks {sum(b - a for a, b in runs):,} of {counted(job.edges[-1], 'episode')} "
            f"({', '.join(shown)}{', ...' if len(runs) > _MOST_SHOWN else ''})"
        )
    raise FormatError(
        f"saving is not finished: {cause}. Wait for it, or run it again with resume=True or "
        "--resume.",
        file=folder.path,
    )
