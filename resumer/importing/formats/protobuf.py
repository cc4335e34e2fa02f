"""Just enough of the protobuf wire format to read fields by number, without a schema."""

from __future__ import annotations

from resumer.importing.formats.binary import Cursor

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5


class Message:
    """One level of a message. An absent field reads as zero or empty, as protobuf has it."""

    def __init__(self, data: bytes | memoryview) -> None:
        self._fields: dict[int, list[int | memoryview]] = {}
        cursor = Cursor(data)
        while cursor.remaining:
            field, wire_type = divmod(cursor.varint(), 8)
            self._fields.setdefault(field, []).append(_read_value(cursor, wire_type))

    def __contains__(self, field: int) -> bool:
        return field in self._fields

    def numbers(self, field: int) -> list[int]:
        numbers = []
        for value in self._fields.get(field, []):
            if isinstance(value, int):
                numbers.append(value)
            else:
                packed = Cursor(value)
                while packed.remaining:
                    numbers.append(packed.varint())
        return numbers

    def number(self, field: int) -> int:
        return (self.numbers(field) or [0])[-1]

    def texts(self, field: int) -> list[str]:
        return [str(chunk, "utf-8") for chunk in self._chunks(field)]

    def text(self, field: int) -> str:
        return (self.texts(field) or [""])[-1]

    def messages(self, field: int) -> list[Message]:
        return [Message(chunk) for chunk in self._chunks(field)]

    def message(self, field: int) -> Message:
        return (self.messages(field) or [Message(b"")])[-1]

    def _chunks(self, field: int) -> list[memoryview]:
        values = self._fields.get(field, [])
        chunks = [value for value in values if isinstance(value, memoryview)]
        if len(chunks) != len(values):
            raise ValueError("a description holds a number where text belongs")
        return chunks


def _read_value(cursor: Cursor, wire_type: int) -> int | memoryview:
    if wire_type == _VARINT:
        return cursor.varint()
    if wire_type == _BYTES:
        return cursor.take(cursor.varint())
    if wire_type in (_FIXED32, _FIXED64):
        return cursor.unsigned(4 if wire_type == _FIXED32 else 8)
    raise ValueError("a description in it is garbled")
