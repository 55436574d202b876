"""Where Gauss-Newton starts: the guess, the chordal relaxation, or a graph that grows."""

import itertools

import numpy as np

from distbp.exact.trees import group_by
from distbp.slam import poses, residuals
from distbp.slam.newton import Loss, Newton
from distbp.slam.problem import Problem
from distbp.slam.residuals import GAUGE, POINT, POSE
from partitioner.jit import kernel

_STAGES, _STAGE_STEPS = 40, 4


def is_odometry(problem: Problem) -> np.ndarray:
    """Which factors join poses that are next to each other in the order of their ids."""
    f, turn = problem.factors, np.cumsum(problem.is_pose)
    return (
        (f.kind == POSE)
        & (np.abs(turn[f.ends[:, 0]] - turn[f.ends[:, 1]]) == 1)
        & (f.ends[:, 0] < problem.world)
    )


class Forest:
    """A spanning forest that follows odometry first, then other edges, then landmarks."""

    def __init__(self, problem: Problem) -> None:
        f, count = problem.factors, problem.world + 1
        classes = np.where(f.kind == POSE, ~is_odometry(problem), 2)
        classes[(f.kind == GAUGE) | (f.ends[:, 0] == problem.world) & (f.kind == POINT)] = 3
        roots = np.concatenate(
            [
                np.flatnonzero(flags)
                for flags in (problem.fixed & problem.is_pose, problem.is_pose, ~problem.is_pose)
            ]
        )
        self.via, self.birth, order = (
            np.full(count, -1),
            np.full(count, -1),
            np.empty(count, np.int64),
        )
        queues = (np.empty((3, len(classes)), np.int64), np.zeros((3, 2), np.int64))
        _span(
            *group_by(f.ends.ravel(), count),
            f.ends.ravel(),
            classes,
            problem.is_pose,
            roots,
            *queues,
            self.via,
            self.birth,
            order,
        )
        self.birth[problem.world] = 0
        self.order = order[(self.via[order] >= 0) & ~problem.fixed[order]]


@kernel
def _span(
    starts: np.ndarray,
    halves: np.ndarray,
    ends: np.ndarray,
    classes: np.ndarray,
    is_pose: np.ndarray,
    roots: np.ndarray,
    queues: np.ndarray,
    spans: np.ndarray,
    via: np.ndarray,
    birth: np.ndarray,
    order: np.ndarray,
) -> None:
    """A pose's birth counts the poses before it; a landmark is born with its first observer."""
    done = posed = 0
    for node in roots:
        half = -1
        while True:
            if birth[node] < 0:
                via[node], order[done], done = half >> 1, node, done + 1
                birth[node] = posed if is_pose[node] or half < 0 else birth[ends[half ^ 1]]
                posed += is_pose[node]
                for own in halves[starts[node] : starts[node + 1]]:
                    kind = classes[own >> 1]
                    if kind < 3 and birth[ends[own ^ 1]] < 0 and ends[own ^ 1] < len(birth) - 1:
                        queues[kind, spans[kind, 1]] = own ^ 1
                        spans[kind, 1] += 1
            kind = 0
            while kind < 3 and spans[kind, 0] == spans[kind, 1]:
                kind += 1
            if kind == 3:
                break
            half, spans[kind, 0] = queues[kind, spans[kind, 0]], spans[kind, 0] + 1
            node = ends[half]


def guess(problem: Problem) -> np.ndarray:
    """The given states; nodes without one follow their neighbours."""
    states = problem.guess.copy()
    if not problem.guessed[:-1].all():
        f, forest = problem.factors, Forest(problem)
        priors = np.flatnonzero((f.ends[:, 0] == problem.world) & (f.kind == POSE))
        priors = priors[~problem.guessed[f.ends[priors, 1]] & ~problem.fixed[f.ends[priors, 1]]]
        states[f.ends[priors, 1]] = f.measured[priors]
        residuals.extend(f, forest.order[~problem.guessed[forest.order]], forest.via, states)
    return states


def chordal(newton: Newton, states: np.ndarray) -> np.ndarray:
    """Rotation matrices by linear least squares, made orthogonal; then the positions."""
    problem, f, d = newton.problem, newton.problem.factors, newton.problem.dimensions
    # A measured position says nothing until the rotations fit the world: `align` uses those.
    placed = (f.kind == POINT) & ((f.ends[:, 0] == problem.world) | problem.fixed[f.ends[:, 1]])
    last: tuple[np.ndarray, np.ndarray] | None = None
    for turning in (True, False):
        columns = f.root[:, :, d:] if turning else f.root[:, :, :d]
        weights = np.sqrt(np.einsum("kab,kab->k", columns, columns)) * ((f.kind != GAUGE) & ~placed)
        weights /= weights.max(initial=0) or 1
        if last is None or not np.array_equal(last[0], weights > 0):
            component = problem.components(weights > 0)
            held = (
                np.diff(np.maximum.accumulate(component), prepend=-1) > 0
            )  # each one's first node
            last = weights > 0, held & ~np.isin(component, component[problem.fixed])
        states = newton.relax(states, turning, weights, last[1])
    return align(problem, states)


def align(problem: Problem, states: np.ndarray) -> np.ndarray:
    """Move each component that only measured positions hold onto them (Kabsch)."""
    f, d = problem.factors, problem.dimensions
    for nodes in problem.adrift:
        inside = np.isin(f.ends[:, 1], nodes)
        world = f.ends[:, 0] == problem.world
        fixes, seen = (
            inside & world & (f.kind == POINT),
            inside & ~world & problem.fixed[f.ends[:, 1]],
        )
        if not (fixes | seen).any() or (inside & world & (f.kind == POSE)).any():
            continue
        observers = states[f.ends[seen, 0]]
        sighted = (
            observers[:, :d] + (poses.matrices(observers) @ f.measured[seen, :d, None])[..., 0]
        )
        here = np.concatenate((states[f.ends[fixes, 1], :d], sighted))
        there = np.concatenate((f.measured[fixes, :d], states[f.ends[seen, 1], :d]))
        spread = (there - there.mean(axis=0)).T @ (here - here.mean(axis=0))
        u, _, vt = np.linalg.svd(
            spread + (1e-9 * np.abs(spread).max() + 1e-300) * np.eye(d)
        )  # ties turn least
        u[:, -1] *= np.linalg.det(u @ vt)
        turn, nodes = u @ vt, nodes[~problem.fixed[nodes]]
        states[nodes, :d] = (states[nodes, :d] - here.mean(axis=0)) @ turn.T + there.mean(axis=0)
        posed = nodes[problem.is_pose[nodes]]
        states[posed, d:] = poses.nearest_rotations(turn @ poses.matrices(states[posed]))
    return states


def needs_growth(problem: Problem) -> bool:
    """Whether loops close mostly through landmarks, which the chordal rotations cannot see."""
    kinds, count = problem.factors.kind, problem.is_pose.sum()
    landmarks = len(problem.is_pose) - count
    return bool(
        landmarks and (kinds == POSE).sum() - count < ((kinds == POINT).sum() - landmarks) / 10
    )


def grown(newton: Newton, states: np.ndarray, loss: Loss) -> np.ndarray:
    """Add the poses in stages, each placed by odometry from the optimum of those before."""
    problem, forest, states = newton.problem, Forest(newton.problem), states.copy()
    births = forest.birth[problem.factors.ends].max(axis=1)
    bounds = np.unique(np.linspace(0, forest.birth.max() + 1, _STAGES + 1).astype(int))
    for first, last in itertools.pairwise(bounds):
        new = (forest.birth[forest.order] >= first) & (forest.birth[forest.order] < last)
        residuals.extend(problem.factors, forest.order[new], forest.via, states)
        states = newton.descend(
            states, loss, births < last, forest.birth >= last, _STAGE_STEPS, 0.05
        ).states
    newton.rooted = False
    return states
