"""Cloud Storage, S3, and whatever else fsspec knows. Listing and signing are the clients' work.

Their retries are switched off, since they would run within each of the tries of `Store.ask`.
"""

import abc
import base64
import contextlib
import functools
import inspect
import os
import tempfile
import uuid
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from jaxtraj._base.digest import digest
from jaxtraj._base.errors import require
from jaxtraj._io.faults import AccessError, NetworkFault, StorageError
from jaxtraj._io.remote import store
from jaxtraj._io.remote.store import Get, Store, Stored, copy_piece, receive

_VERSION_KEYS = ("ETag", "etag", "sha", "mtime", "LastModified", "last_modified", "created")
_GZIPPED = " gzip"


class FsspecStore(Store):
    """Any file system. It cannot be asked for a version, so that is looked up after each read."""

    how_to_log_in = "Pass credentials in `storage_options`."
    _endpoint_variables: tuple[str, ...] = ()

    def __init__(self, url: str, options: Mapping[str, Any], netloc: str) -> None:
        """`netloc` is the URL's host or bucket, with any user and password."""
        super().__init__(url, options)
        self._address = f"{urlsplit(url).scheme}://{netloc}"
        given = {**options, **(options.get("client_kwargs") or {})}.get("endpoint_url")
        variables = [os.environ.get(name) for name in self._endpoint_variables]
        self._endpoint_digest = digest(given or variables)

    def connect(self) -> Any:
        fsspec = require("fsspec", "http", f"Reading {self.url}")
        return fsspec.url_to_fs(f"{self._address}/", **self._settings())[0]

    def identity(self, name: str) -> Any:
        """Buckets of one name may be at several endpoints."""
        return [self.url, self._endpoint_digest]

    def find(self, name: str) -> Stored | None:
        try:
            info = self.client.info(self._path(name))
        except FileNotFoundError:
            return None
        return self._stored(name, info) if info["type"] == "file" else None

    def walk(self, folder: str) -> list[Stored]:
        top = self._path(folder).rstrip("/")
        try:
            found = self.client.find(top or "/", detail=True)
        except FileNotFoundError:
            return []
        return [
            self._stored(f"{folder}{path[len(top) :]}".lstrip("/"), info)
            for path, info in found.items()
            if info["type"] == "file" and path.startswith(f"{top}/")
        ]

    def get(self, file: Stored, start: int, into: memoryview) -> None:
        try:
            count = self._get(file, start, into)
        except FileNotFoundError:
            raise self.changed(file.name, "was changed or removed") from None
        self.require_count(file.name, count, len(into))

    def put(self, name: str, source: str, replace: bool) -> bool:
        """Uploads a local file, which appears whole. False if, without `replace`, one is there."""
        path = self._path(name)
        temporary = f"{path.rpartition('/')[0]}/.{uuid.uuid4().hex}.partial"
        self.client.makedirs(path.rpartition("/")[0], exist_ok=True)
        self.client.put_file(source, temporary)
        if not replace and self.client.exists(path):
            self.client.rm_file(temporary)
            return False
        self.client.mv(temporary, path)
        return True

    def copy(self, source: str, name: str) -> None:
        """Through the temporary folder, since not every file system copies, or does so whole."""
        with tempfile.TemporaryDirectory(prefix="jaxtraj.") as folder:
            self.client.get_file(self._path(source), local := os.path.join(folder, "copy"))
            self.put(name, local, replace=True)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.client.rm_file(self._path(name))

    def explain(self, error: Exception, name: str) -> Exception:
        said = self.describe(error)
        if self._is_refusal(error):
            return self.error(
                AccessError, name, f"is not open to you ({said}). {self.how_to_log_in}"
            )
        status = _status_of(error)
        if status == 400 and "equester pays" in said:
            message = (
                "is in a bucket whose readers pay. Pass storage_options={'requester_pays': True}."
            )
            return self.error(AccessError, name, message)
        if isinstance(error, ValueError | TypeError | NotImplementedError):
            message = f"cannot be read ({said}). Check the address and `storage_options`."
            return self.error(StorageError, name, message)
        return NetworkFault(said, has_answered=status is not None)

    def _without_secrets(self) -> dict[str, Any]:
        return {"_address": self.url}

    def _get(self, file: Stored, start: int, into: memoryview) -> int:
        data = self.client.cat_file(self._path(file.name), start=start, end=start + len(into))
        now = self._stored(file.name, self.client.info(self._path(file.name)))
        is_known = not any(one.version.startswith("unknown ") for one in (now, file))
        if now.size != file.size or (is_known and now.version != file.version):
            raise self.changed(file.name)
        return copy_piece(data, into)

    def _is_refusal(self, error: Exception) -> bool:
        return isinstance(error, PermissionError)

    def _settings(self, **defaults: Any) -> dict[str, Any]:
        # What a client remembers would hide a change from the next load.
        return defaults | self._options | {"skip_instance_cache": True, "use_listings_cache": False}

    def _path(self, name: str) -> str:
        return self.client._strip_protocol(f"{self._address}/{name}")

    def _stored(self, name: str, info: Mapping[str, Any]) -> Stored:
        value = next(filter(None, map(info.get, _VERSION_KEYS)), None)
        version = value.timestamp() if hasattr(value, "timestamp") else value  # type: ignore[union-attr]
        return Stored(name, info["size"], str(version or f"unknown {uuid.uuid4().hex}"))


class _ObjectStore(FsspecStore):
    """An object appears whole, and the server can be told to refuse a name that is taken."""

    def get_in_loop(self, file: Stored, start: int, into: memoryview) -> Get:
        client = self.client  # Not in the loop, for which a thread that connects may be waiting.

        async def get() -> None:
            self.require_count(file.name, await self._request(client, file, start, into), len(into))

        return get

    def put(self, name: str, source: str, replace: bool) -> bool:
        try:
            self.client.put_file(
                source, self._path(name), mode="overwrite" if replace else "create"
            )
        except OSError as error:
            if not (isinstance(error, FileExistsError) or _status_of(error) == 412):
                raise
            return False
        return True

    def _get(self, file: Stored, start: int, into: memoryview) -> int:
        sync, client = require("fsspec.asyn", "http", f"Reading {self.url}").sync, self.client
        return sync(client.loop, self._request, client, file, start, into)

    @abc.abstractmethod
    async def _request(self, client: Any, file: Stored, start: int, into: memoryview) -> int:
        """Fills the buffer from this version. Returns how many bytes came."""

    def copy(self, source: str, name: str) -> None:
        self.client.cp_file(self._path(source), self._path(name))


class CloudStorage(_ObjectStore):
    """A Google Cloud Storage bucket, pinned by each object's generation."""

    how_to_log_in = (
        "Log in with `gcloud auth application-default login`, or pass storage_options="
        "{'token': ...}; {'token': 'anon'} is for a public bucket."
    )
    _endpoint_variables = ("STORAGE_EMULATOR_HOST",)

    def connect(self) -> Any:
        # Not the package's default class, whose gRPC channel does not survive a fork.
        gcsfs = require("gcsfs.core", "gcs", "Reading from Cloud Storage")
        stall = store.STALL_SECONDS
        aiohttp = require("aiohttp", "gcs", "Reading from Cloud Storage")
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=stall, sock_read=stall)
        client = gcsfs.GCSFileSystem(**self._settings(requests_timeout=timeout))
        client._request = functools.partial(inspect.unwrap(type(client)._request), client)
        return client

    async def _request(self, client: Any, file: Stored, start: int, into: memoryview) -> int:
        """Not by `cat_file`, which in older gcsfs ignores a `generation` and reads the newest."""
        if file.version.endswith(_GZIPPED):
            raise self.gzipped(file.name)
        path = client._strip_protocol(f"{self._address}/{file.name}")
        address = f"{client.url(path)}&generation={file.version}"
        wanted = {"Range": f"bytes={start}-{start + len(into) - 1}"}
        return copy_piece((await client._call("GET", address, headers=wanted))[1], into)

    def _is_refusal(self, error: Exception) -> bool:
        """In the middle of a run, a 401 is for a token that is about to be renewed."""
        is_logged_out = _status_of(error) == 401 and not self._has_answered
        return is_logged_out or str(error).startswith("Forbidden")

    def _stored(self, name: str, info: Mapping[str, Any]) -> Stored:
        md5 = info.get("md5Hash") and f"md5:{base64.b64decode(info['md5Hash']).hex()}"
        encoding = _GZIPPED if info.get("contentEncoding") == "gzip" else ""
        return Stored(name, info["size"], f"{info['generation']}{encoding}", md5)


class S3(_ObjectStore):
    """An S3 bucket, pinned by each object's ETag."""

    how_to_log_in = (
        "Set AWS_PROFILE or the AWS keys, or pass storage_options={'key': ..., 'secret': ...}; "
        "{'anon': True} is for a public bucket."
    )
    _endpoint_variables = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3")

    def connect(self) -> Any:
        s3fs = require("s3fs", "s3", "Reading from S3")
        config = {
            "max_pool_connections": store.MAX_IN_FLIGHT,
            "read_timeout": store.STALL_SECONDS,
            "retries": {"total_max_attempts": 1},
            **(self._options.get("config_kwargs") or {}),
        }
        client = s3fs.S3FileSystem(**self._settings() | {"config_kwargs": config})
        client.retries = 1
        return client

    async def _request(self, client: Any, file: Stored, start: int, into: memoryview) -> int:
        """`cat_file` cannot send a condition."""
        place = {"Bucket": urlsplit(self.url).netloc, "Key": file.name}
        wanted = {"Range": f"bytes={start}-{start + len(into) - 1}", "IfMatch": file.version}
        try:
            answer = await client._call_s3("get_object", client.req_kw, **place, **wanted)
            with contextlib.closing(answer["Body"]) as body:
                count = await receive(lambda: body.read(1 << 20), into)
        except OSError as error:
            if _status_of(error) in (412, 416):
                raise self.changed(file.name) from None
            raise
        if answer["ETag"].strip('"') != file.version.strip('"'):
            raise self.changed(file.name)
        if "gzip" in answer.get("ContentEncoding", ""):
            raise self.gzipped(file.name)
        return count

    def _is_refusal(self, error: Exception) -> bool:
        return isinstance(error, PermissionError) or "Credential" in type(error).__name__


def _status_of(error: Exception) -> int | None:
    """Of the answer behind an error of gcsfs or s3fs."""
    if isinstance(code := getattr(error, "code", None), int):
        return code
    response = getattr(error.__cause__, "response", None)
    return (
        response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        if isinstance(response, dict)
        else None
    )
