"""Help that names an argument `FILE`, where Typer would write `{FILE}` and `FILE <list[Path]>`."""

import re
from typing import Any

from typer.core import TyperCommand

_TYPE = re.compile(r"^(  [A-Z]\S*) <\S+>", re.MULTILINE)


class PlainCommand(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [re.sub("[{}]", "", piece) for piece in super().collect_usage_pieces(ctx)]

    def get_help(self, ctx: Any) -> str:
        return _TYPE.sub(lambda row: row[1].ljust(len(row[0])), super().get_help(ctx))
