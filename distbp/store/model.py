"""A model on disk: `model.json`, and tables of variables and of each group's factors."""

import collections
import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from distbp.columns import to_arrow
from distbp.errors import InputError
from distbp.model import parity
from distbp.model.arrays import integers
from distbp.model.graph import (
    MAX_ARITY,
    MAX_STATES,
    FactorGraph,
    checked_scopes,
)
from distbp.model.groups import FactorGroup
from distbp.model.potentials import (
    LogTable,
    Parity,
    Potential,
    Potts,
    Table,
    Truncated,
    TruncatedLinear,
    TruncatedQuadratic,
)
from distbp.options import choose
from distbp.runtime.locations import Location
from distbp.store import output, tables, variables

MANIFEST, MAX_VARIABLES = "model.json", 2**32 - 2
KINDS = {
    kind.__name__: kind
    for kind in (LogTable, Table, Parity, Potts, TruncatedLinear, TruncatedQuadratic)
}
FILES = r"(variables|factors/\d+)/part-\d{7,}\.arrow"  # those that `ModelWriter` writes
_FORMAT = "distbp-model"
_PIECE = 1 << 22  # numbers in one file
Group = dict[str, Any]  # folder, kind, arity, shape; perhaps shared and factors


class ModelWriter:
    """Writes a graph piece by piece. The model exists once the writer has been closed.

    The folder must be new or empty, or hold what an interrupted writer left, which is replaced.
    """

    def __init__(self, folder: Any, filesystem: Any = None) -> None:
        self.folder, self.variables, self.log_constant = Location.of(folder, filesystem), 0, 0.0
        self._output = output.OutputFolder(self.folder, FILES)
        self._output.clear()
        self._output.begin()
        self._groups: dict[Any, Group] = {}
        self._files = 0

    def add_variables(
        self,
        shape: Any,
        states: ArrayLike | None = None,
        unary: LogTable | None = None,
        **titles: Any,
    ) -> np.ndarray:
        """As on a `FactorGraph`, with their unary potentials. Returns their ids."""
        part, first = FactorGraph(), self.variables
        x = part.add_variables(shape, states, **titles)
        if unary is not None:
            part.add_unary(x, unary)
        self._add_variables(part)
        return x + first

    def add_factors(self, scopes: ArrayLike, potential: Potential) -> None:
        """As on a `FactorGraph`. The variables may be added later."""
        ids = integers(scopes, "variable ids")
        if (
            ids.ndim < 2
            or not isinstance(potential, Potential)
            or potential.arity not in (None, ids.shape[-1])
        ):
            raise InputError("factors need scopes (factors, arity) and a potential of that arity")
        kind = LogTable if isinstance(potential, LogTable) else type(potential)
        parameters = potential.rows(ids.shape[:-1], ids.shape[-1])
        self._add_factors(
            checked_scopes(ids.reshape(-1, ids.shape[-1]), MAX_VARIABLES), kind, parameters
        )

    def add_graph(self, graph: FactorGraph) -> None:
        """A whole graph, whose ids follow those written so far."""
        first, self.log_constant = self.variables, self.log_constant + graph.log_constant
        self._add_variables(graph)
        for given in graph.groups:
            for group in (
                [given] if given.kind in KINDS.values() else given.as_tables(graph.offsets)
            ):
                self._add_factors(group.scopes + np.uint32(first), group.kind, group.parameters)

    def add_split(self, checks: FactorGroup) -> None:
        """Parity checks as trees. Each hidden bit names a variable of its check as `origin`."""
        groups, origins = parity.split(checks, self.variables)
        if self.variables + len(origins) > MAX_VARIABLES:
            raise InputError(f"with the checks' hidden bits, variables exceed {MAX_VARIABLES:,}")
        ids = np.arange(self.variables, self.variables + len(origins), dtype=np.uint32)
        columns = {"variable": ids, "states": np.full_like(ids, 2), "origin": origins}
        self._write("variables", {name: to_arrow(column) for name, column in columns.items()})
        self.variables += len(ids)
        for group in filter(len, groups):
            self._add_factors(group.scopes, group.kind, group.parameters)

    def close(self) -> None:
        fields = {"variables": self.variables, "log_constant": _plain(self.log_constant)}
        described = fields | {"groups": list(self._groups.values())}
        self._output.finish(lambda: (self.folder / MANIFEST).write_json(_FORMAT, described))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        try:
            if kind is None:
                self.close()
        finally:
            self._output.discard()  # keeps a finished model

    def _add_variables(self, part: FactorGraph) -> None:
        count, offsets = part.num_variables, part.offsets
        if self.variables + count > MAX_VARIABLES:
            raise InputError(f"a model on disk has up to {MAX_VARIABLES:,} variables")
        step = max(1, _PIECE * count // max(int(offsets[-1]), 1))
        for start in range(0, count, step):
            own, ends = range(start, min(start + step, count)), offsets[start : start + step + 1]
            unary = to_arrow(part.log_unary[ends[0] : ends[-1]])
            columns = {
                "variable": to_arrow(
                    np.arange(own.start, own.stop, dtype=np.uint32) + np.uint32(self.variables)
                ),
                "states": to_arrow(np.diff(ends).astype(np.uint32)),
                "log_unary": pa.ListArray.from_arrays(
                    to_arrow((ends - ends[0]).astype(np.int32)), unary
                ),
            }
            if part.has_names:
                columns["name"] = pa.array([*map(part.name, own)], pa.string())
            if part.has_labels:
                columns["labels"] = pa.array([*map(part.labels, own)], pa.list_(pa.string()))
            self._write("variables", columns)
        self.variables += count

    def _add_factors(self, scopes: np.ndarray, kind: type, parameters: np.ndarray) -> None:
        if not len(scopes):
            return
        if kind not in KINDS.values():
            raise InputError(
                f"a file cannot hold {kind.__name__}; put it in a FactorGraph and write that"
            )
        if not parameters.size:
            raise InputError(f"a table of shape {parameters.shape[1:]} fits no variables")
        shared, arity = (
            len(parameters) == 1 < len(scopes) and parameters.size <= 1 << 16,
            scopes.shape[1],
        )
        key = (kind, arity, parameters.shape[1:], shared and parameters.tobytes())
        if key not in self._groups:
            group = {"kind": kind.__name__, "arity": arity, "shape": parameters.shape[1:]}
            group |= {"shared": [*map(_plain, parameters.ravel().tolist())]} if shared else {}
            self._groups[key] = {"folder": f"factors/{len(self._groups)}", "factors": 0, **group}
        self._groups[key]["factors"] += len(scopes)
        each = np.broadcast_to(parameters, (len(scopes), *parameters.shape[1:]))
        step = max(1, _PIECE // (arity + (0 if shared else math.prod(each.shape[1:]))))
        for start in range(0, len(scopes), step):
            columns = {"scope": tables.lists(scopes[start : start + step])}
            columns |= {} if shared else {"parameters": tables.lists(each[start : start + step])}
            self._write(self._groups[key]["folder"], columns)

    def _write(self, folder: str, columns: dict[str, pa.Array]) -> None:
        self._files += 1
        (self.folder / folder / f"part-{self._files:07}.arrow").write_batches(
            [tables.batch(columns)]
        )


def _plain(number: float) -> float | str:
    return number if math.isfinite(number) else str(number)


class Model:
    """What a model folder holds, without its rows."""

    def __init__(self, folder: Location) -> None:
        content = (folder / MANIFEST).read_bytes()
        if content is None and (folder / output.MARKER).exists():
            raise InputError(f"{folder} is unfinished; run the command that writes it again")
        fields = (folder / MANIFEST).parse_json(content, _FORMAT)
        with tables.naming(folder / MANIFEST):
            try:
                self.variables = _whole(fields["variables"], "variables", 0, MAX_VARIABLES)
                self.groups = [_checked(group, self.variables) for group in fields["groups"]]
                self.log_constant = float(LogTable(float(fields.get("log_constant", 0))).parameters)
            except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
                raise InputError(f"a field is missing or wrong: {error}") from None
        self.folder, self.variable_pieces = folder, tables.pieces(folder / "variables")
        self.factor_pieces, self._split_rows = [], collections.Counter[int]()
        for number, group in enumerate(self.groups):
            pieces = tables.pieces(place := folder / group["folder"])
            if not pieces and group.get("factors") != 0 and not tables.files(place):
                raise InputError(
                    f"{folder / MANIFEST}: the folder {group['folder']} of a group "
                    "is missing or empty"
                )
            self.factor_pieces += [(number, piece) for piece in pieces]

    def require_rows(self, found: Mapping[int, int]) -> None:
        """Given the rows that were read, by group: a lost file must not go unnoticed."""
        for number, group in enumerate(self.groups):
            rows = found.get(number, 0) + self._split_rows[number]
            if group.get("factors", rows) != rows:
                raise InputError(
                    f"{self.folder / group['folder']} has {rows:,} factors, "
                    f"but {MANIFEST} says {group['factors']:,}"
                )

    def split_checks(self, scratch: Location) -> None:
        """Replace the parity checks as `model.parity` does, writing the new rows to `scratch`."""
        checks = {n for n, group in enumerate(self.groups) if KINDS[group["kind"]] is Parity}
        if not checks:
            return
        with ModelWriter(scratch) as writer:
            writer.variables, found = self.variables, collections.Counter[int]()
            for number, piece in self.factor_pieces:
                if number in checks:
                    with tables.naming(piece.file):
                        scopes, odd = factors_of(self.groups[number], piece.read(), self.variables)
                    writer.add_split(FactorGroup(scopes, Parity, odd.parameters))
                    found[number] += len(scopes)
        self._split_rows, added = found, Model(scratch)
        self.factor_pieces = [(n, piece) for n, piece in self.factor_pieces if n not in checks]
        self.factor_pieces += [(len(self.groups) + n, piece) for n, piece in added.factor_pieces]
        self.variable_pieces += added.variable_pieces
        self.variables, self.groups = added.variables, self.groups + added.groups

    def load(self) -> FactorGraph:
        """The whole graph, in memory."""
        variables.census(self.folder / "variables", self.variable_pieces, self.variables)
        try:
            graph = variables.graph_of([piece.read() for piece in self.variable_pieces])[1]
        except InputError:
            for piece in self.variable_pieces:  # to name the file
                with tables.naming(piece.file):
                    variables.check(piece.read())
            raise
        graph.log_constant, found = self.log_constant, collections.Counter[int]()
        for number, piece in self.factor_pieces:
            with tables.naming(piece.file):
                if (batch := piece.read()).num_rows:
                    graph.add_factors(*factors_of(self.groups[number], batch, self.variables))
            found[number] += len(batch)
        self.require_rows(found)
        return graph


def _whole(value: Any, what: str, low: int, high: int) -> int:
    if not (isinstance(value, int | float) and low <= value <= high and value == int(value)):
        raise InputError(f"{what} must be a whole number from {low} to {high:,}, not {value!r}")
    return int(value)


def _checked(group: Group, variables: int) -> Group:
    """A manifest's group, with its counts as integers."""
    choose("a kind", group["kind"], KINDS)
    kind = KINDS[group["kind"]]
    table = issubclass(kind, LogTable)
    arity = _whole(group["arity"], "an arity", 1, MAX_ARITY if table else variables)
    shape = [_whole(count, "a shape's entry", 1, MAX_STATES) for count in group["shape"]]
    if (
        not group["folder"]
        or ".." in group["folder"].split("/")
        or arity != (kind.arity or arity)
        or (len(shape) != arity if table else shape != [2] * issubclass(kind, Truncated))
    ):
        raise InputError(f"the group {group['folder']} has a wrong folder, arity or shape")
    group = group | {"arity": arity, "shape": shape}
    if "factors" in group:
        group["factors"] = _whole(group["factors"], "factors", 0, 2**63)
    if "shared" in group:
        if (shared := np.array(group["shared"], float)).size != math.prod(shape):
            raise InputError(f"the group {group['folder']} needs {math.prod(shape)} shared numbers")
        potential(group, shared)
    return group


def potential(group: Group, values: np.ndarray) -> Potential:
    kind, shaped = KINDS[group["kind"]], values.reshape(-1, *group["shape"])
    return kind(*shaped.T) if issubclass(kind, Truncated) else kind(shaped)


def scopes_of(group: Group, batch: pa.RecordBatch, variables: int) -> np.ndarray:
    return checked_scopes(
        tables.numbers(batch, "scope", np.uint32, group["arity"]).reshape(-1, group["arity"]),
        variables,
    )


def factors_of(group: Group, batch: pa.RecordBatch, variables: int) -> tuple[np.ndarray, Potential]:
    if "shared" in group:
        values = np.array(group["shared"], float)
    else:
        values = tables.numbers(batch, "parameters", np.float64, tuple(group["shape"]))
    return scopes_of(group, batch, variables), potential(group, values)
