"""What optimising a pose graph returns."""

import functools
from typing import Any

import numpy as np

from distbp.display import Rows, Tabular, numbers
from distbp.gaussian.analysis import Analysis
from distbp.options import Options
from distbp.runtime.report import Report
from distbp.runtime.run import Run
from distbp.slam import poses
from distbp.slam.graph import PoseGraph
from distbp.slam.newton import Newton, not_determined
from distbp.slam.problem import Problem
from distbp.slam.residuals import Loss


class Estimate(Tabular):
    """`poses` follow `ids`, and `landmarks` follow `landmark_ids`; both rise.

    `anchors` are the poses that were held, wholly or in part, because nothing else held their
    component. `rejected` has the id pairs of the false loop closures, which `cost` leaves out.
    `undetermined` and `undetermined_landmarks` are the ids that the measurements leave free to
    move in some direction, even with the anchors held. In that direction they keep their start.
    """

    def __init__(
        self,
        graph: PoseGraph,
        solved: tuple[Problem, Analysis, Options],
        guess: np.ndarray,
        point: tuple[np.ndarray, Loss, np.ndarray],
        undetermined: np.ndarray,
        half_angle: bool,
        report: Report,
    ) -> None:
        self.graph, self.report, self.half_angle = graph, report, half_angle
        self._solved, self._point, self._guess = solved, point, guess
        problem, (states, loss, active), self._undetermined = solved[0], point, undetermined
        self._posed = posed = np.flatnonzero(problem.is_pose[:-1])
        self._marked = marked = np.flatnonzero(~problem.is_pose)
        self.ids, self.poses = problem.ids[posed], poses.from_states(states[posed])
        self.landmark_ids = problem.ids[marked]
        self.landmarks = states[marked, : problem.dimensions]
        self.anchors = problem.ids[problem.anchors(states)]
        self.undetermined = self.ids[undetermined[posed]]
        self.undetermined_landmarks = self.landmark_ids[(undetermined | problem.unobserved)[marked]]
        self.rejected_edges = np.flatnonzero(~active)  # counted in the order of their adding
        self.rejected = problem.ids[problem.factors.ends[self.rejected_edges]]
        self.cost = problem.evaluate(states, *loss, active)[0]

    def __repr__(self) -> str:
        free = len(self.undetermined) + len(self.undetermined_landmarks)
        note = f", {free:,} undetermined" if free else ""
        return f"Estimate({len(self.ids):,} poses{note}, cost={self.cost:.8g}; {self.report})"

    def rows(self, count: int) -> Rows:
        shown = zip(self.ids[:count], self.poses, strict=False)
        return [("id", "pose"), *((str(number), numbers(pose)) for number, pose in shown)]

    @property
    def initial_poses(self) -> np.ndarray:
        """The guesses, or where there were none, the odometry."""
        return poses.from_states(self._guess[self._posed])

    @functools.cached_property
    def initial_cost(self) -> float:
        return self._solved[0].evaluate(self._guess)[0]

    def covariances(self) -> np.ndarray:
        """(poses, 3, 3) or (poses, 6, 6): body frame, translation first, given the anchors."""
        return self._covariances[self._posed]

    def landmark_covariances(self) -> np.ndarray:
        """(landmarks, dimensions, dimensions), in the world's frame."""
        return self._covariances[self._marked, : self.graph.dimensions, : self.graph.dimensions]

    @functools.cached_property
    def _covariances(self) -> np.ndarray:
        if self._undetermined.any():
            raise not_determined(self._solved[0], int(self._undetermined.argmax()))
        with Run(self._solved[2]) as run:
            newton = Newton(*self._solved[:2], run)
            return run.recovering(lambda _: newton.covariances(*self._point))

    def summary(self) -> dict[str, Any]:
        return self.report.summary(cost=self.cost, initial_cost=self.initial_cost) | {
            "poses": len(self.ids),
            "landmarks": len(self.landmark_ids),
            "weighting": "half-angle" if self.half_angle else "full-angle",
            "anchors": self.anchors.tolist(),
            "undetermined": self.undetermined.tolist(),
            "undetermined_landmarks": self.undetermined_landmarks.tolist(),
            "dialect": self.graph.dialect,
            "missing_information": self.graph.missing_information,
            "skipped_lines": self.graph.skipped_lines,
            "clipped_information": self._solved[0].clipped,
            "equiv_lines": self.graph.equivalences,
            "rejected": self.rejected.tolist(),
        }
