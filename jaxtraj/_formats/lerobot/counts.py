"""Whether the list of episodes agrees with the count and the splits in `meta/info.json`."""

import itertools
import re
from collections.abc import Sequence

from jaxtraj._base.errors import FormatError, listing, warn
from jaxtraj._base.loose_values import as_int
from jaxtraj._formats.lerobot.layout import Layout
from jaxtraj._formats.lerobot.listing import Listed
from jaxtraj._formats.lerobot.table import Tables
from jaxtraj._io.locations import MissingFile

_MAX_LOOK_UPS = 1000
_REMEDY = "Download `meta` again, or load the listed episodes with on_error='skip'."


def reconciled(
    layout: Layout, tables: Tables, episodes: list[Listed]
) -> tuple[list[Listed], dict[str, FormatError]]:
    """The episodes, and by name, the parts of the list that are missing.

    An episode that has data but no record is among them, with its `problem`. Surplus records with
    no data are dropped. A count that is merely stale is a warning.
    """
    total = as_int(layout.info.get("total_episodes"))
    if total is None or total == len(episodes) or not episodes:
        return episodes, {}
    counts = f"`meta` lists {len(episodes)} episodes, but meta/info.json counts {total}"
    if total > len(episodes):
        if numbers := _unlisted(layout, tables, episodes, total):
            unlisted = [Listed(number, {}, layout.info_file) for number in numbers]
            for episode in unlisted:
                episode.problem = FormatError(f"has data, but no record: {counts}. {_REMEDY}")
            return [*episodes, *unlisted], {}
        if name := _missing_part(layout):
            return episodes, {name: MissingFile(f"this file is missing: {counts}. {_REMEDY}")}
    absent = {e.number for e in episodes if e.number >= total and not _has_rows(tables, e)}
    outcome = f"Left out {listing(sorted(absent))}, with no data." if absent else ""
    warn(f"{layout.root.path}: {counts}. {outcome or 'Going on with those that are listed.'}")
    return [episode for episode in episodes if episode.number not in absent], {}


def splits_by_number(layout: Layout, episodes: Sequence[Listed]) -> dict[str, range | None]:
    """`layout.splits` as ranges of `episode_index`.

    Writers put `"0:COUNT"` whatever the episodes' numbers are. So where these have gaps and reach
    beyond COUNT, ranges that end at COUNT are places in the list.
    """
    numbers = sorted(episode.number for episode in episodes)
    ranges = [own for own in layout.splits.values() if own is not None]
    count = max((own.stop for own in ranges), default=0)
    if not numbers or numbers[-1] < max(count, len(numbers)):
        return layout.splits
    is_counted = count == as_int(layout.info.get("total_episodes"))

    def by_number(places: range | None) -> range | None:
        if places == range(count) and (is_counted or count == len(numbers)):
            return range(numbers[-1] + 1)
        if places and count == len(numbers):
            return range(numbers[places[0]], numbers[places[-1]] + 1)
        return places

    return {name: by_number(places) for name, places in layout.splits.items()}


def _has_rows(tables: Tables, episode: Listed) -> bool:
    try:
        return bool(tables.locate(episode, [])[1])
    except FormatError as error:
        return not isinstance(error, MissingFile)


def _unlisted(layout: Layout, tables: Tables, episodes: Sequence[Listed], total: int) -> list[int]:
    """The numbers of the episodes that have rows and no record."""
    listed = {episode.number for episode in episodes}
    if layout.is_packed:
        return sorted(n for n in map(as_int, tables.holders) if n is not None and n not in listed)
    # The numbers may have gaps, which only a listing shows. A web server gives none.
    pattern = re.sub(r"\{.*?\}", "*", layout.info["data_path"])
    digits = (re.findall(r"[0-9]{1,18}", table.name) for table in layout.root.glob(pattern))
    guesses = {int(own[-1]) for own in digits if own} - listed
    guesses |= {*itertools.islice((n for n in range(total) if n not in listed), _MAX_LOOK_UPS)}
    names = {number: layout.name_of(number, {}) for number in sorted(guesses)}
    layout.root.look_up(names.values())
    return [number for number, name in names.items() if (layout.root / name).exists()]


def _missing_part(layout: Layout) -> str | None:
    """The first file that the numbering of the list's other files shows to be missing."""
    names = layout.parquet_names("meta/episodes") if layout.is_packed else []
    chunk = file = 0
    for name in names:
        match = re.search(r"/chunk-([0-9]+)/file-([0-9]+)\.parquet$", name)
        if match is None:
            return None
        if file and int(match[1]) != chunk:
            chunk, file = chunk + 1, 0
        if (int(match[1]), int(match[2])) != (chunk, file):
            return f"meta/episodes/chunk-{chunk:03}/file-{file:03}.parquet"
        file += 1
    return None
