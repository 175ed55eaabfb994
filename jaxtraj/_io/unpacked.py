"""A file that is compressed as a whole cannot be read in place, so the cache gets a copy."""

from jaxtraj._base.errors import CacheError, FormatError, JaxtrajError, require
from jaxtraj._io.atomic import AtomicFile
from jaxtraj._io.disk_cache import UNPACKED, CacheEntry
from jaxtraj._io.files import File

_FREE_BYTES, _MAX_RATIO = 1 << 30, 200


def unpacked_zstd(file: File, extra: str) -> File:
    """The copy, which is made if there is none. `extra` is the one that brings the codec."""
    zstandard = require("zstandard", extra, "Unpacking a .zstd file")
    entry = CacheEntry.of([file], "(unpacked)", None)
    path, is_current = entry.folder / UNPACKED, entry.read() is not None
    if is_current and path.exists():
        return File(path)
    try:
        if not is_current:
            path.unlink(missing_ok=True)
            entry.write(b"unpacked")  # The entry tells whether the file is still the same.
        with file.stream() as packed, AtomicFile(entry.folder, f"{UNPACKED}.") as new:
            for block in zstandard.ZstdDecompressor().read_to_iter(packed):
                new.stream.write(block)
                if new.stream.tell() > _FREE_BYTES + _MAX_RATIO * file.size:
                    raise FormatError(
                        f"it unpacks to over {_MAX_RATIO} times its size. Unpack it yourself.",
                        file=file.path,
                    )
            new.publish(path.name)
    except zstandard.ZstdError as error:
        raise FormatError(f"it is damaged ({error}). Copy it again.", file=file.path) from None
    except JaxtrajError:
        raise
    except OSError as error:
        raise CacheError(
            f"Cannot unpack {file.path} in {entry.folder.parent}: {error}. Set JAXTRAJ_CACHE_DIR "
            "to another folder."
        ) from error
    return File(path)
