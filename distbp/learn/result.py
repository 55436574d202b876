"""What learning returns."""

import dataclasses
from typing import Any

from distbp.display import Rows, Tabular, numbers


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Fit(Tabular):
    """Learned parameters, and how they were found.

    Attributes
    ----------
    model
        Weights by name, or a `BayesianNetwork`.
    log_likelihood
        Of the data under `model`. None if it cannot be estimated; see `log_likelihood_reason`.
    history
        The objective plus the log prior: at the start, and after each step.
    reason
        Why the fit ended: converged, stalled, iteration limit, or inference did not converge.
    exact
        Whether all inference was exact. If not, `log_likelihood` is Bethe's estimate.
    """

    model: Any
    log_likelihood: float | None
    history: list[float]
    reason: str
    exact: bool
    log_likelihood_reason: str | None = None
    composite: bool = False  # whether some weights maximise the composite likelihood

    @property
    def objective(self) -> str:
        """What was maximised: "likelihood", "Bethe likelihood" or "composite likelihood"."""
        if self.composite:
            return "composite likelihood"
        return "likelihood" if self.exact else "Bethe likelihood"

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
        value = f"None ({self.log_likelihood_reason})"
        value = value if self.log_likelihood is None else f"{self.log_likelihood:.8g}"
        kind = "exact" if self.exact else f"approximate ({self.objective})"
        return f"Fit(log_likelihood={value}; {kind}, {outcome} after {self.iterations} steps)"


class Likelihood(tuple[Any, Any]):
    """The pair of a log-likelihood and its gradient. Both are None if there is a `reason`."""

    reason: str | None = None
