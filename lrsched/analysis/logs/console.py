"""What a trainer prints: any line that names a step and a rate is a row.

Each trainer and version prints its own layout, so this module reads them by one rule. It takes a
line apart into names that are followed by a number, as in `iteration 10/500`, `lr=3e-4` and
`'learning_rate': '3e-4'`, and `columns` says which names are steps and rates.

A line may hold several such names, such as the time of a step or a count of skipped iterations. So
the text is read twice. The first pass looks at the first rows and chooses one rate, and one step
whose values count upwards. The second pass reads those two from every line.
"""

import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator

from lrsched.analysis.logs import columns
from lrsched.analysis.logs.log import Log
from lrsched.analysis.logs.rows import Rows
from lrsched.analysis.logs.text import Text
from lrsched.errors import LogWarning, ScheduleError, shown, warn, within

_ROWS_TO_SAMPLE = 1000
# A name in a smaller share of the rows is a setting that was printed once, or a summary.
_RARE = 0.2
_COLOUR = re.compile(r"\x1b\[[\d;?]{0,40}[A-Za-z]")
# The rate of a further parameter group, as in `lr 1e-4, 3e-3` or `lr 1e-4/3e-3`.
_FURTHER = r"(?:[a-z][\w.]{0,20}+\()?+(?=\d*+[.e])\d++\.?+\d*+(?:e[-+]?\d++)?+(?![\w%:]|\.\d)\)?+"
# A name, a separator, a value and any further groups' rates. The value includes any suffix, so that
# `10k` or `5%` is refused and not read as 10 or 5. The quantifiers are possessive (`*+`), which
# keeps a long line from causing backtracking.
_FIELD = re.compile(
    r"""(?<![\w/.-])
    (?P<name> (?:(?:learning|global)\s)?+ [a-z_][\w/.-]{0,80}+ )
    (?=\W) ["']?+ \s{0,20}+ [:=\#]?+ \s{0,20}+ ["']?+ [(\[]?+ \s{0,20}+
    (?P<value> [a-z][\w.]{0,20}+ \( \d [^()]{0,80}+ \)
      | (?:nan|inf)\b
      | [-+\N{MINUS SIGN}]?+ \.?+ \d
        (?: e[-+\N{MINUS SIGN}] | [\w%] | [.,:'\N{RIGHT SINGLE QUOTATION MARK}\xa0\u202f]\d
          | \.(?=e[-+]) ){0,60}+ )
    (?P<further> (?: [,/\ ]{1,3}+ FURTHER )*+ )
    """.replace("FURTHER", _FURTHER),
    re.IGNORECASE | re.VERBOSE,
)
# mmengine does not name its counts: `Iter(train) [2/6]`, or `Epoch(train) [1][2/6]` from 1.
_MMENGINE = re.compile(r"\(train\) +(?:\[ *(\d{1,9})\])?\[ *(\d{1,15})/(\d{1,15})\]")
_WHOLE = re.compile(r"\d+(?:\.0*|(?:[,_'\N{RIGHT SINGLE QUOTATION MARK}\s]\d{3})*)")
_OTHER_LOGS = "give the run's TensorBoard events, its trainer_state.json or a dashboard's export"

# A line's steps and rates. A key is a name and which of its occurrences in the line it is, from 0.
_Key = tuple[str, int]
_Fields = dict[_Key, str]
_is_epoch = functools.lru_cache(maxsize=256)(columns.is_epoch)


def read_console(text: Text, column: str | None, step_column: str | None) -> Log | None:
    """None if the text is not console output."""
    sample = _sample(_scan(text, column, step_column), column, step_column)
    if not sample:
        return None
    step = _choose_step(sample, step_column)
    rate = _choose_rate([fields for fields in sample if step in fields], column)
    rows, left_out, last_row = Rows(rate[0], step[0]), list[int](), 0
    epoch, before = 0.0, (0, 0.0)  # The step and the epoch of the row before.
    with within(text):
        for fields in _scan(text, column, step_column):
            for key in fields:  # The epoch may have a line of its own.
                if _is_epoch(key[0]) and re.fullmatch(r"\d+\.?\d*", fields[key]):
                    epoch = float(fields[key])
            if rate in fields and step in fields:
                now, again = _count(fields[step]) or 0, fields.get((rate[0], 1), fields[rate])
                may_be_cut = text.may_be_cut(fields[step], fields[rate], again)
                if again != fields[rate] and not may_be_cut:
                    raise ScheduleError(f"has several rates named {shown(rate[0])}; print one")
                rows.add(fields[step], fields[rate], may_be_cut)
                if now < before[0] and epoch > before[1] and not may_be_cut:
                    raise ScheduleError(  # It would pass for many restarts.
                        f"{shown(step[0])} starts again in each epoch, so it does not count the "
                        "run's updates; if the rate changes once an epoch, give --step-column "
                        f"epoch, or else {_OTHER_LOGS}"
                    )
                before, last_row = (now, epoch), text.line_number
            elif not text.unfinished and _has_other_names(fields, step, column):
                left_out.append(text.line_number)
    if len(left_out) > 1:  # One may be the run's settings.
        problem = (
            f"{len(left_out):,} lines, from line {left_out[0]}, name a rate other than "
            f"{shown(rate[0])} or a step other than {shown(step[0])}"
        )
        options = "--column and --step-column (column= and step_column= in Python)"
        # Among the rows they are a second logger's. After them, they may be the rest of the run.
        if left_out[(len(left_out) - 1) // 2] > last_row and not (column or step_column):
            raise ScheduleError(
                f"{problem}, mostly after its rows; choose the names with {options}"
            )
        warn(
            LogWarning,
            f"{problem}, so their rates are not read; to read those instead, use {options}",
        )
    return rows.log()


def _has_other_names(fields: _Fields, step: _Key, column: str | None) -> bool:
    return any(columns.is_rate(name, column) for name, _ in fields) and any(
        key == step or (columns.is_step(key[0], None) and not _is_epoch(key[0])) for key in fields
    )


def _scan(lines: Iterable[str], column: str | None, step_column: str | None) -> Iterator[_Fields]:
    """Each line's steps and rates as text, for the lines that have any."""
    epoch_lengths = set[str]()

    def named_counts(match: re.Match[str]) -> str:
        epoch, done, length = match.groups()
        if not epoch:
            return f" {done}"
        epoch_lengths.add(length)
        if len(epoch_lengths) > 1 and not _is_epoch(step_column or ""):
            raise ScheduleError(f"its epochs differ in length, which hides the step; {_OTHER_LOGS}")
        return f" {epoch} iter {(int(epoch) - 1) * int(length) + int(done)}"

    @functools.lru_cache(maxsize=4096)
    def relevant(name: str) -> str | None:
        """The name in one spelling, if it is that of a step or a rate."""
        name = " ".join(name.lower().split())
        is_step = columns.is_step(name, step_column) or columns.is_epoch(name)
        return name if is_step or columns.is_rate(name, column) else None

    for line in lines:
        fields, seen = _Fields(), dict[str, int]()
        line = _MMENGINE.sub(named_counts, _COLOUR.sub("", line))
        for name, value, further in _FIELD.findall(line):
            if name := relevant(name):
                if further and columns.is_rate(name, column):
                    value = f"[{value}{re.sub('[,/ ]+', ',', further)}]"
                seen[name] = seen.get(name, -1) + 1
                fields[name, seen[name]] = value
        if fields:
            yield fields


def _sample(lines: Iterable[_Fields], column: str | None, step_column: str | None) -> list[_Fields]:
    """The first rows. If lines have only steps or only rates, the error says which is missing."""
    rows, steps, rates = list[_Fields](), 0, 0
    for fields in lines:
        has_rate = any(columns.is_rate(name, column) for name, _ in fields)
        has_step = any(columns.is_step(name, step_column) for name, _ in fields)
        steps, rates = steps + has_step, rates + has_rate
        if has_rate and has_step:
            rows.append(fields)
            if len(rows) == _ROWS_TO_SAMPLE:
                break
    if len(rows) > 1:  # One such line may be a table's title.
        return rows
    if max(steps, rates) < 3:
        return []
    has, lacks, wanted = (
        ("a step", "rate", column) if steps > rates else ("a rate", "step", step_column)
    )
    option = "--column" if lacks == "rate" else "--step-column"
    raise ScheduleError(
        f"is console output, and its lines that name {has} name no "
        f"{shown(wanted) if wanted else lacks}; {_OTHER_LOGS}. If the lines have another name "
        f"for the {lacks}, give it with {option}"
    )


def _common(sample: list[_Fields], is_wanted: Callable[[str], bool]) -> list[_Key]:
    """The wanted keys that are frequent enough to belong to the rows."""
    counts = Counter(key for fields in sample for key in fields if is_wanted(key[0]))
    most = max(counts.values())
    return [key for key, count in counts.items() if count == most or count > max(_RARE * most, 1)]


def _choose_rate(sample: list[_Fields], column: str | None) -> _Key:
    keys = _common(sample, lambda name: columns.is_rate(name, column))
    return columns.choose_rate(dict.fromkeys(name for name, _ in keys), column), 0


def _choose_step(sample: list[_Fields], wanted: str | None) -> _Key:
    """Of the names whose values count upwards, the one that is likeliest to count updates."""
    texts = defaultdict[_Key, list[str]](list)
    for fields in sample:
        for key, text in fields.items():
            texts[key].append(text)
    keys = _common(sample, lambda name: columns.is_step(name, wanted))
    rises = {key: count for key in keys if (count := _rises(texts[key]))}
    if not rises:
        name, values = keys[0][0], ", ".join(texts[keys[0]][:3])
        raise ScheduleError(
            f"is console output, and its lines that name a rate name no step: {shown(name)} "
            f"({values}) does not count up in whole numbers; {_OTHER_LOGS}"
        )

    def rank(key: _Key) -> tuple[object, ...]:
        # A constant also rises once, if an earlier line gave its name another value. A name such
        # as `ms/step` may be a speed that drifts upwards.
        name, count = key[0], rises[key]
        return count == 1, _is_epoch(name), "/" in name, columns.step_rank(name, wanted), -count

    return min(rises, key=rank)


def _rises(texts: list[str]) -> int:
    """How often the values rise, or 0 if they are no count. A restart or a bad row is allowed.

    Values that nearly always fall are a count too, in a log with the newest line first.
    """
    counts = [count for text in texts if (count := _count(text)) is not None]
    moves = [after - before for before, after in itertools.pairwise(counts)]
    rises, falls = sum(move > 0 for move in moves), sum(move < 0 for move in moves)
    is_count = 2 * len(counts) > len(texts) and (rises > 2 * falls or falls > 10 * rises)
    return max(rises, falls) if is_count else 0


def _count(text: str) -> int | None:
    if text.isdecimal():
        return int(text)
    return int(re.sub(r"\.0*$|\D", "", text)) if _WHOLE.fullmatch(text) else None
