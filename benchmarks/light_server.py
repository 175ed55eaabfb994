"""A server of byte ranges on loopback that waits before each answer, and takes little CPU.

A real server is on another machine. The tests' stand-in has a thread for each connection, and at a
request a frame would take a tenth of two cores from the client. Here it only plays the hub, and
redirects to this one.
"""

import asyncio
import collections
import json
import re
import sys
from pathlib import Path
from urllib.parse import quote, unquote

from harness import ROOT

sys.path.append(str(ROOT / "tests"))
from stand_in import StandIn, StandInProcess

_REQUEST = re.compile(rb"GET /([^ ?]*).*\r\nrange: bytes=(\d+)-(\d+)\r\n", re.I | re.S)


class LightServer(StandInProcess):
    """Its counts are "requests" and "bytes", without those of the hub itself."""

    script = __file__

    def __init__(self, folder: Path, delay: float) -> None:
        super().__init__(folder, delay)
        self._files = self._process.stdout.readline().strip()

    def url(self, name: str) -> str:
        return f"{self._files}/{quote(name)}"


class _Connection(asyncio.Protocol):
    def __init__(self, folder: Path, delay: float, counts: collections.Counter) -> None:
        self._folder, self._delay, self._counts, self._request = folder, delay, counts, b""

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._request += data
        if self._request.endswith(b"\r\n\r\n"):
            asyncio.get_running_loop().call_later(self._delay, self._answer, self._request)
            self._request = b""

    def _answer(self, request: bytes) -> None:
        name, start, last = _REQUEST.match(request).groups()
        path, start, body = Path(f"{self._folder}/{unquote(name)}"), int(start), b""
        head = "404 Not Found"
        if ".." not in path.parts and path.is_file():
            with path.open("rb", buffering=0) as file:
                file.seek(start)
                body, status = file.read(int(last) + 1 - start), path.stat()
            head = (
                f'206 Partial Content\r\nETag: "{status.st_mtime_ns}"\r\n'
                f"Content-Range: bytes {start}-{start + len(body) - 1}/{status.st_size}"
            )
        self._counts.update(requests=1, bytes=len(body))
        head = f"HTTP/1.1 {head}\r\nContent-Length: {len(body)}\r\n\r\n"
        self._transport.write(head.encode() + body)


async def _serve(folder: Path, delay: float) -> None:
    counts, loop = collections.Counter(), asyncio.get_running_loop()
    server = await loop.create_server(lambda: _Connection(folder, delay, counts), "127.0.0.1", 0)
    with StandIn(folder, delay) as hub:
        hub.elsewhere = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        print(hub.endpoint, hub.elsewhere, sep="\n", flush=True)
        while await asyncio.to_thread(sys.stdin.readline):
            print(json.dumps(counts), flush=True)
            counts.clear()


if __name__ == "__main__":
    asyncio.run(_serve(Path(sys.argv[1]), float(sys.argv[2])))
