"""Reading an assignment off max-product messages, each variable given the earlier choices.

On a tree this is optimal under ties as long as the decided variables stay connected. A *fragment*
is a connected part of one shard. Fragments take turns in breadth-first order, never at the same
time as a neighbour, and each starts where it touches one that has had its turn.
"""

from collections.abc import Sequence

import numpy as np

from distbp.kernels import cutting, sweep
from distbp.methods.loopy.messages import Messages
from distbp.model.components import rings
from distbp.sharding import fragments
from distbp.sharding.fragments import Fragments
from partitioner.traversal import breadth_first


class Decoder:
    """Decodes one shard. Its messages carry the choices until `finish` puts them back."""

    def __init__(self, form: Messages) -> None:
        self._form, structure, layout = form, form.structure, form.layout
        scopes = structure.position_scopes()
        self._rings = rings(len(layout.order), scopes)
        self._fragment, self.fragments = fragments.find(structure, scopes)
        self._saved = form.state.messages.copy()
        self._states = np.zeros(structure.variables, np.int64)

    def plan(self, turns: np.ndarray, entries: np.ndarray) -> None:
        """Each fragment's turn, and the ghosts (counted from 0) at which fragments start."""
        own, layout = self._form.structure.variables, self._form.layout
        order = breadth_first(*self._rings, roots=own + entries).order
        order = order[order < own]
        turn = turns[self._fragment[order]]
        by_turn = np.argsort(turn, kind="stable")
        self._order, self._turns = order[by_turn], turn[by_turn]
        chunks = np.arange(len(layout.chunk_degree), dtype=np.uint32)
        self._chunks = chunks.repeat(np.diff(layout.chunk_position))

    def decode(self, turn: int) -> None:
        form = self._form
        positions = self._order[slice(*np.searchsorted(self._turns, [turn, turn + 1]))]
        sweep.decode(form.algebra, form.layout, form.state, positions, self._chunks, self._states)

    def finish(self) -> np.ndarray:
        self._form.state.messages[:] = self._saved
        return self._states


def take_turns(shards: Sequence[Fragments]) -> list[tuple[np.ndarray, np.ndarray]]:
    """The arguments of `Decoder.plan` for each shard."""
    first, pairs = fragments.links(shards)
    starts, neighbours = rings(first[-1], pairs)
    turns = np.full(first[-1], -1, np.int64)
    cutting.take_turns(breadth_first(starts, neighbours).order, starts, neighbours, turns)
    return [
        (turns[first[number] : first[number + 1]], np.flatnonzero(turns[there] < turns[here]))
        for number, (here, there) in enumerate(pair.T for pair in pairs)
    ]
