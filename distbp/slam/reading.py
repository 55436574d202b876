"""g2o, TORO and Victoria Park files. A line's tag says what it holds, whatever the file's name."""

from typing import NamedTuple

import numpy as np

from distbp.columns import to_arrow, to_numpy
from distbp.errors import InputError
from distbp.io.files import PathLike
from distbp.io.tokens import Tokens
from distbp.slam.graph import PoseGraph


class Record(NamedTuple):
    dimensions: int
    method: str  # of PoseGraph
    ids: int
    values: int
    matrix: int = 0  # the size of the one whose upper triangle follows
    offset: bool = False  # whether the id of a sensor offset follows the ids


G2O = {
    "VERTEX_SE2": Record(2, "poses", 1, 3),
    "VERTEX_XY": Record(2, "landmarks", 1, 2),
    "EDGE_SE2": Record(2, "edges", 2, 3, 3),
    "EDGE_SE2_XY": Record(2, "observations", 2, 2, 2),
    "EDGE_PRIOR_SE2": Record(2, "priors", 1, 3, 3),
    "EDGE_PRIOR_SE2_XY": Record(2, "position_fixes", 1, 2, 2),
    "VERTEX_SE3:QUAT": Record(3, "poses", 1, 7),
    "VERTEX_TRACKXYZ": Record(3, "landmarks", 1, 3),
    "EDGE_SE3:QUAT": Record(3, "edges", 2, 7, 6),
    "EDGE_SE3_TRACKXYZ": Record(3, "observations", 2, 3, 3, offset=True),
    "EDGE_SE3_PRIOR": Record(3, "priors", 1, 7, 6, offset=True),
    "EDGE_SE3_XYZ_PRIOR": Record(3, "position_fixes", 1, 3, 3, offset=True),
}
_TORO = {
    "VERTEX2": G2O["VERTEX_SE2"],
    "VERTEX": G2O["VERTEX_SE2"],
    "VERTEX3": Record(3, "poses", 1, 6),
}
_TORO |= {"EDGE2": G2O["EDGE_SE2"], "EDGE": G2O["EDGE_SE2"], "EDGE3": Record(3, "edges", 2, 6, 6)}
_COVARIANCES = {"ODOMETRY": G2O["EDGE_SE2"], "LANDMARK": G2O["EDGE_SE2_XY"]}
_RECORDS = G2O | _TORO | _COVARIANCES
_TORO_ORDER = [0, 1, 4, 2, 5, 3]  # its planar information is xx xy yy tt xt yt


def read(path: PathLike) -> PoseGraph:
    import pyarrow.compute as pc

    tokens = Tokens(path)
    lengths = np.diff(tokens.line_starts)
    heads, lengths = tokens.line_starts[:-1][lengths > 0], lengths[lengths > 0]
    tokens.require_count(1, "its first pose or edge")
    tags = pc.ascii_upper(tokens.column.take(to_arrow(heads))).dictionary_encode()
    kinds, graph, others = to_numpy(tags.indices), None, {}
    for kind, tag in enumerate(tags.dictionary.to_pylist()):
        lines, sizes = heads[kinds == kind], lengths[kinds == kind]
        if tag in ("FIX", "EQUIV", "PARAMS_SE3OFFSET"):
            others[tag] = (lines, sizes)
            continue
        if tag not in _RECORDS:
            raise tokens.error(lines[0], f"unknown tag {tokens[lines[0]]!r}")
        graph = graph or PoseGraph(_RECORDS[tag].dimensions)
        if _RECORDS[tag].dimensions != graph.dimensions:
            raise tokens.error(lines[0], f"{tag} does not belong in a {graph.dimensions}D graph")
        _add(graph, tokens, tag, lines, sizes)
    if graph is None:
        raise tokens.error(0, "the file has no poses or edges")
    graph.equivalences = len(others["EQUIV"][0]) if "EQUIV" in others else 0
    if "FIX" in others:
        places = np.concatenate(
            [np.arange(line + 1, line + size) for line, size in zip(*others["FIX"], strict=True)]
        )
        ids = tokens.numbers(places, np.int64)
        named = [
            given
            for given, *_ in (*graph.poses, *graph.landmarks, *graph.edges, *graph.observations)
        ]
        tokens.require(
            np.isin(ids, np.concatenate([ids[:0], *named], axis=None)),
            places,
            "FIX needs the id of a pose or a landmark",
        )
        graph.fix(ids)
    if "PARAMS_SE3OFFSET" in others:
        lines, sizes = others["PARAMS_SE3OFFSET"]
        tokens.require(sizes == 9, lines, "a sensor offset takes 8 numbers")
        places = lines[:, None] + np.arange(2, 8)
        rule = "only the identity is supported as a sensor offset"
        tokens.require(np.abs(tokens.numbers(places)) <= 1e-9, places, rule)
    return graph


def _add(graph: PoseGraph, tokens: Tokens, tag: str, lines: np.ndarray, sizes: np.ndarray) -> None:
    record = _RECORDS[tag]
    first, entries = 1 + record.ids + record.offset, record.matrix * (record.matrix + 1) // 2
    bare = (sizes == first + record.values) & (tag in _TORO)  # TORO may leave the information out
    for line in np.flatnonzero((sizes != first + record.values + entries) & ~bare)[:1]:
        wanted = first + record.values + entries - 1
        raise tokens.error(lines[line], f"{tag} takes {wanted} numbers; found {sizes[line] - 1}")

    def numbers(starts: np.ndarray, count: int) -> np.ndarray:
        places = starts[:, None] + np.arange(count)
        found = tokens.numbers(places)
        tokens.require(np.abs(found) <= 1e100, places, "numbers must be finite")
        return found

    ids = tokens.numbers(lines[:, None] + np.arange(1, 1 + record.ids), np.int64)
    values = numbers(lines + first, record.values)
    if record.ids == 2:
        tokens.require(ids[:, 0] != ids[:, 1], lines + 1, "an edge must join two different ids")
    if record.values == 7:
        tokens.require(
            np.abs(np.linalg.norm(values[:, 3:], axis=1) - 1) <= 0.5,
            lines + first + 6,
            "a quaternion must have a length near 1",
        )
    if record.values == 6:
        from scipy.spatial.transform import Rotation

        values = np.hstack(
            (values[:, :3], Rotation.from_euler("xyz", values[:, 3:].copy()).as_quat())
        )
    if not record.matrix:
        order = np.argsort(ids[:, 0], kind="stable")
        twice = order[1:][np.diff(ids[order, 0]) == 0], order[:-1][np.diff(ids[order, 0]) == 0]
        tokens.require(
            (values[twice[0]] == values[twice[1]]).all(axis=1),
            lines[twice[0]] + 1,
            "an id has two different vertices",
        )
        return getattr(graph, f"add_{record.method}")(ids, values)
    upper = numbers(lines[~bare] + first + record.values, entries)
    upper = upper[:, _TORO_ORDER] if tag in _TORO and record.matrix == 3 else upper
    places = np.zeros((record.matrix, record.matrix), int)
    places[np.triu_indices(record.matrix)] = np.arange(entries)
    matrices = upper.take(np.maximum(places, places.T), axis=1)
    if bare.any():
        matrices, given = np.tile(np.eye(record.matrix), (len(lines), 1, 1)), matrices
        matrices[~bare] = given
    if tag in _COVARIANCES:
        tokens.require(  # rounding can give a singular matrix positive eigenvalues
            (np.linalg.eigvalsh(matrices)[:, 0] > 1e-99) & (np.linalg.slogdet(matrices)[0] > 0),
            lines,
            "a covariance must be positive definite",
        )
        matrices = np.linalg.inv(matrices)
    try:
        getattr(graph, f"add_{record.method}")(ids, values, matrices)
    except InputError as error:
        raise tokens.error(lines[0], str(error)) from None
