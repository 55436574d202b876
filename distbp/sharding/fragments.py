"""Fragments: the connected parts of a shard, and how they join into the graph's components."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from distbp.model import components
from distbp.sharding.structure import Structure


@dataclasses.dataclass(frozen=True)
class Fragments:
    """One shard's fragments, and by neighbour the fragment of each message on the link."""

    count: int
    exports: dict[int, np.ndarray]
    ghosts: dict[int, np.ndarray]


def find(structure: Structure, scopes: list[np.ndarray]) -> tuple[np.ndarray, Fragments]:
    """Return the fragment of each position, given `Structure.position_scopes`."""
    layout, positions = structure.layout, structure.slot_positions()
    labels, count = components.label(len(layout.order), scopes)
    links = structure.links.items()
    return labels, Fragments(
        count,
        {neighbour: labels[positions[link.exports]] for neighbour, link in links},
        {neighbour: labels[positions[structure.ghost_slots(link)]] for neighbour, link in links},
    )


def links(shards: Sequence[Fragments]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Number the fragments of all shards in a row.

    Returns each shard's first number, (shards + 1,), and for each shard (ghosts, 2): the fragment
    of each ghost, and that of the variable which it stands for.
    """
    first = np.cumsum([0, *(shard.count for shard in shards)])
    return first, [
        np.concatenate(
            [np.empty((0, 2), np.int64)]
            + [
                np.stack((first[number] + here, first[n] + shards[n].exports[number]), axis=-1)
                for n, here in shard.ghosts.items()
            ]
        ).astype(np.uint32)
        for number, shard in enumerate(shards)
    ]


def join(shards: Sequence[Fragments]) -> tuple[list[np.ndarray], int]:
    """Return for each shard the component of each fragment, and the number of components."""
    first, pairs = links(shards)
    labels, count = components.label(first[-1], pairs)
    return np.split(labels, first[1:-1]), count
