"""Arrays of poses: as users give them, as kernels hold them, and as rotation matrices."""

import numpy as np

from distbp.errors import InputError
from distbp.jit import kernel
from distbp.slam import lie

QUATERNION_SLACK = 0.5  # in length: rounding to one decimal moves it by 0.1, a wrong column by more


def identity(count: int, dimensions: int) -> np.ndarray:
    states = np.zeros((count, 4 if dimensions == 2 else 7))
    states[:, 2 if dimensions == 2 else 6] = 1  # the cosine, or qw
    return states


def to_states(values: np.ndarray, dimensions: int) -> np.ndarray:
    """Return states from rows of points, of (x, y, angle), or of (x, y, z, qx, qy, qz, qw)."""
    states = identity(len(values), dimensions)
    states[:, :dimensions] = values[:, :dimensions]
    if values.shape[1] == 3 and dimensions == 2:
        states[:, 2], states[:, 3] = np.cos(values[:, 2]), np.sin(values[:, 2])
    elif values.shape[1] == 7:
        lengths = np.linalg.norm(values[:, 3:], axis=1, keepdims=True)
        if (np.abs(lengths - 1) > QUATERNION_SLACK).any():
            raise InputError("a quaternion (qx, qy, qz, qw) must have a length near 1")
        states[:, 3:] = values[:, 3:] / lengths
    return states


def from_states(states: np.ndarray) -> np.ndarray:
    if states.shape[1] == 4:
        return np.column_stack((states[:, :2], np.arctan2(states[:, 3], states[:, 2])))
    return np.hstack((states[:, :3], states[:, 3:] * np.where(states[:, 6:] < 0, -1, 1)))


def matrices(states: np.ndarray) -> np.ndarray:
    if states.shape[1] == 4:
        return states[:, [2, 3, 3, 2]].reshape(-1, 2, 2) * [[1, -1], [1, 1]]
    out = np.empty((len(states), 3, 3))
    _fill_matrices(np.ascontiguousarray(states), out)
    return out


@kernel
def _fill_matrices(states: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(states)):
        _, v, w = lie.load(states, row)
        for a in range(3):
            out[row, 0, a], out[row, 1, a], out[row, 2, a] = lie.rotate(v, w, lie.axis(a))


def nearest_rotations(m: np.ndarray) -> np.ndarray:
    """Return the rotation part of the states nearest to matrices of any scale."""
    if m.shape[1] == 2:
        angles = np.arctan2(m[:, 1, 0] - m[:, 0, 1], m[:, 0, 0] + m[:, 1, 1])
        return np.column_stack((np.cos(angles), np.sin(angles)))
    m = m / np.maximum(np.abs(m).max(axis=(1, 2), keepdims=True), 1e-300)
    out = np.empty((len(m), 4))
    _nearest_quaternions(np.ascontiguousarray(m), np.empty((2, 4, 4)), out)
    return out


@kernel
def _nearest_quaternions(m: np.ndarray, work: np.ndarray, out: np.ndarray) -> None:
    """trace(R' M) is a quadratic form in the quaternion; squaring finds its top eigenvector."""
    for k in range(len(m)):
        form, trace = work[0], m[k, 0, 0] + m[k, 1, 1] + m[k, 2, 2]
        for i in range(3):
            for j in range(3):
                form[i, j] = m[k, i, j] + m[k, j, i] + (4 - trace) * (i == j)
            a, b = (i + 2) % 3, (i + 1) % 3
            form[i, 3] = form[3, i] = m[k, a, b] - m[k, b, a]
        form[3, 3] = trace + 4
        # The 256th power leaves only rounding of any eigenvalue below 0.86 of the top one.
        for turn in range(8):
            old, new = work[turn & 1], work[1 - (turn & 1)]
            unit = 1 / (old[0, 0] + old[1, 1] + old[2, 2] + old[3, 3]) ** 2
            for i in range(4):
                for j in range(4):
                    total = 0.0
                    for n in range(4):
                        total += old[i, n] * old[n, j]
                    new[i, j] = unit * total
        best = 3
        for i in range(3):
            best = i if form[i, i] > form[best, best] else best
        x, y, z, w = form[best, 0], form[best, 1], form[best, 2], form[best, 3]
        length = np.sqrt(x * x + y * y + z * z + w * w)
        for i in range(4):
            out[k, i] = form[best, i] / length
