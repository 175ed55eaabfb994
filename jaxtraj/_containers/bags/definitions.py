"""From a channel's message definition to the function that deserialises its messages.

`rosbags` generates Python from a definition, and runs it. A definition is data, so none of its text
gets that far: types and fields are numbered, constants are dropped, and sizes are bounded.
"""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

from jaxtraj._base.errors import FormatError, shortened
from jaxtraj._containers.bags.arrays import library
from jaxtraj._containers.bags.scan import Channel

Deserialize = Callable[[bytes], Any]
# For each type, by its full name, its text as in a `.msg` file.
Definitions = tuple[tuple[str, str], ...]

_MAX_BYTES, _MAX_LINES, _MAX_TYPES, _MAX_DEPTH, _MAX_OBJECTS = 1 << 20, 4000, 200, 32, 10_000
_BASE_TYPE = re.compile(r"bool|byte|char|float(32|64)|u?int(8|16|32|64)|string")
_MSG_FIELD = re.compile(r"(\S+)\s+(\w+)\s*(=?)")
_IDL_TEXT = re.compile(
    r'"(?:\\.|[^"\\])*+"?|/\*.*?(?:\*/|\Z)|(?://|#|^IDL: |^=)[^\n]*', re.S | re.M
)
_IDL_UNUSED = re.compile(r"@\w+\s*+(\([^()@]*+\))?|\bconst\s[^;]*+;?")
_IDL_EMPTY = re.compile(r"\bmodule\s++\w++\s*+{\s*+}\s*+;")
_IDL_ARITHMETIC = re.compile(r"[^\w\s{};:<>,\[\]]|<\s*+<|<[^;<]*+<[^;<]*+<")
# `rosbags` reads this field of an empty message in ROS 2, and not in ROS 1.
_PLACEHOLDER = "structure_needs_at_least_one_member"


def fields_of(message: Any) -> Mapping[str, str] | None:
    """The attribute of each of its fields, in order; `None` for a value that is no message."""
    kind: Any = type(message)
    return _fields_of_class(kind)


@functools.lru_cache(maxsize=1024)
def _fields_of_class(kind: Any) -> Mapping[str, str] | None:
    if hasattr(kind, "DESCRIPTOR"):
        return {field.name: field.name for field in kind.DESCRIPTOR.fields}
    return getattr(kind, "attributes", None)


@functools.lru_cache(maxsize=128)
def deserializer(channel: Channel, given: Definitions) -> Deserialize:
    """`given` serves for the types that the bag does not define."""
    if channel.encoding not in ("cdr", "ros1", "protobuf"):
        raise FormatError(
            f"its messages are {channel.encoding!r}, not ROS or protobuf messages. Leave it out."
        )
    try:
        if len(channel.definition) > _MAX_BYTES:
            raise ValueError(f"it has over {_MAX_BYTES:,} bytes")
        decode = _protobuf(channel) if channel.encoding == "protobuf" else _ros(channel, given)
    except (FormatError, ImportError):
        raise
    except Exception as error:  # The libraries raise whatever a strange definition leads to.
        raise FormatError(
            f"the definition of {shortened(channel.type, 100)} is refused: "
            f"{shortened(error, 200)}. Leave the topic out."
        ) from None

    def deserialize(data: bytes) -> Any:
        try:
            return decode(data)
        except Exception as error:
            raise FormatError(
                f"a message is no {channel.type} ({shortened(error, 100)}). The bag is damaged, or "
                "the definition is of another version."
            ) from None

    return deserialize


def _protobuf(channel: Channel) -> Deserialize:
    schema = library("mcap.records").Schema(
        id=1, name=channel.type, encoding="protobuf", data=channel.definition
    )
    return library("mcap_protobuf.decoder").DecoderFactory().decoder_for("protobuf", schema)


def _ros(channel: Channel, given: Definitions) -> Deserialize:
    typesys, is_ros1 = library("rosbags.typesys"), channel.encoding == "ros1"
    types: dict[str, Any] = {}
    for name, text in given:
        types |= _parse_msg(name, text)
    if channel.language == "ros2idl":
        types |= _parse_idl(channel.definition.decode(errors="replace"))
    elif channel.definition.strip():
        types |= _parse_msg(channel.type, channel.definition.decode(errors="replace"))

    def fields(name: str) -> list[Any]:
        if name in types:
            return types[name][1]
        standard = typesys.Stores.ROS1_NOETIC if is_ros1 else typesys.Stores.ROS2_HUMBLE
        if found := typesys.get_typestore(standard).fielddefs.get(name):
            return found[1]
        raise FormatError(
            f"the bag does not define {name!r}, as those of ROS 2 Humble and before do not. Give "
            f"the text of its .msg file, with options={{'definitions': {{{name!r}: TEXT}}}}."
        )

    numbered = _NumberedTypes(fields, is_ros1)
    root, _, _ = numbered.add(library("rosbags.typesys.msg").normalize_msgtype(channel.type), 0)
    store = typesys.get_typestore(typesys.Stores.EMPTY)
    store.register(numbered.types)
    for name, attributes in numbered.attributes.items():
        store.types[name].attributes = attributes
    store.get_msgdef(root)
    decode = store.deserialize_ros1 if is_ros1 else store.deserialize_cdr
    return lambda data: decode(data, root)


def _parse_msg(name: str, text: str) -> dict[str, Any]:
    """Without comments, constants and defaults, which the library would be strict about."""
    lines = []
    for line in filter(None, (line.partition("#")[0].strip() for line in text.split("\n"))):
        field = None if line.startswith(("MSG:", "@")) else _MSG_FIELD.match(line)
        if not (field and field[3]):
            lines.append(f"{field[1]} {field[2]}" if field else line)
    if len(lines) > _MAX_LINES or any(len(line) > 256 for line in lines):
        raise ValueError("it has too many fields, or too long a name")
    return library("rosbags.typesys").get_types_from_msg("\n".join([*lines, ""]), name)


def _parse_idl(text: str) -> dict[str, Any]:
    """Without constants and annotations, since the library would work out their arithmetic."""
    text = _IDL_EMPTY.sub(" ", _IDL_UNUSED.sub(" ", _IDL_TEXT.sub(" ", text)))
    if _IDL_ARITHMETIC.search(text) or len(re.findall(r"\w+|\S", text)) > 4 * _MAX_LINES:
        raise ValueError("it has expressions, or too many fields")
    return library("rosbags.typesys").get_types_from_idl(text)


class _NumberedTypes:
    """The types that a message needs, as `rosbags` takes them, with names of our own."""

    def __init__(self, fields: Callable[[str], list[Any]], is_ros1: bool) -> None:
        self.types: dict[str, Any] = {}
        self.attributes: dict[str, dict[str, str]] = {}
        self._fields, self._is_ros1 = fields, is_ros1
        self._added: dict[str, tuple[str, int, int]] = {}
        self._lines = 0

    def add(self, name: str, depth: int) -> tuple[str, int, int]:
        """Its new name, how many objects a message of it makes, and how many of them take bytes."""
        if name in self._added:
            return self._added[name]
        if depth > _MAX_DEPTH:
            raise ValueError("it contains itself, or is nested too deeply")
        node = library("rosbags.interfaces").Nodetype
        fields: list[Any] = []
        attributes, objects, stored = {}, 1, 0
        for field, (kind, about) in self._fields(name):
            if field == _PLACEHOLDER:
                continue
            is_list = kind in (node.ARRAY, node.SEQUENCE)
            (item_kind, item), count = about if is_list else ((kind, about), 1)
            if item_kind == node.NAME:
                item, item_objects, item_stored = self.add(item, depth + 1)
            elif _BASE_TYPE.fullmatch(item[0]):
                item, item_objects, item_stored = (item[0], 0), 1, 1
            else:
                raise ValueError(f"{item[0]} is not supported")
            count = int(count) if kind == node.ARRAY else 1
            if count < 1 or (is_list and item_objects > 2 * _MAX_DEPTH * item_stored):
                raise ValueError(f"the list {field} holds nothing")
            # The library writes out a fixed list item by item, unless it is of numbers.
            copies = count if item_kind == node.NAME or item[0] == "string" else 1
            objects, stored = objects + copies * item_objects, stored + copies * item_stored
            self._lines += copies
            if objects > _MAX_OBJECTS or self._lines > _MAX_LINES or count > 1 << 30:
                raise ValueError("it has too many fields")
            attributes[field] = f"f{len(fields)}"
            own = (kind, ((item_kind, item), count * (kind == node.ARRAY))) if is_list else None
            fields.append((attributes[field], own or (kind, item)))
        stored = stored or int(not self._is_ros1)
        if len(self.types) == _MAX_TYPES:
            raise ValueError("it has too many types")
        new_name = f"bag/msg/T{len(self.types)}"
        self.types[new_name], self.attributes[new_name] = ([], fields), attributes
        self._added[name] = new_name, objects, stored
        return self._added[name]
