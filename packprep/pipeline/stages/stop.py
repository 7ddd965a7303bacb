"""Stops a build whose result would be wrong, once, with every cause and the choices for each.

    chats.jsonl, line 1: tool calls dropped by the template (103 of 103 records). Pass a ...
    chats.jsonl, line 4: too long for rows of 4,096 tokens (40 of 103 records, with ...
    --no-strict only warns of lost or ambiguous content.

The causes are collected after the select stage, so a record that is excluded stops nothing.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from packprep.errors import PackprepError
from packprep.formats.statistics import EXCLUDED, FILTERED
from packprep.pipeline.ledger import BAD_RECORD, TOO_LONG, Ledger, Problem
from packprep.pipeline.readers.base import SKIP_HINT
from packprep.pipeline.readers.registry import READERS
from packprep.pipeline.stages.chunk_files import ChunkOrigin, RecordTexts
from packprep.pipeline.stages.encode import as_sentence
from packprep.pipeline.stages.run import PipelineRun
from packprep.pipeline.stages.select import Selection

# Every bad record may be bad in another way, so a message lists only this many causes.
_MOST_CAUSES = 20
# Bad records are listed as one cause if their messages differ only in numbers and quoted values.
_PARTICULARS = re.compile(r"\d+|(?<!\w)'[^']*'|\"[^\"]*\"")


class BuildStopped(PackprepError):
    """The input would be trained on wrongly. The arguments are the lines of the message."""

    def __str__(self) -> str:
        return "\n".join(self.args)


class StoppedAtLongRecords(BuildStopped):
    """One of the causes is settled by --overflow or --seq-len, which need no new tokens."""


def stop_if_wrong(run: PipelineRun, ledger: Ledger, selection: Selection) -> None:
    """Raises BuildStopped if there is any cause. The `ledger` is that of the encode stage."""
    doubts = run.doubts if run.options.strict else []
    if not (doubts or ledger.forbidden_findings(run.options)):
        return  # This spares the usual build a pass over all its records.
    causes = StopCauses(run, selection)
    on_length = causes.describe_length()
    lines = [*doubts, *causes.describe_records(), *on_length]
    if not lines:
        return
    closing = " ".join(causes.general_advice())
    if closing and len(lines) == 1:
        lines[0] += f" {closing}"
    elif closing:
        lines.append(closing)
    raise StoppedAtLongRecords(*lines) if on_length else BuildStopped(*lines)


class _RecordPlace(NamedTuple):
    """Where a record lies. Places sort in the order of the input."""

    source: int
    line: int
    description: str


@dataclass
class _Cause:
    """A problem, with the first record that has it and the number of those that do."""

    problem: Problem
    first: _RecordPlace
    count: int


class StopCauses:
    """Collects the causes from the lists that the encode stage has left of every record."""

    def __init__(self, run: PipelineRun, selection: Selection, sampled: bool = False) -> None:
        self._run = run
        self._options = selection.training.options
        self._sampled = sampled
        # Each of these has a cause for each thing that is wrong.
        self._bad_records: dict[str, _Cause] = {}
        self._problems: dict[str, _Cause] = {}
        self._too_long: dict[str, _Cause] = {}

        self._kinds: set[str] = set()
        self._record_count = 0
        self._tokens = 0
        self._too_long_tokens = 0
        self._needed_seq_len = 0
        # Whether any record is of use at some length, fits at this length, or loses no content
        self._any_usable = False
        self._any_fitting = False
        self._any_lossless = False

        for side in selection.sides:
            for origin in side.origins:
                for records, texts in origin.chunk.read_batches(run.runtime.work):
                    self._add_batch(origin, records, texts)

    def _add_batch(self, origin: ChunkOrigin, records: np.ndarray, texts: RecordTexts) -> None:
        locate = partial(self._locate, origin, records, texts)
        # A repacked dataset lists the bad records of its first build, which were settled then.
        is_repacked = bool(texts.sources)
        for index, message in texts.details.items():
            if texts.reasons.get(index) == BAD_RECORD and not is_repacked:
                cause = _Cause(Problem(message), locate(index), 1)
                _merge_cause(self._bad_records, _PARTICULARS.sub("", message), cause)

        is_usable = records["needed"] > 0
        is_lossless = is_usable.copy()
        for problem, indexes in texts.problems:
            # A bad record is not trained on, so it does not matter how it was meant.
            settled = (EXCLUDED, BAD_RECORD) if problem.ambiguous else (EXCLUDED,)
            unsettled = [index for index in indexes if texts.reasons.get(index) not in settled]
            if unsettled:
                cause = _Cause(problem, locate(unsettled[0]), len(unsettled))
                _merge_cause(self._problems, problem.what, cause)
            if not problem.ambiguous:
                is_lossless[indexes] = False

        too_long = np.flatnonzero(is_usable & (records["kept"] == 0))
        if len(too_long):
            cause = _Cause(Problem(TOO_LONG), locate(too_long[0]), len(too_long))
            _merge_cause(self._too_long, TOO_LONG, cause)

        self._kinds.add(texts.kind)
        self._record_count += len(records) - list(texts.reasons.values()).count(FILTERED)
        self._tokens += int(records["length"].sum())
        self._too_long_tokens += int(records["length"][too_long].sum())
        if self._options.overflow_for(texts.kind) == "error":  # Text that is split needs no room.
            self._needed_seq_len = max(self._needed_seq_len, int(records["needed"].max(initial=0)))
        self._any_usable |= bool(is_usable.any())
        self._any_fitting |= bool(records["kept"].any())
        self._any_lossless |= bool(is_lossless.any())

    def _locate(
        self, origin: ChunkOrigin, records: np.ndarray, texts: RecordTexts, index: int
    ) -> _RecordPlace:
        part = origin.parts[records["part"][index]]
        line = int(records["line"][index])
        if texts.sources and texts.source_codes:
            within = f"from {texts.sources[texts.source_codes[index]]}:{line}"
        elif self._sampled:  # The lines before a sampled record were not counted.
            within = "a sampled record"
        else:
            line += part.lines_before
            within = f"{READERS[self._run.sources[part.source].format].unit} {line}"
        return _RecordPlace(part.source, line, f"{part.path}, {within}")

    def describe_records(self) -> list[str]:
        """Returns a line for each cause that would remain at any row length."""
        lines = []
        if self._options.on_bad_record == "error":
            for cause in _in_input_order(self._bad_records):
                sentence = as_sentence(cause.problem.what)
                if cause.count > 1:
                    sentence = f"{sentence[:-1]} ({self._describe_count(cause)}){sentence[-1]}"
                lines.append(f"{cause.first.description}: {sentence}")
        for cause in self._forbidden_problems():
            problem = cause.problem
            is_sparse = cause.count < self._record_count
            fix = problem.fix_if_sparse if is_sparse and problem.fix_if_sparse else problem.fix
            count = self._describe_count(cause)
            lines.append(f"{cause.first.description}: {problem.what} ({count}). {fix}.")
        if len(lines) > _MOST_CAUSES:
            lines[_MOST_CAUSES:] = [f"There are {len(lines) - _MOST_CAUSES:,} more causes."]
        return lines

    def describe_length(self) -> list[str]:
        """Returns a line on the records that are too long, if they stop the build."""
        options = self._options
        cause = self._too_long.get(TOO_LONG)
        if cause is None or not options.stops_at_long_records:
            return []
        has_text = "text" in self._kinds
        limit = f"rows of {options.seq_len:,} tokens"
        advice = f"Pass --seq-len {self._needed_seq_len} to keep them whole"
        if not has_text:
            advice += ", or leave --seq-len out"
        if self._needed_seq_len <= options.row_capacity:
            limit, advice = "--max-doc-len", "Leave --max-doc-len out to keep them whole"
        elif options.max_doc_len:
            limit = f"--max-doc-len or {limit}"
            advice += "; --max-doc-len must go too"
        share = self._too_long_tokens / self._tokens
        percent = f"{share:.0%}" if share >= 0.01 else "under 1%"
        line = (
            f"{cause.first.description}: too long for {limit} "
            f"({self._describe_count(cause)}, with {percent} of the tokens). {advice}. "
            f"Or pass --overflow {', '.join(self._overflow_choices())}."
        )
        if "keep-turns" in self._overflow_choices():
            line += (
                " keep-turns drops a chat whose first answer does not fit, so it keeps no long "
                "single-turn chat."
            )
        if has_text and options.overflow is None:
            line += " That holds for long text too, unless you build the text apart."
        return [line]

    def _overflow_choices(self) -> Iterator[str]:
        if self._kinds == {"text"}:
            yield "split"
        if self._any_fitting:
            yield "drop"
        if self._kinds == {"chat"}:
            yield "keep-turns"
        if any(column.scored_by for column in self._run.conversion.kept):
            yield "keep-start"  # A score holds only after the tokens that came before it.
        elif not self._options.fim:
            yield "keep-start or keep-end"

    def general_advice(self) -> Iterator[str]:
        """Yields sentences on the flags that settle several causes at once."""
        options = self._options
        problems = self._forbidden_problems()
        if options.on_bad_record == "error":
            if self._bad_records and self._any_usable:
                yield SKIP_HINT
            has_losses = any(not cause.problem.ambiguous for cause in problems)
            if has_losses and self._any_lossless:
                yield "--on-bad-record skip drops every record that would lose content."
        if problems or (options.strict and self._run.doubts):
            yield "--no-strict only warns of lost or ambiguous content."
            if not options.automatic_seq_len and "text" not in self._kinds:
                yield "A choice that adds text makes records longer; without --seq-len, all fit."

    def _forbidden_problems(self) -> list[_Cause]:
        if not self._options.strict:
            return []
        causes = _in_input_order(self._problems)
        # Skipping a record settles its loss, unless no record would be left.
        if self._options.skips_losses and self._any_lossless:
            return [cause for cause in causes if cause.problem.ambiguous]
        return causes

    def _describe_count(self, cause: _Cause) -> str:
        noun = "records" if self._record_count > 1 else "record"
        return f"{cause.count:,} of {self._record_count:,} {noun}"


def _merge_cause(causes: dict[str, _Cause], key: str, new: _Cause) -> None:
    """Adds a cause. If one has the same key, the earlier of the two stands for both."""
    old = causes.get(key)
    if old:
        earlier = new if new.first < old.first else old
        new = _Cause(earlier.problem, earlier.first, old.count + new.count)
    causes[key] = new


def _in_input_order(causes: dict[str, _Cause]) -> list[_Cause]:
    return sorted(causes.values(), key=lambda cause: cause.first)
