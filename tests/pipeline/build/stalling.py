"""A build, run as a script, that stands still at a chosen point so that a test can kill it there.

Usage: stalling.py INPUT OUT POINT COUNT [SCHEDULER]. At the COUNTth call of POINT it prints
"stalled", and waits until its input closes. POINT is a stage's name,
or "move" for publishing.
"""

import sys
from contextlib import contextmanager

from packprep import PackprepError
from packprep.pipeline.build.output import Output
from packprep.pipeline.progress.observer import Observer
from packprep.storage.paths import as_location
from tests.building import build_in_pieces

source, out, point, count, *scheduler = sys.argv[1:]
calls = []


def reach(name):
    if name == point:
        calls.append(name)
        if len(calls) == int(count):
            print("stalled", flush=True)
        if len(calls) >= int(count):
            sys.stdin.readline()


class Stalling(Observer):
    @contextmanager
    def stage(self, name, total, unit):
        yield lambda amount: amount and reach(name)


def move(self, *arguments, original=Output._move):
    reach("move")
    original(self, *arguments)


Output._move = move
keywords = {"observer": Stalling(), "overwrite": True, "scheduler": next(iter(scheduler), None)}
try:
    build_in_pieces(source, as_location(out), workers=2, **keywords)
except PackprepError as error:
    sys.exit(f"error: {error}")
