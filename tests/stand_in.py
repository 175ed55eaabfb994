"""A web server and a stand-in for the Hugging Face hub, on loopback, with latency and faults.

    with StandIn(folder, delay=0.03) as server:
        jaxtraj.load(server.url("data"))                            # folder/data, by plain HTTP
        jaxtraj.load(server.hub("data"), storage_options=server.options)    # the same, on the hub

`StandInProcess` is the same in a process of its own, for timing. Only the standard library is used.
"""

import collections
import contextlib
import dataclasses
import hashlib
import http.server
import json
import os
import re
import socket
import subprocess
import sys
import threading
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

TOKEN = "hf_dummysecret"
_API = re.compile(r"/api/datasets/lab/([^/]+)/(refs|revision|tree|paths-info)/?([^/]*)/?(.*)")
_RESOLVE = re.compile(r"/datasets/lab/([^/]+)/resolve/([^/]+)/(.+)")


@dataclasses.dataclass
class Request:
    """`kind` is "api", "resolve" or "file". `name` is a path under the served folder, or ""."""

    kind: str
    port: int
    headers: dict
    target: str
    name: str = ""
    nbytes: int = 0


class _Addresses:
    def url(self, name):
        return f"{self.endpoint}/{quote(str(name))}"

    def hub(self, name):
        """Each folder in the served one is a repository."""
        return f"hf://datasets/lab/{name}"

    @property
    def options(self):
        return {"endpoint": self.endpoint}


class StandIn(_Addresses):
    """Serves a folder. As on the hub, large files are redirected to a signed address elsewhere,
    which holds for one range alone if it was asked for with one.

    Attributes:
        log: Every request since the last `counts`.
        elsewhere: The host of the signed addresses.
        tags: By repository, `{tag: folder}`: other revisions than `main`, each in a served folder.
        gated, private: Repositories that want `TOKEN`, for their files or for everything. Without
            it, a gated one lists its large files with stars for a hash.
        forbids: What the web server answers 403 for: "folders" as nginx does, "absent" as S3 does,
            or the names of files.
        redirected_bytes: Smaller files of the hub are kept in git, and served at once.
    """

    def __init__(self, folder, delay=0.0):
        self.folder, self.delay = Path(folder), delay
        self.log, self.tags, self.gated, self.private = [], {}, set(), set()
        self.honours_ranges = self.honours_conditions = True
        self.redirected_bytes, self.page_entries, self.forbids = 1024, 1000, set()
        self.most_at_once = 0
        self._faults, self._signature, self._active = [], 0, 0
        self._lock, self._ended, self._hashes = threading.Lock(), threading.Event(), {}
        self._servers = [_Server(self) for _ in range(2)]
        self.endpoint, self.elsewhere = (
            f"http://127.0.0.1:{server.server_port}" for server in self._servers
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        """From here on, the client is offline."""
        if not self._ended.is_set():
            self._ended.set()
            for server in self._servers:
                server.end()

    def fail(self, fault, times=1, kind="file", after=0, wait=None):
        """Spoils requests of a kind, once `after` more have passed.

        `fault` is a status, "cut" (half of the body), "stall" (no answer), "drop" (the connection
        closes) or "flip" (one wrong bit). `wait` goes in the hub's `RateLimit` header.
        """
        self._faults = [(kind, None, None)] * after + [(kind, fault, wait)] * times

    def expire_redirects(self):
        self._signature += 1

    def counts(self):
        """Since the last call: "requests", "bytes" of files, each kind, and "most_at_once"."""
        log, self.log = self.log, []
        counts = collections.Counter(request.kind for request in log)
        counts.update(requests=len(log), bytes=sum(request.nbytes for request in log))
        counts["most_at_once"], self.most_at_once = self.most_at_once, 0
        return counts

    def bytes_by_file(self):
        sent = collections.Counter()
        for request in self.log:
            sent[request.name] += request.nbytes
        return +sent

    def commit(self, folder):
        """It follows from the content, so a changed file makes a new commit."""
        files = [(name, self._hash(folder, name)) for name in self._names(folder)]
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self._hashes[commit] = folder
        return commit

    def _names(self, folder):
        top = self.folder / folder
        found = (
            Path(at, name) for at, _, names in os.walk(top, followlinks=True) for name in names
        )
        return sorted(path.relative_to(top).as_posix() for path in found)

    def _hash(self, folder, name):
        path = self.folder / folder / name
        if (key := (path, _etag(path))) not in self._hashes:
            size = path.stat().st_size
            in_git = size < self.redirected_bytes
            hashed = hashlib.sha1(b"blob %d\0" % size) if in_git else hashlib.sha256()
            with path.open("rb") as stream:
                self._hashes[key] = hashlib.file_digest(stream, lambda: hashed).hexdigest()
        return self._hashes[key]

    def _entry(self, folder, name, is_masked=False):
        size, oid = (self.folder / folder / name).stat().st_size, self._hash(folder, name)
        shown = "*" * 64 if is_masked else oid
        lfs = {"lfs": {"oid": shown, "size": size, "pointerSize": 130}} if len(oid) > 40 else {}
        return {"type": "file", "path": name, "size": size, "oid": oid[:40], **lfs}

    def _fault_for(self, kind):
        with self._lock:
            is_due = self._faults and self._faults[0][0] == kind
            return self._faults.pop(0)[1:] if is_due else (None, None)


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, stand_in):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.stand_in, self.connections = stand_in, set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        if not isinstance(sys.exception(), OSError):  # A client may hang up.
            super().handle_error(*_)

    def end(self):
        self.shutdown()
        self.server_close()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        self.server.connections.add(self.connection)
        try:
            super().handle()
        finally:
            self.server.connections.discard(self.connection)

    def do_GET(self):
        self.own = own = self.server.stand_in
        self.form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        parts = urlsplit(self.path)
        self.query = parse_qs(parts.query)
        api, resolve = _API.fullmatch(parts.path), _RESOLVE.fullmatch(parts.path)
        kind = "api" if api else "resolve" if resolve else "file"
        headers = {name.lower(): value for name, value in self.headers.items()}
        own.log.append(entry := Request(kind, self.server.server_port, headers, self.path))
        self.entry, (self.fault, wait) = entry, own._fault_for(kind)
        with own._lock:
            own._active += 1
            own.most_at_once = max(own.most_at_once, own._active)
        own._ended.wait(60 if self.fault == "stall" else own.delay)
        with own._lock:
            own._active -= 1
        if self.fault in ("stall", "drop"):
            self.close_connection = True
        elif self.fault == 402:
            self.reply(402, {"X-Error-Code": "EgressLimitReached"})
        elif isinstance(self.fault, int):
            self.reply(self.fault, {"RateLimit": f'"api";r=0;t={wait}'} if wait else {})
        elif api or resolve:
            (self.api if api else self.resolve)(*map(unquote, (api or resolve).groups()))
        elif self.server is own._servers[1] and not self.is_signed():
            self.reply(403)
        else:
            self.serve(unquote(parts.path)[1:])

    do_HEAD = do_POST = do_GET

    def is_signed(self):
        fits = self.query.get("Range") in (None, [self.headers["Range"]])
        return fits and self.query["Signature"] == [str(self.own._signature)]

    def is_gated(self, repository):
        return repository in self.own.gated and self.headers["Authorization"] != f"Bearer {TOKEN}"

    def serve(self, name):
        forbids, path = self.own.forbids, self.own.folder / name
        if "folders" in forbids and path.is_dir():
            is_slashed = self.path.endswith("/")
            self.reply(*((403,) if is_slashed else (301, {"Location": f"{self.path}/"})))
        elif name in forbids or ("absent" in forbids and not path.is_file()):
            self.reply(403)
        else:
            self.send_file(name)

    def reply(self, status, headers=(), value=None):
        body = b"" if value is None else json.dumps(value).encode()
        self.send_response(status)
        for name, text in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(text))
        self.end_headers()
        if body and self.command != "HEAD":
            self.wfile.write(body)

    def revision_of(self, repository, revision):
        """Its folder and commit; `None` after a refusal."""
        own, token = self.own, self.headers.get("Authorization")
        is_open = token == f"Bearer {TOKEN}" or repository not in own.private
        if not (is_open and (own.folder / repository).is_dir()):
            return self.reply(404 if token else 401, {"X-Error-Code": "RepoNotFound"})
        folders = {"": repository, "main": repository, **own.tags.get(repository, {})}
        if revision in folders:
            return folders[revision], own.commit(folders[revision])
        if revision in own._hashes or revision in map(own.commit, folders.values()):
            return own._hashes[revision], revision
        return self.reply(404, {"X-Error-Code": "RevisionNotFound"})

    def api(self, repository, verb, revision, under):
        if not (found := self.revision_of(repository, revision)):
            return
        own, (folder, commit), headers = self.own, found, {}
        if verb == "revision":
            value = {"id": f"lab/{repository}", "sha": commit}
            value["siblings"] = [{"rfilename": name} for name in own._names(folder)]
        elif verb == "refs":
            tags = [_ref(t, own.commit(f)) for t, f in own.tags.get(repository, {}).items()]
            value = {"branches": [_ref("main", commit)], "tags": tags, "converts": []}
        elif verb == "paths-info":
            if self.is_gated(repository):
                return self.reply(401, {"X-Error-Code": "GatedRepo"})
            names = [n for n in self.form["paths"] if (own.folder / folder / n).is_file()]
            value = [own._entry(folder, name) for name in names]
        else:
            names = [n for n in own._names(folder) if not under or n.startswith(f"{under}/")]
            if not names:
                return self.reply(404, {"X-Error-Code": "EntryNotFound"})
            first = int(self.query.get("cursor", [0])[0])
            page = names[first : first + own.page_entries]
            value = [own._entry(folder, name, self.is_gated(repository)) for name in page]
            if (cursor := first + own.page_entries) < len(names):
                following = f"{own.endpoint}{urlsplit(self.path).path}?cursor={cursor}"
                headers = {"Link": f'<{following}>; rel="next"'}
        self.reply(200, headers, value)

    def resolve(self, repository, revision, name):
        if not (found := self.revision_of(repository, revision)):
            return
        own, (folder, commit) = self.own, found
        if self.is_gated(repository):
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if not (own.folder / folder / name).is_file():
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        entry, oid = own._entry(folder, name), own._hash(folder, name)
        headers = {"X-Repo-Commit": commit, "X-Linked-Etag": f'"{oid}"'}
        if "lfs" not in entry:
            return self.send_file(f"{folder}/{name}", headers)
        address = f"{own.elsewhere}/{quote(f'{folder}/{name}')}?Signature={own._signature}"
        if self.headers["Range"]:
            address += f"&Range={quote(self.headers['Range'])}"
        self.reply(302, headers | {"Location": address, "X-Linked-Size": entry["size"]})

    def send_file(self, name, headers=()):
        own, path = self.own, self.own.folder / name
        if ".." in name.split("/") or name.startswith("/") or not path.is_file():
            return self.reply(404)
        size, headers = path.stat().st_size, {"ETag": _etag(path), **dict(headers)}
        if own.honours_conditions and self.headers.get("If-Match") not in (None, headers["ETag"]):
            return self.reply(412)
        status, start, stop = 200, 0, size
        wanted = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))
        if wanted and own.honours_ranges:
            status, start = 206, int(wanted[1]) if wanted[1] else max(0, size - int(wanted[2]))
            stop = min(size, int(wanted[2]) + 1) if wanted[1] and wanted[2] else size
            if start >= stop:
                return self.reply(416, {"Content-Range": f"bytes */{size}"})
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        count = 0 if self.command == "HEAD" else (stop - start) // (2 if self.fault == "cut" else 1)
        self.entry.name, self.entry.nbytes = name, count
        self.close_connection |= self.fault == "cut"
        self.reply(status, headers | {"Content-Length": stop - start, "Accept-Ranges": "bytes"})
        with path.open("rb") as stream:
            if self.fault == "flip" and count:
                stream.seek(start)
                self.wfile.write(bytes([stream.read(1)[0] ^ 1]) + stream.read(count - 1))
            elif count:
                self.connection.sendfile(stream, start, count)


def _etag(path):
    status = path.stat()
    return f'"{status.st_size:x}-{status.st_mtime_ns:x}"'


def _ref(name, commit):
    return {"name": name, "ref": f"refs/tags/{name}", "targetCommit": commit}


class StandInProcess(_Addresses):
    """A `StandIn` that does not share the caller's GIL. It ends when its input closes."""

    script = __file__

    def __init__(self, folder, delay=0.0):
        command = [sys.executable, self.script, str(folder), str(delay)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, text=True, bufsize=1, **pipes)
        self.endpoint = self._process.stdout.readline().strip()

    def counts(self):
        self._process.stdin.write("\n")
        return collections.Counter(json.loads(self._process.stdout.readline()))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()


if __name__ == "__main__":
    with StandIn(sys.argv[1], float(sys.argv[2])) as served:
        print(served.endpoint, flush=True)
        for _ in sys.stdin:
            print(json.dumps(served.counts()), flush=True)
