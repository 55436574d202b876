"""A pose graph in the form that is solved: numbered nodes, whitened factors, a fixed gauge."""

import numpy as np

from distbp.errors import InputError
from distbp.exact.trees import inverse, moralise
from distbp.slam import poses, residuals
from distbp.slam.graph import PoseGraph
from distbp.slam.residuals import GAUGE, POINT, POSE, Factors
from partitioner.traversal import breadth_first

_CLIPPED = 1e-9  # a negative eigenvalue becomes this share of the largest
_PIN = 1e4  # the gauge's stiffness, over that of the anchor's factors


class Problem:
    """Nodes are numbered by rising id. The last is the world: fixed, at the identity."""

    def __init__(self, graph: PoseGraph, half_angle: bool) -> None:
        self.dimensions, self.tangent = graph.dimensions, graph.tangent
        self._number_nodes(graph)
        self._whiten(graph, half_angle)
        self.anchors: list[int] = []
        self.adrift: list[np.ndarray] = []  # components that only measured positions hold in place
        self._fix_gauge()

    def evaluate(
        self,
        states: np.ndarray,
        loss: int = 0,
        scale: float = 1.0,
        active: np.ndarray | None = None,
    ) -> tuple[float, np.ndarray]:
        """The cost, and each factor's r' W r."""
        return self._linearise(self.factors, states, active, loss, scale, np.empty(0))

    def linearised(self, states: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """(factors, tangent, 2 tangent + 1): their whitened Jacobians, then their residuals."""
        out = np.empty((len(factors), self.tangent, 2 * self.tangent + 1))
        chosen = Factors(*(column[factors] for column in self.factors))
        self._linearise(chosen, states, None, 0, 1.0, out.ravel())
        return out

    def _linearise(
        self,
        factors: Factors,
        states: np.ndarray,
        active: np.ndarray | None,
        loss: int,
        scale: float,
        out: np.ndarray,
    ) -> tuple[float, np.ndarray]:
        squares, raw = np.empty(len(factors.kind)), np.zeros((self.tangent, 2 * self.tangent + 1))
        active = np.ones(len(squares), bool) if active is None else active
        given = (states, active, loss, scale, raw, squares, out)
        return residuals.linearise((0,) * self.dimensions, factors, *given), squares

    def components(self, chosen: np.ndarray) -> np.ndarray:
        """Each node's component under the `chosen` factors, numbered by lowest node."""
        ends = self.factors.ends[chosen]
        found = breadth_first(
            *moralise(self.world + 1, np.arange(0, ends.size + 1, 2), ends.ravel())
        )
        return found.component[inverse(found.order)].astype(np.int64)

    def _nodes(self, ids: np.ndarray) -> np.ndarray:
        consecutive = self.ids[-1] - len(self.ids) + 1 == self.ids[0]
        return ids - self.ids[0] if consecutive else np.searchsorted(self.ids, ids)

    def _number_nodes(self, graph: PoseGraph) -> None:
        posed = [ids for ids, *_ in (*graph.poses, *graph.edges, *graph.priors)]
        posed += [seen.ids[:, 0] for seen in graph.observations]
        marked = [ids for ids, _ in graph.landmarks] + [
            seen.ids[:, 1] for seen in graph.observations
        ]
        if not sum(ids.size for ids in posed):
            raise InputError("the graph has no poses")
        everything = np.concatenate(
            [*posed, *marked, *(m.ids for m in graph.position_fixes)], axis=None
        )
        low, span = int(everything.min()), int(everything.max()) - int(everything.min())
        self.ids = (
            low + np.flatnonzero(np.bincount(everything - low))
            if span < 4 * len(everything)
            else np.unique(everything)
        )
        self.world = count = len(self.ids)
        self.is_pose, self.fixed, self.guessed = (
            np.ones(count + 1, bool),
            *np.zeros((2, count + 1), bool),
        )
        for ids in marked:
            self.is_pose[self._nodes(ids)] = False
        for ids in posed if marked else ():
            for clash in ids[~self.is_pose[self._nodes(ids)]][:1]:
                raise InputError(f"{clash} is the id of both a pose and a landmark")
        for unknown in np.setdiff1d(graph.fixed, self.ids)[:1] if len(graph.fixed) else ():
            raise InputError(f"cannot fix {unknown}: there is no such pose or landmark")
        self.fixed[self._nodes(graph.fixed)] = self.fixed[count] = True
        self.guess = poses.identity(count + 1, self.dimensions)
        for ids, values in (*graph.poses, *graph.landmarks):
            nodes = self._nodes(ids)
            self.guess[nodes], self.guessed[nodes] = poses.to_states(values, self.dimensions), True

    def _whiten(self, graph: PoseGraph, half_angle: bool) -> None:
        kinds = (
            (graph.edges, POSE),
            (graph.observations, POINT),
            (graph.priors, POSE),
            (graph.position_fixes, POINT),
        )
        groups = [(group, kind) for listed, kind in kinds for group in listed]
        count = sum(len(group.ids) for group, _ in groups)
        f = self.factors = Factors(
            np.full((count, 2), self.world),
            np.empty(count, np.uint8),
            np.empty((count, self.guess.shape[1])),
            np.zeros((count, self.tangent, self.tangent)),
            np.zeros(count, bool),
        )
        self.full_rank, self.clipped, start = np.ones(count, bool), 0, 0
        for (ids, values, information), kind in groups:
            rows, start, size = (
                slice(start, start + len(ids)),
                start + len(ids),
                information.shape[1],
            )
            f.ends[rows, 2 - ids.shape[1] :], f.kind[rows] = self._nodes(ids), kind
            f.measured[rows], failed = (
                poses.to_states(values, self.dimensions),
                np.zeros(len(ids), bool),
            )
            residuals.square_roots(
                np.require(information, requirements=["C", "W"]), f.root[rows], failed
            )
            if failed.any():
                eigenvalues, axes = np.linalg.eigh(information[failed])
                scale = np.abs(eigenvalues).max(axis=1, keepdims=True)
                negative = eigenvalues < -1e-13 * scale
                kept = np.where(
                    negative, _CLIPPED * scale, eigenvalues * (eigenvalues > 1e-15 * scale)
                )
                f.root[rows][failed, :size, :size] = np.sqrt(kept)[..., None] * axes.swapaxes(1, 2)
                self.clipped += int(negative.any(axis=1).sum())
                self.full_rank[rows] = ~failed
        if half_angle and self.dimensions == 3:
            f.root[:, :, 3:] /= 2

    def _fix_gauge(self) -> None:
        """Fix each component's lowest pose, as far as nothing else holds the component."""
        f = self.factors
        absolute = f.ends[:, 0] == self.world
        component = self.components(~absolute)
        count = component[self.world]
        firsts = np.full(count + 1, self.world)
        np.minimum.at(firsts, component[self.is_pose], np.flatnonzero(self.is_pose))
        held, touched = np.zeros((2, count + 1), bool)
        held[component[self.fixed & self.is_pose]] = True
        held[component[f.ends[absolute & (f.kind == POSE) & self.full_rank, 1]]] = True
        touched[component[f.ends[absolute, 1]]] = touched[component[self.fixed]] = True
        self.anchors = firsts[~touched & (firsts < self.world)].tolist()
        self.fixed[self.anchors] = True
        self.fixed[~(touched | (firsts < self.world))[component]] = True  # lone landmarks
        pins = []
        for loose in np.flatnonzero(touched & ~held & (firsts < self.world)):
            inside, anchor = component == loose, firsts[loose]
            self.adrift.append(np.flatnonzero(inside))
            rows = self._free_motions(absolute & inside[f.ends[:, 1]], inside & self.fixed)
            if rows.any():
                stiffness = _PIN * np.abs(f.root[(f.ends == anchor).any(axis=1)]).max()
                pins.append(
                    ([self.world, anchor], GAUGE, self.guess[self.world], stiffness * rows, False)
                )
                self.anchors.append(int(anchor))
        if pins:
            added = zip(f, zip(*pins, strict=True), strict=True)
            self.factors = Factors(
                *(np.concatenate((old, np.array(new, old.dtype))) for old, new in added)
            )

    def _free_motions(self, factors: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
        """Rows that pin the rigid motions of the world which these measurements cannot see."""
        d, size, f = self.dimensions, self.tangent, self.factors
        places = np.concatenate((f.measured[factors], self.guess[landmarks]))
        roots = np.concatenate(
            (f.root[factors], np.tile(np.diag(np.arange(size) < d), (landmarks.sum(), 1, 1)))
        )
        arms = places[:, :d] - places[:, :d].mean(axis=0)
        reach = (
            np.abs(arms).max() if np.abs(arms).max() > 1e-9 * np.abs(places[:, :d]).max() else 1.0
        )
        back, motion = poses.matrices(places).swapaxes(1, 2), np.zeros((len(places), size, size))
        swing = (
            (arms[:, ::-1] * [-1, 1])[..., None] if d == 2 else np.cross(arms[:, None], np.eye(3))
        )
        motion[:, :d, :d], motion[:, :d, d:] = back, back @ swing / reach
        motion[:, d:, d:] = (1 if d == 2 else back) / reach
        seen = (roots @ motion).reshape(-1, size)
        seen /= np.maximum(np.linalg.norm(seen, axis=1, keepdims=True), 1e-300)
        strengths, axes = np.linalg.eigh(seen.T @ seen)
        free, rows = axes[:, strengths <= 1e-10 * strengths[-1]], np.zeros((size, size))
        if free.size:  # pin turns by their axes, and what is left, the slides, by their directions
            turns, amounts, mix = np.linalg.svd(free[d:])
            turning = int((amounts > 1e-6).sum())
            rows[:turning, d:] = turns[:, :turning].T
            rows[turning : free.shape[1], :d] = mix[turning:] @ free[:d].T
        return rows
