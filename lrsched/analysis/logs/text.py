"""A text log's lines. If the run goes on, the last one may be cut anywhere."""

import io
import json
import re
from collections.abc import Iterator

from lrsched.analysis.logs import limits

# No digit follows an exponent of two.
_ENDED_NUMBER = re.compile(r"[\d.,]+[eE][-+]\d\d")


class Text:
    """Gives its lines from the start each time, and knows where the latest pass is.

    `unfinished` is the current line if it has no line end, and is otherwise empty.
    """

    def __init__(self, data: bytes) -> None:
        self._data, self.line_number, self.unfinished = data, 0, ""

    def __iter__(self) -> Iterator[str]:
        limits.check_lines(self._data)
        for number, line in enumerate(self.open(), 1):
            self.line_number, self.unfinished = number, ""
            if line[-1] != "\n":  # It may end inside a character.
                line = self.unfinished = line.removesuffix("\N{REPLACEMENT CHARACTER}")
            yield line

    def __str__(self) -> str:
        """The place that `within` puts in front of an error."""
        return f"line {self.line_number}"

    def open(self) -> io.TextIOWrapper:
        # Steps and rates are ASCII, so a stray byte of another encoding does no harm.
        encoding = json.detect_encoding(self._data)
        return io.TextIOWrapper(io.BytesIO(self._data), encoding, errors="replace")

    def may_be_cut(self, *cells: str) -> bool:
        """Whether the file ends in one of these cells of the current line, which could go on."""
        if not self.unfinished:
            return False
        # A mark may be the start of more digits, and of a list only the last member can be cut.
        ending = self.unfinished.rstrip(".,")
        return any(
            ending.endswith(cell.rstrip("]., ").rpartition(",")[2])
            for cell in cells
            if not _ENDED_NUMBER.fullmatch(cell)
        )
