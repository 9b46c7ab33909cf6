"""Read a JSON text of any size, one part at a time.

Python's own decoder reads each part. Unlike the streaming libraries, it takes the NaN that Python writes.
"""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from mlip.core.errors import UserError
from mlip.readers.limits import MAX_FRAME
from mlip.readers.raw import UnfinishedStep

_BLOCK = 1 << 20  # characters
_LONGEST_WORD = 32  # a number or a literal that the end of a block may have cut
_NOT_BLANK = re.compile(r"\S")
_DECODER = json.JSONDecoder()


class JsonStream:
    def __init__(self, file: IO[str]) -> None:
        self._file, self._text, self._place = file, "", 0
        self._dropped = 0  # characters before `_text`

    def peek(self) -> str:
        """Return the next character that is not blank, or an empty string at the end of the file."""
        while not (found := _NOT_BLANK.search(self._text, self._place)):
            self._place = len(self._text)
            if not self._read_more():
                return ""
        self._place = found.start()
        return found[0]

    def members(self) -> Iterator[tuple[str | None, Any]]:
        """Yield the keys and values of the object that comes next, or the items of an array, with None for a key."""
        closing = {"{": "}", "[": "]"}[self._take("{[")]
        if self.peek() == closing:
            self._take(closing)
            return
        while True:
            key = None
            if closing == "}":
                key = str(self._value())
                self._take(":")
            yield key, self._value()
            if self._take("," + closing) == closing:
                return

    def _take(self, allowed: str) -> str:
        if not (character := self.peek()):
            raise UnfinishedStep()
        if character not in allowed:
            raise self._error(self._place, f"expected {' or '.join(allowed)} but found {character!r}")
        self._place += 1
        return character

    def _value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._place)
            except json.JSONDecodeError as error:
                if len(self._text) - error.pos > _LONGEST_WORD and not error.msg.startswith("Unterminated"):
                    raise self._error(error.pos, error.msg.lower().removesuffix(" at")) from None
                if not self._read_more():
                    raise UnfinishedStep() from None
            except (RecursionError, ValueError):
                raise self._error(self._place, "a value is nested too deeply, or has too many digits") from None
            else:
                length = end - self._place
                if len(self._text) - end > _LONGEST_WORD or not self._read_more():
                    self._place += length
                    return value

    def _read_more(self) -> bool:
        """Read as much again as is held, so that the attempts at a long value add up to twice its length."""
        held = self._text[self._place :]
        if len(held) > MAX_FRAME:
            raise self._error(self._place, f"a value is beyond the limit of {MAX_FRAME:,} characters")
        if not (more := self._file.read(max(_BLOCK, len(held)))):
            return False
        self._text, self._dropped, self._place = held + more, self._dropped + self._place, 0
        return True

    def _error(self, place: int, cause: str) -> UserError:
        return UserError(f"character {self._dropped + place:,}: {cause}; check that the file is whole, or remove it")
