"""Write `files/` and `manual/` with a released distbp. The present ones are from commit 3261914.

    PYTHONPATH=CHECKOUT python tests/released/write.py

Files of a release stay as they are: a new format gets new files beside them. The functions here
use only what that commit's manual offers, and the tests call them again with today's code.
"""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
from scipy import sparse

import distbp

EVIDENCE = {0: 1, 77: 0}


def add_model(target):
    """Fill a `ModelWriter` with names, labels and each kind of potential, shared and not."""
    random = np.random.default_rng(0)
    unary = distbp.LogTable(random.normal(size=(4, 3)))
    levels = [["low", "mid", "high"]] * 4
    target.add_variables(4, 3, unary, names=["a", "b", "c", "höhe"], labels=levels)
    target.add_variables(3, 2, names=["x", "y", "z"], labels=[["off", "on"]] * 3)
    target.add_factors([[0, 4], [1, 5]], distbp.Table([[0.9, 0.1], [0.0, 1.0], [0.5, 0.5]]))
    target.add_factors([[2, 6], [3, 4]], distbp.LogTable(random.normal(size=(2, 3, 2))))
    target.add_factors([[0, 1], [1, 2]], distbp.Potts([0.3, -0.7]))
    target.add_factors([[2, 3]], distbp.TruncatedLinear(0.4, np.inf))
    target.add_factors([[0, 3]], distbp.TruncatedQuadratic(0.2, 3))
    target.add_factors([[4, 5, 6]], distbp.Parity(odd=True))


def grid(states=3):
    """Return a grid from a formula, since NumPy's random numbers may change between releases."""
    graph = distbp.FactorGraph()
    x = graph.add_variables((12, 12), states=states)
    noise = (np.arange(144 * states) ** 3 % 101).reshape(12, 12, states) / 64
    graph.add_unary(x, distbp.LogTable(noise))
    graph.add_factors(distbp.grid_edges(x), distbp.Potts(0.75))
    return graph


def marginals(graph, *evidence, **options):
    result = distbp.marginals(graph, *evidence, method="loopy", **options)
    return result.report, result.beliefs[:]


def assignment(method, **options):
    result = distbp.map_assignment(grid(), method=method, workers=1, **options)
    return result.report, result.log_value


def gaussian(**options):
    path = sparse.diags_array([-1.0, 2.125, -1.0], offsets=[-1, 0, 1], shape=(12, 12))
    matrix, information = sparse.kronsum(path, path, format="csr"), np.arange(144.0) % 7
    result = distbp.gaussian.solve(matrix, information, method="loopy", workers=1, **options)
    return result.report, result.means


def slam(**options):
    result = distbp.slam.optimize(distbp.slam.read("city.g2o"), workers=1, **options)
    return result.report, result.cost


# Each returns its report and its answer. They run in the folder of the files.
SOLVES = {
    "marginals": lambda **options: marginals(grid(), EVIDENCE, workers=1, **options),
    "binary": lambda **options: marginals(grid(2), workers=1, **options),
    "map": lambda **options: assignment("loopy", **options),
    "trws": lambda **options: assignment("trws", **options),
    "shards": lambda **options: marginals(grid(), shards=2, deterministic=True, **options),
    "store": lambda **options: marginals(
        distbp.read("store"), EVIDENCE, deterministic=True, **options
    ),
    "gaussian": gaussian,
    "plain-gaussian": lambda **options: gaussian(accelerate=False, **options),
    "slam": slam,
}


def model_values(graph):
    result = distbp.marginals(graph, {"höhe": "mid"}, method="exact")
    beliefs = result.beliefs[["a", "b", "c", "höhe", "x", "y", "z"]]
    return {"log_z": result.log_z, "beliefs": beliefs.tolist()}


def learned_values():
    weights, network, hmm = (distbp.learn.load(f"{n}.parquet") for n in ("weights", "net", "hmm"))
    return {name: array.tolist() for name, array in weights.items()} | {
        "road": network.table("road").tolist(),
        "posterior": distbp.marginals(network, {"road": "wet"}).beliefs["rain"].tolist(),
        **{name: getattr(hmm, name).tolist() for name in ("start", "transition", "emission")},
    }


def write_results(suffix=""):
    graph = distbp.read("model")
    distbp.write_result(distbp.marginals(graph), f"marginals{suffix}.parquet")
    distbp.write_result(distbp.map_assignment(graph), f"map{suffix}.parquet")


def write_files():
    from distbp import cli

    with distbp.store.ModelWriter("model") as writer:
        add_model(writer)
    write_results()
    with tempfile.TemporaryDirectory() as folder:
        distbp.write(grid(), f"{folder}/grid.uai")
        distbp.store.partition(f"{folder}/grid.uai", shards=2, out="store")
    distbp.marginals(distbp.read("store"), EVIDENCE, out="result", deterministic=True)
    cli.distbp(["generate", "city", "60", "--out", "city.g2o"], standalone_mode=False)

    learn = distbp.learn
    learn.save({"field": [0.3], "coupling": np.arange(6).reshape(2, 3) / 7}, "weights.parquet")
    data = {"rain": ["no", "yes", None, "no"], "road": ["dry", "wet", "wet", "?"]}
    learn.save(learn.em({"road": ["rain"]}, data, pseudo_count=1), "net.parquet")
    emission = [[0.5, 0.4, 0.1], [0.1, 0.3, 0.6]]
    learn.save(distbp.hmm.HMM([0.6, 0.4], [[0.7, 0.3], [0.4, 0.6]], emission), "hmm.parquet")

    values = {"model": model_values(distbp.read("model")), "learned": learned_values()}
    for name, solve in SOLVES.items():
        report, answer = solve()
        limit = max(1, int(0.7 * report.iterations))
        assert not solve(checkpoint=f"checkpoints/{name}", max_iterations=limit)[0].converged, name
        with tempfile.TemporaryDirectory() as folder:
            resumed = solve(checkpoint=shutil.copytree(f"checkpoints/{name}", f"{folder}/copy"))[0]
        print(name, report, "| resumed:", resumed)
        values[name] = np.round(answer, 9).tolist()
    Path("values.json").write_text(json.dumps(values) + "\n")


def write_manual(folder):
    """Keep each page's Python examples, as they stand."""
    root = Path(distbp.__file__).parents[1]
    for page in (root / "README.md", *root.glob("docs/*.md")):
        if examples := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M):
            (folder / f"{page.stem}.txt").write_text("\n".join(examples))


if __name__ == "__main__":
    here = Path(__file__).resolve().parent
    for name in ("manual", "files"):
        (here / name).mkdir()
    write_manual(here / "manual")
    os.chdir(here / "files")
    write_files()
