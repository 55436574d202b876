"""The errors that distbp raises on purpose."""


class DistbpError(Exception):
    """Base of every error whose message is meant for the user."""


class InputError(DistbpError, ValueError):
    """A model, a file, the evidence or an option is not valid."""


class ContradictionError(InputError):
    """The model times the evidence is zero everywhere.

    Attributes
    ----------
    variable : int or None
        The id of one that has no possible state; None if the cause is a factor of no variables.
    name : str or None
        Its name, if it has one.
    """

    def __init__(self, variable: int | None, name: str | None = None) -> None:
        super().__init__(variable, name)
        self.variable = variable
        self.name = name

    def __str__(self) -> str:
        if self.variable is None:
            return "contradiction: a factor of no variables is zero, so no assignment is possible"
        named = "" if self.name is None else f" ({self.name!r})"
        return (
            f"contradiction at variable {self.variable}{named}: "
            "the factors and the evidence give each of its states probability zero"
        )


class ClusterError(DistbpError, RuntimeError):
    """Ray could not be reached, could not place the actors, or lost one."""


class OutputError(DistbpError, OSError):
    """A file could not be written. What was there before is untouched."""


class MemoryLimitError(InputError):
    """Exact inference would need more memory than it may use. Nothing was allocated.

    Attributes
    ----------
    needed, limit : float
        In bytes.
    at_least : bool
        Whether `needed` is only a lower bound.
    """

    def __init__(self, needed: float, limit: float, at_least: bool = False) -> None:
        super().__init__(needed, limit, at_least)
        self.needed, self.limit, self.at_least = needed, limit, at_least

    def __str__(self) -> str:
        return (
            f"exact inference needs {'more than ' * self.at_least}{show_bytes(self.needed)} "
            f"of memory, and the limit is {show_bytes(self.limit)}: "
            "raise the memory limit or use another method"
        )


class TimeLimitError(DistbpError, TimeoutError):
    """The time limit ended a method that has no answer before it is done."""


def show_bytes(count: float) -> str:
    """Return a number of bytes as text, such as "1.5 GB"."""
    units = ("bytes", "kB", "MB", "GB", "TB", "PB")
    power = sum(count >= 999.5 * 1000**step for step in range(len(units) - 1))
    return f"{count / 1000**power:.3g} {units[power]}"


class NotPositiveDefiniteError(InputError):
    """A Gaussian model leaves some direction undetermined, or gives it negative precision."""


class DivergenceError(DistbpError, ArithmeticError):
    """An iteration diverged."""


class ActorLostError(ClusterError):
    """An actor died or stopped answering. Solvers replace it and go on."""

    def __init__(self, message: str, worker: int) -> None:
        super().__init__(message, worker)
        self.worker = worker

    def __str__(self) -> str:
        return str(self.args[0])


def legible(text: str) -> str:
    """Return valid Unicode, with the stray bytes of file names spelled out."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")
