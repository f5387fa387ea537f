"""Tells a capture of the CUDA graphs that are recorded, and of the step at which each is replayed."""

import itertools
import weakref
from typing import Any

from ._imports import before
from ._notes import current_capture, note
from ._places import Places


class Graphs:
    def __init__(self, places: Places) -> None:
        self._places = places
        self._numbers = itertools.count(1)
        self._known: weakref.WeakKeyDictionary[Any, tuple[str, int]] = weakref.WeakKeyDictionary()

    def follow(self) -> None:
        before("torch.cuda.graphs", "CUDAGraph.capture_begin", self._begin)
        before("torch.cuda.graphs", "CUDAGraph.capture_end", lambda *_: note("graph", "0"))
        before("torch.cuda.graphs", "CUDAGraph.replay", self._replay)

    def _begin(self, graph: object, *_: object) -> None:
        self._known[graph] = current_capture(), next(self._numbers)
        note("graph", str(self._known[graph][1]))

    def _replay(self, graph: object) -> None:
        capture, number = self._known.get(graph, (None, 0))
        if capture == current_capture():
            note("replay", f"{number} {self._places.step}")
        else:
            note("blind", "a CUDA graph that was recorded before the capture was replayed, unseen")
