"""What learning returns."""

import dataclasses
from typing import Any

from distbp.display import Rows, Tabular, numbers


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Fit(Tabular):
    model: Any  # weights by name, or a `BayesianNetwork`
    log_likelihood: float  # of the data under `model`
    history: list[float]  # that plus the log prior: at the start, and after each step
    reason: str  # converged, stalled, iteration limit, or inference did not converge
    exact: bool  # whether all inference was; if not, the likelihood is Bethe's estimate

    @property
    def converged(self) -> bool:
        return self.reason == "converged"

    @property
    def iterations(self) -> int:
        return len(self.history) - 1

    def rows(self, count: int) -> Rows:
        if isinstance(self.model, dict):
            named = list(self.model.items())[:count]
        else:
            ids = range(min(self.model.num_variables, count))
            named = [(self.model.title(v), self.model.table(v)) for v in ids]
        cells = ((name, str(values.shape), numbers(values)) for name, values in named)
        return [("name", "shape", "values"), *cells]

    def __repr__(self) -> str:
        outcome = "converged" if self.converged else f"NOT converged ({self.reason})"
        return (
            f"Fit(log_likelihood={self.log_likelihood:.8g}; "
            f"{'exact' if self.exact else 'approximate'}, {outcome} after {self.iterations} steps)"
        )
