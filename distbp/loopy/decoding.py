"""Reading an assignment off max-product messages, each variable given the earlier choices.

On a tree this is optimal under ties as long as the decided variables stay connected. A *fragment*
is a connected part of one shard. Fragments take turns in breadth-first order, never at the same
time as a neighbour, and each starts where it touches one that has had its turn.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from distbp.kernels import cutting, sweep
from distbp.loopy.forms import Form
from distbp.loopy.splitting import rings
from partitioner.traversal import breadth_first


@dataclasses.dataclass(frozen=True)
class Fragments:
    """One shard's fragments, and by neighbour the fragment of each message on the link."""

    count: int
    exports: dict[int, np.ndarray]
    ghosts: dict[int, np.ndarray]


class Decoder:
    """Decodes one shard. Its messages carry the choices until `finish` puts them back."""

    def __init__(self, form: Form) -> None:
        self._form, structure, layout = form, form.structure, form.layout
        positions = structure.slot_positions()
        scopes = [positions[structure.slots_of(factors)].T.copy() for factors in structure.factors]
        self._rings = rings(len(layout.order), scopes)
        found = breadth_first(*self._rings)
        self._fragment = np.empty(len(layout.order), np.uint32)
        self._fragment[found.order] = found.component
        block_position = layout.chunk_position[layout.block_chunk]
        self.fragments = Fragments(
            int(found.component[-1]) + 1 if len(layout.order) else 0,
            {n: self._fragment[positions[link.exports]] for n, link in structure.links.items()},
            {
                n: self._fragment[slice(*block_position[[link.blocks.start, link.blocks.stop]])]
                for n, link in structure.links.items()
            },
        )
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
    first = np.cumsum([0, *(shard.count for shard in shards)])
    # For each ghost of each shard: its fragment, and the fragment of the variable it stands for.
    pairs = [
        np.concatenate(
            [np.empty((0, 2), np.int64)]
            + [
                np.stack((first[number] + here, first[n] + shards[n].exports[number]), axis=-1)
                for n, here in shard.ghosts.items()
            ]
        )
        for number, shard in enumerate(shards)
    ]
    starts, neighbours = rings(first[-1], [pair.astype(np.uint32) for pair in pairs])
    turns = np.full(first[-1], -1, np.int64)
    cutting.take_turns(breadth_first(starts, neighbours).order, starts, neighbours, turns)
    return [
        (turns[first[number] : first[number + 1]], np.flatnonzero(turns[there] < turns[here]))
        for number, (here, there) in enumerate(pair.T for pair in pairs)
    ]
