"""Which files make a bag, and the one pass over them."""

import functools
import re
from collections.abc import Callable, Sequence

from jaxtraj._base.errors import FormatError, shortened
from jaxtraj._base.paths import natural_key
from jaxtraj._base.progress import progress_bar
from jaxtraj._containers.bags.arrays import ZSTD_MAGIC, damaged, library
from jaxtraj._containers.bags.definitions import Definitions
from jaxtraj._containers.bags.scan import MCAP_MAGIC, ROS1_MAGIC, SQLITE_MAGIC, BagScan, ros1_span
from jaxtraj._formats.reader import Probe, ReadOptions
from jaxtraj._formats.rosbag.options import TopicSource
from jaxtraj._formats.rosbag.tracks import Track
from jaxtraj._io.locations import Location
from jaxtraj._io.unpacked import unpacked_zstd

_METADATA, _METADATA_KEY = "metadata.yaml", "rosbag2_bagfile_information"
_SUFFIX = r"\.(mcap|db3|bag)(\.zstd|\.active)?"
_MAX_METADATA_BYTES = 4 << 20
# As in ABC-130k, which has a folder for each episode.
_EPISODE, _LABELS = "episode.mcap", "annotation.mcap"
_ROS1_SPLIT = re.compile(r"(?P<stem>.*?)_?(\d{4}(-\d\d){5})?_(?P<n>\d+)\.bag")
_ONE_TRY = re.compile(r"(episode|\bep|_ep|demo|trial|traj|trajectory|rollout)$", re.IGNORECASE)
# In nanoseconds. Starting a recorder again takes longer than this gap.
_SPLIT_OVERLAP, _SPLIT_GAP = 20_000_000, 200_000_000


def is_bag(probe: Probe) -> bool:
    if not probe.is_folder:
        # By its name too, so that a damaged one is reported.
        is_named = re.search(rf"{_SUFFIX}$", probe.path) is not None
        is_database = probe.head.startswith(SQLITE_MAGIC) and probe.path.endswith(
            (".db", "sqlite3")
        )
        is_database = is_database and b"serialization_format" in probe.location.file().head(1 << 14)
        return is_named or is_database or probe.head.startswith((MCAP_MAGIC, ROS1_MAGIC))
    if not probe.location.can_list:
        return False
    return _has_metadata(probe.location) or bool(_split_files(probe.location))


def bag_name(location: Location) -> str:
    if location.name == _EPISODE:
        return location.parent.name
    return re.sub(rf"{_SUFFIX}$", "", location.name)


def companions_of(found: Sequence[Location]) -> dict[str, list[Location]]:
    """By a bag's first file: its labels, or the later files of a split ROS 1 bag.

    People number their recordings just as `rosbag record --split` numbers its files. So a file
    must also begin at the moment when the one before it ends.
    """
    companions: dict[str, list[Location]] = {}
    paths = {location.path for location in found}
    span = functools.cache(lambda own: ros1_span(own.file()))
    latest: dict[tuple[str, str, int], tuple[Location, Location]] = {}  # With its bag's first.
    for location in sorted(found, key=lambda own: natural_key(own.path)):
        if location.name == _LABELS and (episode := (location.parent / _EPISODE).path) in paths:
            companions[episode] = [location]
        if not (named := _ROS1_SPLIT.fullmatch(location.name)) or _ONE_TRY.search(named["stem"]):
            continue
        series, number, first = (location.parent.path, named["stem"]), int(named["n"]), location
        if before := latest.get((*series, number - 1)):
            ended, own = span(before[0]), span(location)
            if ended and own and -_SPLIT_OVERLAP < own[0] - ended[1] < _SPLIT_GAP:
                first = before[1]
                companions.setdefault(first.path, []).append(location)
        latest[*series, number] = location, first
    return companions


def _has_metadata(folder: Location) -> bool:
    file = (folder / _METADATA).find() if _METADATA in folder.names() else None
    return file is not None and _METADATA_KEY.encode() in file.head()


def _split_files(folder: Location) -> list[str]:
    """Those that the recorder of ROS 2 names after their folder."""
    pattern = rf"{re.escape(folder.name)}_\d+\.(mcap|db3)(\.zstd)?"
    names = sorted(
        (name for name in folder.names() if re.fullmatch(pattern, name)), key=natural_key
    )
    if not names or (folder / names[0]).kind() != "file":
        return []
    head = (folder / names[0]).file().head()
    if head.startswith(MCAP_MAGIC) and b"ros2" not in head[:32]:
        return []
    # A crash may come between compressing a file and removing it.
    copies = {f"{name}.zstd" for name in names}
    return [name for name in names if name not in copies]


def _members(location: Location, scan: BagScan) -> list[Location]:
    if not location.is_folder():
        return [location]
    if not _has_metadata(location):
        cause = f"it has no {_METADATA}, which `ros2 bag reindex` writes"
        scan.unfinished(location.path, cause)
        return [location / name for name in _split_files(location)]
    file, yaml = (location / _METADATA).file(), library("ruamel.yaml")
    try:
        if file.size > _MAX_METADATA_BYTES:
            raise ValueError("it is too large")
        described = yaml.YAML(typ="safe").load(bytes(file.read(0, file.size)))[_METADATA_KEY]
        # Old versions put the folder's name in front.
        names = [re.split(r"[/\\]", name)[-1] for name in described["relative_file_paths"]]
    except (yaml.YAMLError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise damaged(f"its {_METADATA} lists no files: {shortened(error, 100)}") from None
    members, present = [], location.names()
    for name in dict.fromkeys(names):
        spellings = (name, name.removesuffix(".zstd"), f"{name}.zstd")
        if not (found := next((own for own in spellings if own in present), None)):
            raise damaged(f"its file {name!r} is missing")
        members.append(location / found)
    return members


def scan_bag(
    location: Location,
    options: ReadOptions,
    definitions: Definitions,
    sources: Callable[[str], Sequence[TopicSource]],
    faults: dict[str, FormatError] | None = None,
) -> tuple[BagScan, dict[TopicSource, Track]]:
    """Follows the `sources` of each topic. With `faults`, a topic's error ends that topic alone."""
    scan, tracks = BagScan(options.skips), dict[TopicSource, Track]()
    members = [*_members(location, scan), *options.companions.get(location.path, ())]
    total = sum(member.file().size for member in members)
    listeners: dict[int, list[Track]] = {}

    def tracks_of(channel: int) -> list[Track]:
        own = dict.fromkeys(sources(scan.channels[channel].topic))
        return [tracks.setdefault(source, Track(source, scan, definitions)) for source in own]

    with progress_bar(options.progress, f"Scanning {location.name}", total, "B") as advance:
        for member in members:
            file, log = member.file(), None
            if scan.cut_off and not file.size:  # The crash came just after a split.
                continue
            if file.head().startswith(ZSTD_MAGIC):
                scan.files.append(file)
                file = unpacked_zstd(file, "rosbag")
            elif member.name.endswith(".db3"):
                log = (member.parent / f"{member.name}-wal").find()
            log = log if log and log.size else None
            for message in scan.messages(member.path, file, log, advance):
                if message[0] not in listeners:
                    listeners[message[0]] = tracks_of(message[0])
                for track in listeners[message[0]]:
                    try:
                        track.add(*message)
                    except FormatError as error:
                        if faults is None:
                            raise
                        faults.setdefault(track.source.topic, error)
                        listeners[message[0]] = []
    for channel in range(len(scan.channels)):  # Also those without a message.
        tracks_of(channel)
    return scan, tracks
