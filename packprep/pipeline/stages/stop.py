"""Stops a build whose result would be wrong, once, with every cause and the choices for each.

chats.jsonl, line 1: tool calls dropped by the template (103 of 103 records). Pass a ...
chats.jsonl, line 4: too long for rows of 4,096 tokens (40 of 103 records, with ...
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from packprep.errors import PackprepError
from packprep.formats.statistics import EXCLUDED
from packprep.pipeline.accounting.notices import BAD_RECORD, TOO_LONG
from packprep.pipeline.accounting.problems import Problem
from packprep.pipeline.inputs.first_records import SKIP_HINT
from packprep.pipeline.readers import READERS
from packprep.pipeline.stages.encode.files import Origin, RecordTexts, read_records
from packprep.pipeline.stages.encode.recorder import as_sentence
from packprep.pipeline.stages.run import Run
from packprep.pipeline.stages.sift import Sifted

# Keys may be data, and each bad record may be bad in its own way, so the causes have no bound.
_MOST_CAUSES = 20
# Bad records whose messages differ only in these have one cause.
_PARTICULARS = re.compile(r"\d+|(?<!\w)'[^']*'|\"[^\"]*\"")


class BuildStopped(PackprepError):
    """Its arguments are the lines of the message."""

    def __str__(self) -> str:
        return "\n".join(self.args)


@dataclass(frozen=True, order=True)
class _Place:
    # The source's number and the line, by which places are ordered
    key: tuple[int, int]
    name: str


@dataclass(frozen=True)
class _Cause:
    first: _Place
    problem: Problem
    records: int


class Causes:
    """Why a build must stop, from the lists that the encode stage left of every record."""

    def __init__(self, run: Run, sifted: Sifted, sampled: bool = False) -> None:
        self._run, self._options, self._sampled = run, sifted.training.options, sampled
        # By what is wrong
        self._bad: dict[str, _Cause] = {}
        self._problems: dict[str, _Cause] = {}
        self._too_long: dict[str, _Cause] = {}
        self._records = self._tokens = self._too_long_tokens = self._longest = 0
        # Records that are of use at some length, and those of them that fit or that lose nothing
        self._usable = self._fitting = self._sound = 0
        self._kinds: set[str] = set()
        for encoded in filter(None, (sifted.training, sifted.validation)):
            for origin in encoded.origins:
                for records, texts in read_records(run.runtime.work, origin.chunk):
                    self._count(origin, records, texts)

    def _count(self, origin: Origin, records: np.ndarray, texts: RecordTexts) -> None:
        place_of = partial(self._place, origin, records, texts)
        # A repacked dataset lists the bad records of its own build, which were settled then.
        details = {} if texts.sources else texts.details
        bad = {index: why for index, why in details.items() if texts.reasons[index] == BAD_RECORD}
        lossy = {i for problem, indexes in texts.problems if not problem.ambiguous for i in indexes}
        for index, why in bad.items():
            _add(self._bad, _PARTICULARS.sub("", why), _Cause(place_of(index), Problem(why), 1))
        for problem, indexes in texts.problems:
            left_out = (EXCLUDED, BAD_RECORD) if problem.ambiguous else (EXCLUDED,)
            if counted := [i for i in indexes if texts.reasons.get(i) not in left_out]:
                cause = _Cause(place_of(counted[0]), problem, len(counted))
                _add(self._problems, problem.what, cause)

        usable = records["needed"] > 0
        too_long = np.flatnonzero(usable & (records["kept"] == 0))
        if len(too_long):
            cause = _Cause(place_of(too_long[0]), Problem(TOO_LONG), len(too_long))
            _add(self._too_long, TOO_LONG, cause)
        self._kinds.add(texts.kind)
        self._records += len(records)
        self._tokens += int(records["length"].sum())
        self._too_long_tokens += int(records["length"][too_long].sum())
        self._longest = max(self._longest, int(records["needed"].max(initial=0)))
        self._fitting += int(np.count_nonzero(records["kept"]))
        self._usable += int(np.count_nonzero(usable))
        usable[list(lossy)] = False
        self._sound += int(np.count_nonzero(usable))

    def _place(self, origin: Origin, records: np.ndarray, texts: RecordTexts, index: int) -> _Place:
        part, line = origin.parts[records["part"][index]], int(records["line"][index])
        if texts.sources and texts.source_codes:
            name = f"{part.path}, from {texts.sources[texts.source_codes[index]]}:{line}"
        elif self._sampled:  # The lines before a sampled record were not counted.
            name = f"{part.path}, a sampled record"
        else:
            line += part.lines_before
            name = f"{part.path}, {READERS[self._run.sources[part.source].format].unit} {line}"
        return _Place((part.source, line), name)

    def of_records(self) -> list[str]:
        """A line for each cause that no other row length would take away."""
        options, lines = self._options, []
        if options.on_bad_record == "error":
            for cause in _in_order(self._bad):
                count = f" ({self._share(cause)})" if cause.records > 1 else ""
                what = as_sentence(cause.problem.what)
                lines.append(f"{cause.first.name}: {what[:-1]}{count}{what[-1]}")
        for cause in self._strict_causes():
            problem = cause.problem
            is_sparse = cause.records < self._records
            fix = problem.fix_if_sparse if is_sparse and problem.fix_if_sparse else problem.fix
            lines.append(f"{cause.first.name}: {problem.what} ({self._share(cause)}). {fix}.")
        if len(lines) > _MOST_CAUSES:
            lines[_MOST_CAUSES:] = [f"There are {len(lines) - _MOST_CAUSES:,} more causes."]
        return lines

    def of_length(self) -> list[str]:
        options = self._options
        if not (self._too_long and options.stops_at_long_records):
            return []
        (cause,) = self._too_long.values()
        limit = f"rows of {options.seq_len:,} tokens"
        keep = f"Pass --seq-len {self._longest} to keep every record whole"
        if "text" not in self._kinds:
            keep += ", or leave --seq-len out"
        if options.max_doc_len:
            limit = "--max-doc-len" if options.automatic_seq_len else f"--max-doc-len or {limit}"
            keep += "; --max-doc-len must go too"
        share = self._too_long_tokens / self._tokens
        percent = f"{share:.0%}" if share >= 0.01 else "under 1%"
        line = (
            f"{cause.first.name}: too long for {limit} ({self._share(cause)}, with {percent} of "
            f"the tokens). {keep}. Or pass --overflow {', '.join(self._overflow_choices())}."
        )
        if "text" in self._kinds and options.overflow is None:
            line += " That holds for long text too, unless you build the text apart."
        return [line]

    def _overflow_choices(self) -> Iterator[str]:
        if self._kinds == {"text"}:
            yield "split"
        if self._fitting:
            yield "drop"
        if self._kinds == {"chat"}:
            yield "keep-turns"
        yield "keep-start or keep-end"

    def ways_on(self) -> Iterator[str]:
        """Sentences on the flags that settle several causes at once."""
        options, causes = self._options, self._strict_causes()
        lossy = any(not cause.problem.ambiguous for cause in causes)
        if options.on_bad_record == "error":
            if self._bad and self._usable:
                yield SKIP_HINT
            if lossy and self._sound:
                yield "--on-bad-record skip drops every record that would lose content."
        if causes or (options.strict and self._run.doubts):
            yield "--no-strict only warns of lost or ambiguous content."
            if not options.automatic_seq_len and "text" not in self._kinds:
                yield "A choice that adds text makes records longer; without --seq-len, all fit."

    def _strict_causes(self) -> list[_Cause]:
        if not self._options.strict:
            return []
        # Skipping settles a loss, unless nothing would be left.
        skipped = self._options.on_bad_record == "skip" and self._sound
        return [c for c in _in_order(self._problems) if c.problem.ambiguous or not skipped]

    def _share(self, cause: _Cause) -> str:
        return f"{cause.records:,} of {self._records:,} record{'s' if self._records > 1 else ''}"


def stop_if_wrong(run: Run, sifted: Sifted) -> None:
    causes, strict = Causes(run, sifted), sifted.training.options.strict
    lines = [*(run.doubts if strict else ()), *causes.of_records(), *causes.of_length()]
    closing = " ".join(causes.ways_on())
    if len(lines) == 1:
        raise BuildStopped(f"{lines[0]} {closing}".rstrip())
    if lines:
        raise BuildStopped(*lines, *filter(None, [closing]))


def _add(causes: dict[str, _Cause], key: str, new: _Cause) -> None:
    if key in causes:
        earlier = min(causes[key], new, key=lambda cause: cause.first)
        new = replace(earlier, records=causes[key].records + new.records)
    causes[key] = new


def _in_order(causes: dict[str, _Cause]) -> list[_Cause]:
    return sorted(causes.values(), key=lambda cause: cause.first)
