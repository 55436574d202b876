"""Have pgmpy and pyAgrum write random models, and record their own posteriors.

Run it with a Python that has both; the project depends on neither:

    python scripts/peer_models.py tests/io/peers 4

For each file, `posteriors.json` has the observed variable and state, and the posterior of each
variable. A variable goes by its position in a UAI file and by its name in the others.
"""

import dataclasses
import importlib
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

LABELS = (
    ("no", "yes", "maybe", "never"),
    ("(0, 10]", "(10, 20]", "(20, 30)", "[30, 40)"),
    ("[1-2]", "[3-4]", "a(b)", "{c}"),
    ("<5", ">=7.5", "50%", "n/a"),
    ("été", "1,000", "x&y", "-1"),
    ("very low", "10 %", "it's", "table"),
    ("3", "2", "1", "0"),
)
TABLES = ("random", "random", "zeros", "uniform", "deterministic")
Factors = list[tuple[list[int], np.ndarray]]  # scopes, and tables with an axis for each member


@dataclasses.dataclass
class Model:
    names: list[str]
    labels: list[tuple[str, ...]]
    conditionals: Factors  # the child comes last
    potentials: Factors
    observed: int
    state: int


def random_model(seed: int) -> Model:
    """Even seeds give variables one number of states, where a wrong order still fits the sizes."""
    random, count = np.random.default_rng(seed), 5
    sizes = random.integers(2, 5, count) if seed % 2 else np.full(count, 2 + seed // 2 % 2)
    order, sample = random.permutation(count).tolist(), np.zeros(count, int)
    conditionals, potentials = Factors(), Factors()
    for place, child in enumerate(order):
        parents = random.permutation(order[:place])[: random.integers(1, 4)].tolist()
        scope, kind = [*parents, child], random.choice(TABLES)
        table = random.integers(1, 20, sizes[scope]).astype(float)
        if parents:
            mixed = random.permutation(scope).tolist()
            potentials.append((mixed, random.integers(1, 20, sizes[mixed]) / 4))
        best = np.eye(sizes[child])[table.argmax(axis=-1)]
        zeros = table * ((table > 9) | (best > 0))
        table = {"zeros": zeros, "uniform": table**0, "deterministic": best}.get(kind, table)
        conditionals.append((scope, table / table.sum(axis=-1, keepdims=True)))
        sample[child] = table[tuple(sample[parents])].argmax()
    names = [f"v{number}" for number in random.permutation(20)[:count]]
    labels = [LABELS[(seed + 3 * v) % len(LABELS)][:size] for v, size in enumerate(sizes)]
    return Model(names, labels, conditionals, potentials, order[-1], int(sample[order[-1]]))


def record(model: Model, keys: list[Any], posteriors: list[Any]) -> dict[str, Any]:
    return {
        "observed": [keys[model.observed], model.state],
        "posteriors": [
            [key, np.round(values / values.sum(), 9).tolist()]
            for key, values in zip(keys, posteriors, strict=True)
            if key != keys[model.observed]
        ],
    }


def by_pgmpy(model: Model, stem: Path) -> dict[str, Any]:
    models, discrete, files, inference = (
        importlib.import_module(f"pgmpy.{name}")
        for name in ("models", "factors.discrete", "readwrite", "inference")
    )
    names, states = model.names, dict(zip(model.names, map(list, model.labels), strict=True))
    network, field = models.DiscreteBayesianNetwork(), models.DiscreteMarkovNetwork()
    network.add_nodes_from(names)
    for scope, table in model.conditionals:
        *parents, child = members = [names[v] for v in scope]
        network.add_edges_from((parent, child) for parent in parents)
        columns, named = table.reshape(-1, table.shape[-1]).T, {n: states[n] for n in members}
        network.add_cpds(
            discrete.TabularCPD(child, len(columns), columns, parents, table.shape[:-1], named)
        )
    for scope, table in model.potentials:
        members = [names[v] for v in scope]
        field.add_edges_from((a, b) for a in members for b in members if a < b)
        named = {name: states[name] for name in members}
        field.add_factors(discrete.DiscreteFactor(members, table.shape, table, named))
    ranked = sorted(names, key=lambda name: (str(len(states[name])), name))
    seen, found = names[model.observed], {}
    for source, writer, ending in (
        (network, files.BIFWriter, ".bif"),
        (network, files.XMLBIFWriter, ".xml"),
        (network, files.NETWriter, ".net"),
        (network, files.UAIWriter, ".uai"),
        (field, files.UAIWriter, "_markov.uai"),
    ):
        writer(source).write(f"{stem}{ending}")
        query, evidence = (
            inference.VariableElimination(source).query,
            {seen: states[seen][model.state]},
        )
        posteriors = [
            None if name == seen else query([name], evidence, show_progress=False).values
            for name in names
        ]
        keys = list(map(ranked.index, names)) if ending.endswith(".uai") else names
        found[stem.name + ending] = record(model, keys, posteriors)
    return found


def by_pyagrum(model: Model, stem: Path) -> dict[str, Any]:
    gum, names = importlib.import_module("pyagrum"), model.names
    network, field = gum.BayesNet("random"), gum.MarkovRandomField()
    for name, labels in zip(names, model.labels, strict=True):
        # pyAgrum writes Hugin labels without quotes, so spaces in them are lost.
        joined = [label if label[0] in "([" else label.replace(" ", "_") for label in labels]
        variable = gum.LabelizedVariable(name, "", joined)
        if labels[0] == "no":
            variable = gum.DiscretizedVariable(name, "", [1.5 * t for t in range(len(labels) + 1)])
        network.add(variable)
        field.add(variable)
    for (*parents, child), table in model.conditionals:  # the first variable changes fastest
        for parent in parents[::-1]:
            network.addArc(parent, child)
        network.cpt(child).fillWith(table.ravel().tolist())
    for scope, table in model.potentials:
        field.addFactor([names[v] for v in scope[::-1]]).fillWith(table.ravel().tolist())
    found = {}
    for ending in (".bif", ".bifxml", ".net", ".uai", "_markov.uai"):
        if ending == "_markov.uai":
            gum.saveMRF(field, f"{stem}{ending}")
            engine = gum.ShaferShenoyMRFInference(field)
        else:
            gum.saveBN(network, f"{stem}{ending}", allowModificationWhenSaving=True)
            engine = gum.LazyPropagation(network)
        engine.setEvidence({names[model.observed]: model.state})
        posteriors = [np.array(engine.posterior(name).tolist()) for name in names]
        keys = list(range(len(names))) if ending.endswith(".uai") else names
        found[stem.name + ending] = record(model, keys, posteriors)
    return found


def main(folder: Path, count: int) -> None:
    folder.mkdir(exist_ok=True)
    found = {}
    for seed in range(count):
        found |= by_pgmpy(random_model(seed), folder / f"pgmpy_{seed}")
        found |= by_pyagrum(random_model(seed), folder / f"pyagrum_{seed}")
    rows = (f"{json.dumps(name)}: {json.dumps(fields)}" for name, fields in found.items())
    (folder / "posteriors.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
