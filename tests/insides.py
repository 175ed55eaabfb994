"""The private names that tests of behaviour need, so that a move in the package changes one file.

A test sets a limit to reach, on a few rows, the code that large data reaches. It watches reads to
show that something is not read, which no result can show. Unit tests of a parser import it.
"""

from jaxtraj._arrays.streamed import StreamedArray
from jaxtraj._arrays.views import MemoryArray
from jaxtraj._base.lru import LRU_CACHE

# Those that end in `free_memory`, and `download_free_bytes` and `default_threads`, are functions.
LIMITS = {
    "always_fits_bytes": "_base.memory._ALWAYS_FITS",
    "free_memory": "_base.memory.available_memory",
    "lookup_table_entries": "_base.segments._MAX_TABLE",
    "thread_idle_seconds": "_base.threads._IDLE_SECONDS",
    "default_threads": "_base.threads.default_threads",
    "retry_pauses": "_io.faults.PAUSES",
    "retry_wait_seconds": "_io.faults.MAX_WAIT_SECONDS",
    "system_read_bytes": "_io.files._MAX_READ_BYTES",
    "fingerprint_opaque_bytes": "_io.fingerprint.MAX_OPAQUE_BYTES",
    "unzip_free_bytes": "_io.remote.archives.FREE_BYTES",
    "download_part_bytes": "_io.remote.download.PART_BYTES",
    "download_free_bytes": "_io.remote.download.free_bytes",
    "stall_seconds": "_io.remote.store.STALL_SECONDS",
    "append_block_bytes": "_arrays.fill._MAX_BLOCK_BYTES",
    "resize_least_factor": "_arrays.bilinear._LEAST_FACTOR",
    "always_verified_bytes": "_arrays.streamed._ALWAYS_VERIFIED_BYTES",
    "stretch_rows": "_arrays.streamed._STRETCH_ROWS",
    "fill_block_bytes": "_arrays.fill._PIECE_BYTES",
    "arrow_block_bytes": "_containers.arrow.arrays.BLOCK_BYTES",
    "arrow_block_strings": "_containers.arrow.arrays.BLOCK_STRINGS",
    "parquet_read_bytes": "_containers.arrow.pages._READ_BYTES",
    "arrow_small_file_bytes": "_containers.arrow.table.SMALL_FILE_BYTES",
    "npz_checkpoint_bytes": "_containers.npz._CHECKPOINT_BYTES",
    "idle_decoders": "_containers.video.decoder.MAX_IDLE_DECODERS",
    "zarr_search_distance": "_containers.zarr.hierarchy._MAX_DISTANCE",
    "saved_listed_episodes": "_formats.saved.reader.LISTING_PAGE",
    "saved_asked_episodes": "_formats.saved.reader.MAX_IN_FLIGHT",
    "lerobot_always_opened": "_formats.lerobot.reader._ALWAYS_OPENED",
    "episodes_free_memory": "_episodes.episodes.available_memory",
    "load_checked_bytes": "_load.storage.CHECKED_BYTES",
    "device_free_memory": "_devices.device_source.available_memory",
    "damage_warnings": "_batches.damage._MOST_WARNINGS",
    "kept_free_memory": "_arrays.kept_rows.available_memory",
    "decoding_task_bytes": "_batches.look_ahead._TASK_BYTES",
    "fresh_memory_seconds": "_arrays.kept_rows._FRESH_SECONDS",
    "prefetch_bytes": "_batches.prefetch.PREFETCH_BYTES",
    "stats_block_bytes": "_stats.reading._BLOCK_BYTES",
    "stats_task_blocks": "_stats.stats._TASK_BLOCKS",
    "stats_large_buffer_bytes": "_stats.accumulators._LARGE_BUFFER_BYTES",
    "stats_exact_bytes": "_stats.stats._EXACT_BYTES",
    "precomputed_bytes": "_normalize.precomputed._MOST_BYTES",
    "save_array_block_bytes": "_write.arrays.BLOCK_BYTES",
    "summary_bytes": "_write.arrays.SUMMARY_BYTES",
    "save_block_bytes": "_write.episodes.BLOCK_BYTES",
    "export_episodes_per_list": "_write.lerobot.manifest.EPISODES_PER_LIST",
    "export_files_per_chunk": "_write.lerobot.manifest.FILES_PER_CHUNK",
    "export_meta_columns": "_write.lerobot.meta._MAX_COLUMNS",
    "export_sorted_bytes": "_write.lerobot.statistics.MAX_SORTED_BYTES",
    "export_dims_at_a_time": "_write.lerobot.statistics._DIMS_AT_A_TIME",
    "export_values_at_a_time": "_write.lerobot.statistics._VALUES_AT_A_TIME",
    "export_block_bytes": "_write.lerobot.steps.BLOCK_BYTES",
}


def set_limits(patch, **values):
    for name, value in values.items():
        patch.setattr(f"jaxtraj.{LIMITS[name]}", value)


def watch_reads(patch, act, place="files"):
    """Calls `act(array, rows)` before each read of a leaf that is in "files", or in "memory"."""
    kind = {"files": StreamedArray, "memory": MemoryArray}[place]
    read = kind.read

    def watched(array, rows, *arguments, **options):
        act(array, rows)
        return read(array, rows, *arguments, **options)

    patch.setattr(kind, "read", watched)


def forget_cached():
    """Drops the tables and chunks that this process has kept from earlier reads."""
    LRU_CACHE.reset()


def kept_rows(iterator):
    """The decoded rows that wait for its coming batches."""
    rows = iterator._running()._look_ahead._kept.rows.copy().values()
    return [row.values for row in rows if row.values is not None]
