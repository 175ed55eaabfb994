"""What a store has said of its files, kept on the disk for when it need not or cannot be asked."""

import contextlib
import json
import os
import posixpath
from collections.abc import Callable
from typing import Any

from jaxtraj._base.digest import digest
from jaxtraj._base.errors import warn
from jaxtraj._io.atomic import written_atomically
from jaxtraj._io.disk import make_private_folder, read_own_json
from jaxtraj._io.faults import Unreachable
from jaxtraj._io.remote.store import Store

_VERSION = 1


class Answers:
    """For one load. An answer about a commit is asked for once; any other, whenever there is a way.

    A load goes offline only at its first question, so it never mixes old answers with new.
    """

    def __init__(self, store: Store, works_offline: bool) -> None:
        self._store, self._works_offline = store, works_offline
        self._is_online = False
        self._outage: Unreachable | None = None

    def get(self, question: Any, name: str, request: Callable[[], Any]) -> Any:
        """The JSON-like result of a request about a name. Raises `Unreachable`."""
        store, holds = self._store, self._store.is_pinned
        if not (holds or self._works_offline):
            return store.ask(name, request)
        path = self._path(question, name)
        own = read_own_json(path)
        kept = own or self._from_a_listing(question, name)
        if "answer" in kept and (holds or self._outage):
            return kept["answer"]
        if self._outage and not holds:
            raise self._outage
        can_do_without = "answer" in kept and not self._is_online
        try:
            answer = store.ask(name, request, is_patient=not can_do_without)
        except Unreachable as outage:
            if not can_do_without:
                raise
            if outage.errno:  # Without one, the user has asked to stay offline.
                warn(f"{store.url_of(name)} cannot be reached. Going by what was downloaded.")
            self._outage = outage
            return kept["answer"]
        self._is_online = True
        if own != (content := json.loads(json.dumps({"answer": answer}))):
            with contextlib.suppress(OSError):  # A download will say what is wrong with the folder.
                make_private_folder(store.cache)
                os.makedirs(os.path.dirname(path), exist_ok=True)
                with written_atomically(path) as stream:
                    stream.write(json.dumps(content).encode())
        return answer

    def _from_a_listing(self, question: Any, name: str) -> dict[str, Any]:
        """A folder that was listed answers for all that is under it."""
        folder = name
        while question in ("find", "walk") and self._store.can_list:
            if (files := read_own_json(self._path("walk", folder)).get("answer")) is not None:
                if question == "find":
                    return {"answer": next((file for file in files if file[0] == name), None)}
                return {"answer": [file for file in files if file[0].startswith(f"{name}/")]}
            if not folder:
                break
            folder = posixpath.dirname(folder)
        return {}

    def _path(self, question: Any, name: str) -> str:
        key = digest(_VERSION, self._store.identity(name), question, name)
        return os.path.join(self._store.folder(name), "answers", key[:2], f"{key}.json")
