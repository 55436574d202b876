"""Generated pose graphs: a vehicle that wanders the streets of a square city."""

import math

import numpy as np

from distbp.errors import InputError
from distbp.slam.graph import PoseGraph

MAX_POSES = 100_000_000
_BLOCK = 4  # steps between crossings


def city(poses: int, noise: float = 1.0, seed: int = 0) -> tuple[PoseGraph, np.ndarray]:
    """A planar graph whose guess is its odometry, and the true poses.

    A loop closes whenever the vehicle returns to a place. Measurements have deviations of
    0.05 `noise` in position and 0.01 `noise` in angle.
    """
    if not (2 <= poses <= MAX_POSES and 0 < noise < math.inf):
        raise InputError(f"a city needs 2 to {MAX_POSES:,} poses and a positive noise")
    random, side = np.random.default_rng(seed), _BLOCK * (2 + int(math.sqrt(poses) / 3))
    turns = random.choice([0, 1, 3], -(-poses // _BLOCK), p=[0.6, 0.2, 0.2])
    walk = np.cumsum(np.array([1, 1j, -1, -1j])[np.cumsum(turns) % 4].repeat(_BLOCK)[:poses])
    walk = np.append(0, walk)
    x, y = (
        side - np.abs(axis % (2 * side) - side) for axis in (walk.real, walk.imag)
    )  # reflected at the walls
    places, heading = (x + 1j * y)[:-1], np.angle(np.diff(x + 1j * y))

    cells = (x * (side + 1) + y)[:-1]
    visits = np.argsort(cells, kind="stable")
    returns = np.stack((visits[:-1], visits[1:]), axis=1)[np.diff(cells[visits]) == 0]
    pairs = np.concatenate(
        (np.arange(poses - 1)[:, None] + [0, 1], returns[np.argsort(returns[:, 1])])
    )
    i, j = pairs.T
    deviations = noise * np.array([0.05, 0.05, 0.01])
    step = (places[j] - places[i]) * np.exp(-1j * heading[i])
    measured = np.column_stack((step.real, step.imag, heading[j] - heading[i]))
    measured += deviations * random.standard_normal(measured.shape)
    measured[:, 2] = np.angle(np.exp(1j * measured[:, 2]))

    angles = heading[0] + np.append(0, np.cumsum(measured[: poses - 1, 2]))
    track = np.append(
        0, np.cumsum(np.exp(1j * angles[:-1]) * (measured[: poses - 1, :2] @ [1, 1j]))
    )
    graph = PoseGraph(2)
    graph.add_poses(
        np.arange(poses), np.column_stack((track.real, track.imag, np.angle(np.exp(1j * angles))))
    )
    graph.add_edges(pairs, measured, np.diag(deviations**-2))
    return graph, np.column_stack((places.real, places.imag, heading))
