"""Generated pose graphs: a vehicle that wanders the streets of a square city."""

import math

import numpy as np

from distbp.errors import InputError
from distbp.slam.graph import PoseGraph

MAX_POSES = 100_000_000  # solving takes 3.2 GB for each million
_BLOCK = 4  # steps between crossings


def city(poses: int, noise: float = 1.0, seed: int = 0) -> tuple[PoseGraph, np.ndarray]:
    """Generate a planar graph whose guess is its odometry.

    A loop closes whenever the vehicle returns to a place.

    Parameters
    ----------
    poses : int
        How many poses it has, from 2 to 100,000,000.
    noise : float
        Measurements have deviations of 0.05 `noise` in position and 0.01 `noise` in angle.
    seed : int
        The seed of the route and of the noise.

    Returns
    -------
    graph : PoseGraph
        The measurements and the guesses.
    truth : ndarray
        (poses, 3) true poses.

    Raises
    ------
    InputError
        If `poses` or `noise` is out of range.
    """
    if not (2 <= poses <= MAX_POSES and 0 < noise < math.inf):
        raise InputError(f"a city needs 2 to {MAX_POSES:,} poses and a positive noise")
    random, side = np.random.default_rng(seed), _BLOCK * (2 + int(math.sqrt(poses) / 3))
    turns = random.choice([0, 1, 3], -(-poses // _BLOCK), p=[0.6, 0.2, 0.2])
    walk = np.cumsum(np.array([1, 1j, -1, -1j])[np.cumsum(turns) % 4].repeat(_BLOCK)[:poses])
    walk = np.append(0, walk)
    # The walk is reflected at the walls.
    x, y = (side - np.abs(axis % (2 * side) - side) for axis in (walk.real, walk.imag))
    places, heading = (x + 1j * y)[:-1], np.angle(np.diff(x + 1j * y))

    cells = (x * (side + 1) + y)[:-1]
    visits = np.argsort(cells, kind="stable")
    returns = np.stack((visits[:-1], visits[1:]), axis=1)[np.diff(cells[visits]) == 0]
    odometry = np.arange(poses - 1)[:, None] + [0, 1]
    pairs = np.concatenate((odometry, returns[np.argsort(returns[:, 1])]))
    i, j = pairs.T
    deviations = noise * np.array([0.05, 0.05, 0.01])
    step = (places[j] - places[i]) * np.exp(-1j * heading[i])
    measured = np.column_stack((step.real, step.imag, heading[j] - heading[i]))
    measured += deviations * random.standard_normal(measured.shape)
    measured[:, 2] = np.angle(np.exp(1j * measured[:, 2]))

    turns = np.exp(1j * (heading[0] + np.append(0, np.cumsum(measured[: poses - 1, 2]))))
    track = np.append(0, np.cumsum(turns[:-1] * (measured[: poses - 1, :2] @ [1, 1j])))
    graph = PoseGraph(2)
    graph.add_poses(np.arange(poses), np.column_stack((track.real, track.imag, np.angle(turns))))
    graph.add_edges(pairs, measured, np.diag(deviations**-2))
    return graph, np.column_stack((places.real, places.imag, heading))
