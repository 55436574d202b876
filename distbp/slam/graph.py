"""A pose graph as the user states it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from distbp.errors import InputError
from distbp.gaussian.graph import symmetric
from distbp.gaussian.indexed import require_same_index
from distbp.model.arrays import finite, integers, rectangular

_LARGEST = 1e100  # so that squares stay finite


class Measurements(NamedTuple):
    ids: np.ndarray  # (count, 2), or (count, 1) for those taken in the world's frame
    values: np.ndarray
    information: np.ndarray


class PoseGraph:
    """Poses are rows (x, y, angle) or (x, y, z, qx, qy, qz, qw); ids are any 64-bit integers.

    Poses and landmarks that measurements mention need not be added. Information matrices have the
    translation first, and are one for all or one each. With `separate_landmark_ids`, a landmark
    may have the same id as a pose; `fix` and position fixes cannot name such an id.
    """

    def __init__(self, dimensions: int = 2, separate_landmark_ids: bool = False) -> None:
        if dimensions not in (2, 3):
            raise InputError(f"a pose graph has 2 or 3 dimensions, not {dimensions}")
        self.dimensions, self.tangent = dimensions, 3 * (dimensions - 1)
        self.pose_width = 3 if dimensions == 2 else 7
        self.poses: list[tuple[np.ndarray, np.ndarray]] = []  # ids, guesses
        self.landmarks: list[tuple[np.ndarray, np.ndarray]] = []
        self.edges: list[Measurements] = []
        self.observations: list[Measurements] = []
        self.priors: list[Measurements] = []
        self.position_fixes: list[Measurements] = []
        self.fixed = np.empty(0, np.int64)
        self.separate_landmark_ids = separate_landmark_ids
        self.dialect: str | None = None  # of the file that it was read from
        self.equivalences = 0  # EQUIV lines of a TORO file, which have no effect
        self.skipped_lines = 0  # of sensor data
        self.missing_information = 0  # lines whose information was taken as the identity

    def __repr__(self) -> str:
        edges, seen = (sum(len(m.ids) for m in kind) for kind in (self.edges, self.observations))
        return f"PoseGraph({self.dimensions}D, {edges:,} edges, {seen:,} observations)"

    def add_poses(self, ids: ArrayLike, guesses: ArrayLike) -> None:
        require_same_index(ids, guesses, "the ids and the guesses")
        listed = _ids(ids, 1)[:, 0]
        self.poses.append((listed, _values(guesses, "poses", (len(listed), self.pose_width))))

    def add_landmarks(self, ids: ArrayLike, guesses: ArrayLike) -> None:
        require_same_index(ids, guesses, "the ids and the guesses")
        listed = _ids(ids, 1)[:, 0]
        self.landmarks.append(
            (listed, _values(guesses, "landmarks", (len(listed), self.dimensions)))
        )

    def add_edges(self, pairs: ArrayLike, poses: ArrayLike, information: ArrayLike) -> None:
        """For each pair (i, j), pose j as seen from pose i."""
        self.edges.append(_measure(pairs, 2, poses, self.pose_width, information, self.tangent))

    def add_observations(self, pairs: ArrayLike, points: ArrayLike, information: ArrayLike) -> None:
        """For each pair (pose, landmark), the landmark in the pose's frame."""
        d = self.dimensions
        self.observations.append(
            _measure(pairs, 2, points, d, information, d, not self.separate_landmark_ids)
        )

    def add_priors(self, ids: ArrayLike, poses: ArrayLike, information: ArrayLike) -> None:
        self.priors.append(_measure(ids, 1, poses, self.pose_width, information, self.tangent))

    def add_position_fixes(self, ids: ArrayLike, points: ArrayLike, information: ArrayLike) -> None:
        """Measured positions of poses or landmarks, such as from GPS."""
        self.position_fixes.append(
            _measure(ids, 1, points, self.dimensions, information, self.dimensions)
        )

    def pose_ids(self) -> list[np.ndarray]:
        """Arrays with all the ids that are used for poses, repeats included."""
        named = [ids for ids, *_ in (*self.poses, *self.edges, *self.priors)]
        return named + [seen.ids[:, 0] for seen in self.observations]

    def fix(self, ids: ArrayLike) -> None:
        """Hold poses or landmarks at their guesses."""
        self.fixed = np.union1d(self.fixed, _ids(ids, 1))


def _ids(given: ArrayLike, width: int, distinct: bool = True) -> np.ndarray:
    given = rectangular(given, "ids")
    ids = np.array(integers(given, "ids"))
    if given.dtype == np.uint64 and (ids < 0).any():
        raise InputError("ids must be below 2^63")
    if width == 2 and ids.size and ids.shape[-1:] != (2,):
        raise InputError(f"pairs must have the shape (count, 2), not {ids.shape}")
    ids = ids.reshape(-1, width)
    if width == 2 and distinct and (same := ids[:, 0] == ids[:, 1]).any():
        raise InputError(f"a measurement joins {ids[same][0, 0]} to itself")
    return ids


def _values(given: ArrayLike, what: str, shape: tuple[int, ...]) -> np.ndarray:
    values = finite(given, what, shape) if shape[0] else np.empty(shape)
    if max(values.max(initial=0), -values.min(initial=0)) > _LARGEST:
        raise InputError(f"{what} must not pass {_LARGEST:g}")
    return values


def _measure(
    named: ArrayLike,
    ends: int,
    values: ArrayLike,
    width: int,
    information: ArrayLike,
    size: int,
    distinct: bool = True,
) -> Measurements:
    require_same_index(named, values, "the ids and the measurements")
    ids = _ids(named, ends, distinct)
    matrices = symmetric(
        _values(information, "the information", (len(ids), size, size)), "an information matrix"
    )
    return Measurements(ids, _values(values, "measurements", (len(ids), width)), matrices)
