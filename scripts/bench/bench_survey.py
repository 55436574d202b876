"""Every kind of operation on shapes that nothing was tuned for: small, usual, and ten times that.

An operation is a function of a size. It prepares its input and returns the work to be timed.
The environment variable ONLY picks operations by a part of their name.
"""

import contextlib
import functools
import gc
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from harness import COMMAND, Row, duration, fastest, goal, measure, peak_bytes, size, times

import distbp
from distbp import LogTable, Potts, gaussian, generate, ldpc, learn, slam, vision

Work = Callable[[], Any]
OPERATIONS: dict[str, tuple[int, str, Callable[[int], Work]]] = {}
random = np.random.default_rng(0)
_FELT = 20e6  # bytes: less is lost in the allocator's own reserves


def operation(name: str, usual: int, unit: str = "variables") -> Callable[[Any], Any]:
    def register(prepare: Callable[[int], Work]) -> Callable[[int], Work]:
        OPERATIONS[name] = (usual, unit, prepare)
        return prepare

    return register


def graph_of(count: int, states: Any, scopes: np.ndarray, potential: Any) -> distbp.FactorGraph:
    graph = distbp.FactorGraph()
    graph.add_variables(count, states)
    graph.log_unary[:] = 0.5 * random.standard_normal(len(graph.log_unary))
    graph.add_factors(scopes, potential)
    return graph


def square(n: int, states: int = 2) -> distbp.FactorGraph:
    return generate.grid((round(n**0.5),) * 2, states)


def cube(n: int) -> distbp.FactorGraph:
    return generate.grid((round(n ** (1 / 3)),) * 3, 4, coupling=0.3)


def hubs(n: int, states: int = 2) -> distbp.FactorGraph:
    """Each variable joins three earlier ones, so that degrees follow a power law."""
    later = np.arange(1, n).repeat(3)
    earlier = (later * random.random(len(later)) ** 2).astype(int)
    return graph_of(n, states, np.column_stack((later, earlier)), Potts(0.05))


def chain(n: int) -> distbp.FactorGraph:
    return graph_of(n, 4, distbp.grid_edges(np.arange(n)), LogTable(random.normal(size=(4, 4))))


def mixed(n: int) -> distbp.FactorGraph:
    return generate.random_graph(n, 4, (2, 9))


def wide(n: int) -> distbp.FactorGraph:
    return generate.random_graph(n, 3, arity=6)


def checks(n: int) -> distbp.FactorGraph:
    scopes = np.concatenate([random.permutation(n // 6 * 6) for _ in range(3)]).reshape(-1, 6)
    graph = graph_of(n, 2, scopes, distbp.Parity())
    graph.log_unary[::2] += 1.5 + 2 * graph.log_unary[::2]
    return graph


def one_by_one(n: int) -> distbp.FactorGraph:
    graph, tables = distbp.FactorGraph(), 0.3 * random.standard_normal((2 * n, 3, 3))
    for v in range(n):
        graph.add_unary(graph.add_variables((), 3), LogTable(tables[v, 0]))
    for factor, table in enumerate(tables):
        graph.add_factors([[factor // 2, (factor // 2 + 1 + factor % 2 * 6) % n]], LogTable(table))
    return graph


def network(n: int) -> distbp.BayesianNetwork:
    made, tables = distbp.BayesianNetwork(), random.dirichlet(np.ones(3), (n, 3, 3))
    for v, table in enumerate(tables):
        parents = [f"x{p}" for p in (v - 1, v - 3) if p >= 0]
        made.add_node(f"x{v}", ["a", "b", "c"], table[(0,) * (2 - len(parents))], parents)
    return made


def solving(name: str, usual: int, make: Any, solve: Any = distbp.marginals, **given: Any) -> None:
    operation(name, usual)(lambda n: functools.partial(solve, make(n), **given))


LOOPY, BEST = {"method": "loopy"}, distbp.map_assignment
solving("Marginals, 3D grid of 4 states", 200_000, cube)
solving("Marginals, hubs, binary", 100_000, hubs)
solving("Marginals, hubs, 5 states", 100_000, lambda n: hubs(n, 5))
solving("Marginals, chain, exact", 200_000, chain)
solving("Marginals, chain, loopy", 200_000, chain, **LOOPY)
solving("Marginals, 2 to 9 states", 50_000, mixed)
solving("Marginals, factors of 6 variables", 100_000, wide)
solving("Marginals, parity checks", 30_000, checks, **LOOPY)
solving("Marginals, a group for each factor", 5_000, one_by_one, **LOOPY)
solving("Marginals, a group for each factor, exact", 5_000, network)
solving("Factor beliefs, grid of 3 states", 300_000, lambda n: square(n, 3), factor_beliefs=True)
solving("Marginals on Ray, 3D grid", 200_000, cube, shards=4)
solving("Marginals on Ray, hubs", 100_000, hubs, shards=4)
solving("MAP, 3D grid, 20 iterations", 100_000, cube, BEST, max_iterations=20)
solving("MAP, hubs, 20 iterations", 50_000, lambda n: hubs(n, 5), BEST, max_iterations=20)
solving("MAP, factors of 6, 20 iterations", 30_000, wide, BEST, max_iterations=20)
solving("MAP, chain, exact", 200_000, chain, BEST)
solving("Joint of two by elimination", 5_000, network, distbp.joint, variables=["x1", "x40"])
solving("100 samples", 5_000, network, lambda graph: distbp.JunctionTree(graph).sample(100))
solving("To networkx", 10_000, square, distbp.to_networkx)
solving("From networkx", 10_000, lambda n: distbp.to_networkx(square(n)), distbp.from_networkx)
operation("Building, a call for each factor", 5_000)(lambda n: lambda: one_by_one(n))
operation("Building a network, node by node", 5_000)(lambda n: lambda: network(n))
operation("Generating a random graph", 50_000)(lambda n: lambda: mixed(n))


def files(name: str, usual: int, make: Any, ending: str, module: Any = distbp) -> None:
    def written(n: int) -> str:
        module.write(make(n), f"model{ending}")
        return f"model{ending}"

    operation(f"Writing {name}", usual)(
        lambda n: functools.partial(module.write, make(n), f"model{ending}")
    )
    operation(f"Reading {name}", usual)(lambda n: functools.partial(module.read, written(n)))


files("UAI, 2 to 9 states", 10_000, mixed, ".uai")
files("`.fg`, 2 to 9 states", 10_000, mixed, ".fg")
files("BIF", 3_000, network, ".bif")
files("g2o", 50_000, lambda n: slam.city(n)[0], ".g2o", slam)
for ending in (".parquet", ".csv", ".MAR"):
    solving(
        f"Writing beliefs, `{ending}`",
        300_000,
        lambda n: distbp.marginals(square(n, 3)),
        distbp.write_result,
        path=f"result{ending}",
    )


def laplacian(edges: np.ndarray) -> Any:
    from scipy import sparse

    links = sparse.coo_array((np.ones(len(edges)), edges.T), (edges.max() + 1,) * 2)
    return sparse.csr_array(
        sparse.csgraph.laplacian(links + links.T) + 0.01 * sparse.eye_array(links.shape[0])
    )


for shape, make in (("3D grid", cube), ("hubs", hubs), ("chain", chain)):
    solving(
        f"Gaussian means, {shape}",
        100_000,
        lambda n, make=make: laplacian(make(n).groups[0].scopes),
        lambda matrix: gaussian.solve(matrix, np.cos(np.arange(matrix.shape[0]))),
    )
solving("SLAM, city", 20_000, lambda n: slam.city(n)[0], slam.optimize)
solving("SLAM, city, robust", 2_000, lambda n: slam.city(n)[0], slam.optimize, robust=True)
solving("SLAM on Ray, city", 20_000, lambda n: slam.city(n)[0], slam.optimize, shards=4)


@operation("Kalman smoothing, 4 dimensions", 100_000, "steps")
def kalman(n: int) -> Work:
    move, one = np.eye(4) + np.eye(4, k=2), np.eye(4)
    model = gaussian.StateSpace(move, 0.1 * one, one[:2], np.eye(2), np.zeros(4), one)
    return functools.partial(model.smooth, random.normal(size=(n, 2)))


@operation("HMM smoothing, sequences of 20, 10 states", 200_000, "steps")
def short_sequences(n: int) -> Work:
    model = distbp.hmm.HMM(*(random.dirichlet(np.ones(10), rows) for rows in (None, 10, 10)))
    return functools.partial(model.smooth, list(random.integers(10, size=(n // 20, 20))))


def pictures(n: int) -> tuple[np.ndarray, ...]:
    from distbp.vision.scenes import scene

    return scene(round(n**0.5), round(n**0.5), 16)


solving("Stereo, 16 disparities", 100_000, pictures, lambda p: vision.stereo(*p[:2], 16))
solving(
    "Denoising, grey",
    30_000,
    lambda n: np.clip((p := pictures(n)[0][..., 0]) + random.normal(0, 15, p.shape), 0, 255).astype(
        "u1"
    ),
    vision.denoise,
)


@operation("LDPC, encoding and decoding 64 frames", 10_000, "bits")
def coding(n: int) -> Work:
    base = np.arange(18).reshape(3, 6) ** 2
    base[:, 3:] = [[0, -1, -1], [0, 0, -1], [-1, 0, 0]]

    def work() -> Any:
        code = ldpc.Code.quasi_cyclic(base, n // 6)
        words = code.encode(random.integers(2, size=(64, code.k), dtype=np.uint8))
        return code.decode(3 - 6 * words.astype(np.float32), max_iterations=5)

    return work


@operation("Learning a chain CRF, 5 steps", 20_000, "tokens")
def crf(n: int) -> Work:
    from scipy import sparse

    graph, models = distbp.FactorGraph(), []
    x = graph.add_variables(20, 9)
    for _ in range(n // 20):
        models.append(learn.LogLinear(graph))
        words = sparse.csr_array(
            (np.ones(20), random.integers(5000, size=20), range(21)), (20, 5000)
        )
        models[-1].add_features(x[:, None], "word", inputs=words)
        models[-1].add_features(distbp.grid_edges(x), "pair")
    return lambda: learn.fit(models, random.integers(9, size=(n // 20, 20)), max_iterations=5)


@operation("EM, 40 variables, 5 steps", 5_000, "rows")
def em(n: int) -> Work:
    start = network(40)
    rows = distbp.JunctionTree(start).sample(n, seed=0)
    rows[random.random(rows.shape) < 0.2] = -1
    return lambda: learn.em(start, rows, max_iterations=5, tolerance=1e-300)


def sizes(name: str) -> dict:
    """The memory is what the work adds to the peak of this process."""
    usual, _, prepare = OPERATIONS[name]
    found: dict[str, list] = {"seconds": [], "added": []}
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for count, repeats in ((usual // 100, 4), (usual, 4), (10 * usual, 2)):
            work = prepare(count)
            gc.collect()
            Path("/proc/self/clear_refs").write_text("5")
            before = peak_bytes()
            once = fastest(work, 1)[0]
            found["added"].append(peak_bytes() - before)
            found["seconds"].append(min(once, fastest(work, repeats - 1)[0]))
    return found


def growth() -> Iterator[Row]:
    for name, (usual, unit, _) in OPERATIONS.items():
        if os.environ.get("ONLY", "") not in name:
            continue
        found = measure(sizes, name)
        (small, middle, large), (_, less, more) = found["seconds"], found["added"]
        slower, fuller = large / middle / 10, max(more, _FELT) / max(less, _FELT) / 10
        yield Row(
            f"{name}: {usual:,} {unit}",
            f"{duration(middle)} (a hundredth: {duration(small)})",
            f"ten times: {duration(large)}, {size(more)}",
            f"time {times(slower)}, memory {times(fuller)}",
            goal(max(slower, fuller) <= 1.5, "at most 1.5x"),
        )


def read_file(kind: str) -> dict:
    module, graph, name = {
        "UAI": lambda: (distbp, square(1_100_000), "grid.uai"),
        "g2o": lambda: (slam, slam.city(400_000)[0], "city.g2o"),
    }[kind]()
    with tempfile.TemporaryDirectory() as folder:
        module.write(graph, path := Path(folder, name))
        return {"seconds": fastest(lambda: module.read(path), 3)[0], "size": path.stat().st_size}


def reading() -> Iterator[Row]:
    for kind in ("UAI", "g2o"):
        found = measure(read_file, kind)
        rate, ours = found["size"] / found["seconds"] / 1e6, duration(found["seconds"])
        ours, aim = f"{ours} for {size(found['size'])}", goal(rate >= 100, "100 MB/s")
        yield Row(f"Reading a large {kind} file", ours, "", f"{rate:.0f} MB/s", aim)


COMMANDS = (
    "generate grid 30x30 --out grid.uai",
    "info grid.uai",
    "convert grid.uai grid.fg",
    "solve grid.uai",
    "solve grid.uai --task map",
    "solve grid.uai --shards 2",
    "partition grid.uai --shards 2 --out OUT",
    "batch grid.uai --out OUT",
    "solve matrix.mtx",
    "slam city.g2o",
    "ldpc code.qc 1 --max-frames 100",
    "stereo left.png right.png",
    "denoise left.png",
    "segment left.png scribbles.png",
)


def commands() -> Iterator[Row]:
    """On small inputs, where starting and compiling are all that counts."""
    from scipy import io

    cells = []
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        left, right, _ = pictures(10_000)
        scribbles = np.zeros((100, 100, 4), np.uint8)
        scribbles[10], scribbles[90] = (255, 0, 0, 255), (0, 0, 255, 255)
        for name, picture in (("left", left), ("right", right), ("scribbles", scribbles)):
            vision.write_image(picture, f"{name}.png")
        slam.write(slam.city(500)[0], "city.g2o")
        io.mmwrite("matrix.mtx", laplacian(square(900).groups[0].scopes))
        Path("code.qc").write_text("4 2 16  0 3 0 -1  2 5 1 0")
        for number, line in enumerate(COMMANDS):

            def run(line: str = line, cache: str = f"{folder}/cache{number}") -> None:
                words = line.replace("OUT", tempfile.mkdtemp(dir=folder)).split()
                settings = os.environ | {"NUMBA_CACHE_DIR": cache}
                subprocess.run([COMMAND, *words], env=settings, check=True, capture_output=True)

            cold, warm = fastest(run, 1)[0], fastest(run, 2)[0]
            cells.append(f"`{line.split(' --out')[0]}` {warm:.1f} s ({cold:.0f} s)")
        floor = fastest(lambda: subprocess.run([sys.executable, "-c", "import numba, pyarrow"]))[0]
    work = "Each command on a small input (and its first run, compiling)"
    yield Row(work, ", ".join(cells), f"importing Numba and pyarrow: {duration(floor)}", "", "")


CASES = (reading, commands, growth)
