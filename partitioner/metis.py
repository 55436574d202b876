"""Calling METIS so that its seed alone decides the answer.

METIS draws from C's rand(), which a whole process shares, and Ray's threads take a draw every few
seconds. So beside Ray, a brief run counts only if a second agrees; otherwise this file runs as a
program of its own. It imports little, to start fast.
"""

import os
import pickle
import subprocess
import sys
from array import array
from collections.abc import Sequence
from typing import Any

_BRIEF = 200_000  # edge ends up to which a second run costs less than starting a process


def part_graph(graph: Sequence[Any], parts: int, seed: int) -> Sequence[int]:
    """Each vertex's part, from the starts, neighbours, edge weights and vertex weights."""
    return _call(graph, parts, seed)


def nested_dissection(starts: Any, neighbours: Any, seed: int) -> Sequence[int]:
    return _call((starts, neighbours), None, seed)


def _call(graph: Sequence[Any], parts: int | None, seed: int) -> Sequence[int]:
    arrays = [column.astype("int64") for column in graph]
    if "ray" not in sys.modules:
        return _run(arrays, parts, seed)
    if len(arrays[1]) <= _BRIEF:
        found = _run(arrays, parts, seed)
        if found == _run(arrays, parts, seed):
            return found
    child = subprocess.run(
        [sys.executable, "-P", __file__],
        input=pickle.dumps(([pickle.PickleBuffer(a) for a in arrays], parts, seed), protocol=5),
        capture_output=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
    )
    if child.returncode:
        said = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ChildProcessError(f"METIS ended with status {child.returncode}. {said}".strip())
    size = 8 * (len(arrays[0]) - 1)  # start-up scripts may have printed before it
    return memoryview(child.stdout[-size:]).cast("q")


def _run(buffers: Sequence[Any], parts: int | None, seed: int) -> Sequence[int]:
    import pymetis

    starts, neighbours, *weights = (memoryview(buffer).cast("B").cast("q") for buffer in buffers)
    rows, options = pymetis.CSRAdjacency(starts, neighbours), pymetis.Options(seed=seed)
    if parts is None:
        return pymetis.nested_dissection(rows, options=options)[0]
    edges, vertices = weights
    return pymetis.part_graph(parts, rows, eweights=edges, vweights=vertices, options=options)[1]


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # METIS prints its complaints
        answer.write(array("q", _run(*pickle.load(sys.stdin.buffer))))
