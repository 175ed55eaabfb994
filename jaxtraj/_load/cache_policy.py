"""Where each column is kept: one mechanism for every format."""

from collections.abc import Callable, Sequence

from jaxtraj._base.errors import MemoryLimitError, listing, warn
from jaxtraj._base.memory import available_memory, format_bytes, require_memory
from jaxtraj._base.progress import Advance, progress_bar
from jaxtraj._columns.cached import entry_of, onto_disk, raise_known_damage
from jaxtraj._columns.column import Column
from jaxtraj._columns.fill import into_memory, prepare_streaming
from jaxtraj._columns.streamed import StreamedColumn
from jaxtraj._episodes.episodes import Episodes, leaves_of, with_storage
from jaxtraj._io.cache_folder import cache_folder, require_room

MODES = ("auto", "all", "low_dim", "disk", "none", None)

_Keeper = Callable[[StreamedColumn, Advance, bool], Column]
# For each mode, what becomes of small and of large columns.
_KEEPERS: dict[str, tuple[_Keeper, _Keeper]] = {
    "all": (into_memory, into_memory),
    "low_dim": (into_memory, prepare_streaming),
    "disk": (into_memory, onto_disk),
    "none": (prepare_streaming, prepare_streaming),
}


def automatic_mode(episodes: Episodes, max_memory: int | None) -> str:
    """The mode that `"auto"` takes for episodes whose columns are all still streamed."""
    columns = _streamed_columns(episodes)
    room = available_memory()
    if _nbytes(columns) <= (room // 2 if max_memory is None else min(max_memory, room)):
        return "all"
    large = [column for column in columns if column.is_large]
    return "disk" if large and all(entry_of(column).find() for column in large) else "low_dim"


def apply_cache(
    episodes: Episodes,
    mode: str,
    max_memory: int | None,
    progress: bool | None,
    find_all: bool,
    verify: Callable[[], None] | None,
) -> Episodes:
    """The same episodes with their columns kept as `mode` says.

    `find_all` makes unreadable data raise `UnreadableEpisodes`, which lists a column's bad ones.
    `verify` is called once the sizes are known to fit, before any column is read.
    """
    columns = _streamed_columns(episodes)
    for column in columns:
        if find_all and column.is_large and mode in ("auto", "disk"):
            raise_known_damage(column)
    taken = automatic_mode(episodes, max_memory) if mode == "auto" else mode
    keepers = {column: _KEEPERS[taken][column.is_large] for column in columns}
    in_memory = [column for column in columns if keepers[column] is into_memory]
    _require_fit(in_memory, taken, max_memory)
    to_build = [c for c in columns if keepers[c] is onto_disk and not entry_of(c).find()]
    if to_build:
        require_room((entry_of(column), column.nbytes) for column in to_build)
    if verify is None:
        keepers = {c: keep for c, keep in keepers.items() if keep is not prepare_streaming}
    else:
        verify()

    label = "Caching" if to_build else "Loading"
    with progress_bar(progress, label, _nbytes(columns), "B") as advance:
        kept: dict[Column, Column] = {c: keep(c, advance, find_all) for c, keep in keepers.items()}
    if mode == "auto" and taken == "low_dim":
        _warn_of_decoding([column for column in columns if column.is_large])
    if mode == "none":
        warn(
            "cache='none' reads every leaf from the files for each batch, which is slow. "
            "cache='low_dim' keeps the small leaves in RAM."
        )
    return with_storage(episodes, kept, taken)


def _streamed_columns(episodes: Episodes) -> list[StreamedColumn]:
    columns = dict.fromkeys(leaf.column for leaf in leaves_of(episodes).values())
    return [column for column in columns if isinstance(column, StreamedColumn)]


def _nbytes(columns: Sequence[Column]) -> int:
    return sum(column.nbytes for column in columns)


def _require_fit(columns: Sequence[StreamedColumn], mode: str, max_memory: int | None) -> None:
    if not columns:
        return
    largest = sorted(columns, key=lambda column: -column.nbytes)[:4]
    sizes = ", ".join(f"{column.key!r} {format_bytes(column.nbytes)}" for column in largest)
    what = f"{columns[0].owners[0][0]}: cache={mode!r}"
    others = "cache='disk' or 'low_dim'" if largest[0].is_large else "cache='none'"
    remedy = f"The largest keys: {sizes}. Use {others}, or load less with `keys` or `limit`."
    if mode == "all" and max_memory is not None and _nbytes(columns) > max_memory:
        raise MemoryLimitError(
            f"{what} needs {format_bytes(_nbytes(columns))}, but `max_memory` is "
            f"{format_bytes(max_memory)}. {remedy}"
        )
    require_memory(_nbytes(columns), what, remedy)


def _warn_of_decoding(large: Sequence[StreamedColumn]) -> None:
    if decoded := [column.key for column in large if column.needs_decoding]:
        warn(
            f"The dataset does not fit the memory budget, so {listing(decoded)} will be decoded "
            f"for every batch. cache='disk' decodes once, into {format_bytes(_nbytes(large))} "
            f"in {cache_folder()}. cache='low_dim' streams without this warning."
        )
