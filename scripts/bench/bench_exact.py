"""Junction trees against pyAgrum, and chains against hmmlearn."""

import gzip
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from harness import DATA, Row, duration, faster, fastest, goal, measure, times

NETWORKS = DATA / "discrete" / "bn"
LARGE = ("barley", "diabetes", "pathfinder")  # the files of a megabyte or more
PHASES = {
    "solve": "Compile and all marginals",
    "query": "A new query on a compiled tree",
    "read": "Reading",
}


def evidence_of(name: str) -> dict:
    queries = json.loads((NETWORKS / "computed_queries.json").read_text())
    return next(query["evidence"] for key, query in queries.items() if key.startswith(name))


def network_ours(path: str) -> dict:
    import distbp

    read, network = fastest(lambda: distbp.read(path), 3)
    solve, tree = fastest(lambda: distbp.marginals(network))[0], distbp.JunctionTree(network)
    evidence = evidence_of(Path(path).name)
    query, result = fastest(lambda: tree.marginals(evidence))
    return {"read": read, "solve": solve, "query": query, "check": result.beliefs.values.tolist()}


def network_agrum(path: str) -> dict:
    import pyagrum

    pyagrum.setNumberOfThreads(2)
    read, network = fastest(lambda: pyagrum.loadBN(path), 2)

    def answer(engine: pyagrum.LazyPropagation, evidence: dict) -> list:
        engine.setEvidence(evidence)
        engine.makeInference()
        return [engine.posterior(node).toarray() for node in sorted(network.nodes())]

    solve = fastest(lambda: answer(pyagrum.LazyPropagation(network), {}), 2)[0]
    engine, query, evidence = pyagrum.LazyPropagation(network), np.inf, evidence_of(Path(path).name)
    for _ in range(2):
        answer(engine, {})
        seconds, beliefs = fastest(lambda: answer(engine, evidence), 1)
        query = min(query, seconds)
    return {"read": read, "solve": solve, "query": query, "check": np.concatenate(beliefs).tolist()}


def networks() -> Iterator[Row]:
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        for packed in sorted(NETWORKS.glob("bif/*")):
            path = Path(folder, packed.name.removesuffix(".gz"))
            if path.stem in ("child", "link"):  # pyAgrum cannot read one, and stalls on the other
                continue
            path.write_bytes(
                (gzip.decompress if packed.suffix == ".gz" else bytes)(packed.read_bytes())
            )
            theirs = measure(network_agrum, str(path), peer="peers")
            if theirs["solve"] >= 0.01:
                found[path.stem] = (measure(network_ours, str(path)), theirs)
                np.testing.assert_allclose(found[path.stem][0]["check"], theirs["check"], atol=1e-5)
    for phase, work in PHASES.items():
        cells = [
            ", ".join(f"{n} {duration(pair[side][phase])}" for n, pair in found.items())
            for side in (0, 1)
        ]
        ratios = [theirs[phase] / ours[phase] for ours, theirs in found.values()]
        if phase == "read":
            ratios = [r for r, name in zip(ratios, found, strict=True) if name in LARGE]
        mean, target = geometric_mean(ratios), 1 if phase == "read" else 3
        aim = goal(mean >= target and (phase == "query" or min(ratios) >= 1), times(target))
        yield Row(
            f"{work}, BIF networks",
            cells[0],
            f"pyAgrum: {cells[1]}",
            f"{times(mean)}, least {times(min(ratios))}",
            aim,
        )


def chain(states: int, steps: int = 1_000_000) -> tuple[np.ndarray, ...]:
    random = np.random.default_rng(0)
    rows = [random.dirichlet(np.ones(states), size) for size in (None, states)]
    return *rows, random.dirichlet(np.ones(20), states), random.integers(20, size=steps)


def chain_ours(states: int, task: str) -> dict:
    from distbp.hmm import HMM

    *parameters, obs = chain(states)
    seconds, answer = fastest(lambda: getattr(HMM(*parameters), task)(obs))
    return {"seconds": seconds, "check": answer[::1000].tolist()}


def chain_hmmlearn(states: int, task: str) -> dict:
    from hmmlearn.hmm import CategoricalHMM

    model = CategoricalHMM(states, implementation="scaling")
    model.startprob_, model.transmat_, model.emissionprob_, obs = chain(states)
    query = model.predict_proba if task == "smooth" else model.predict
    seconds, answer = fastest(lambda: query(obs[:, None]), 2)
    return {"seconds": seconds, "check": answer[::1000].tolist()}


def chains() -> Iterator[Row]:
    for states, target in ((4, 2), (32, 5)):
        for task, name in (("smooth", "smoothing"), ("viterbi", "Viterbi")):
            ours, theirs = (
                measure(chain_ours, states, task),
                measure(chain_hmmlearn, states, task, peer="peers"),
            )
            assert np.isclose(ours["check"], theirs["check"]).mean() > 0.99  # ties may differ
            yield faster(
                f"HMM {name}, 1 M steps, {states} states", ours, "hmmlearn", theirs, target
            )


def decide(side: int) -> dict:
    import distbp

    graph = distbp.generate.grid((side, side))
    return fastest(lambda: distbp.marginals(graph))[1].report.seconds


def decision() -> Iterator[Row]:
    for side in (1000, 300):
        seconds = measure(decide, side)
        order, whole = (
            seconds["order"],
            sum(seconds[phase] for phase in ("build", "solve", "collect")),
        )
        aim = goal(order < 0.05 * whole, "under 5%") if side == 1000 else ""
        work = f"`auto`'s decision, binary {side} x {side} grid"
        yield Row(
            work, duration(order), f"the solve: {duration(whole)}", f"{order / whole:.1%}", aim
        )


CASES = (networks, chains, decision)
