"""The errors that distbp raises on purpose."""


class DistbpError(Exception):
    """Base of every error whose message is meant for the user."""


class InputError(DistbpError, ValueError):
    """A model, file, piece of evidence or option is not valid."""


class ContradictionError(InputError):
    """The factors and the evidence leave a variable with no possible state."""

    def __init__(self, variable: int, name: str | None = None) -> None:
        super().__init__(variable, name)
        self.variable = variable
        self.name = name

    def __str__(self) -> str:
        named = "" if self.name is None else f" ({self.name!r})"
        return (
            f"contradiction at variable {self.variable}{named}: "
            "the factors and the evidence give each of its states probability zero"
        )


class ClusterError(DistbpError, RuntimeError):
    """Ray could not be reached, could not place the actors, or lost one."""


class OutputError(DistbpError, OSError):
    """A file could not be written. What was there before is untouched."""
