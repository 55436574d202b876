"""A step of Baum-Welch against hmmlearn, and of EM against pyAgrum."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from bench_exact import NETWORKS, chain
from harness import Row, faster, fastest, measure

STEPS = 5


def baum_welch_ours(states: int, sequences: int) -> dict:
    from distbp.hmm import HMM

    *parameters, obs = chain(states)
    given = {"lengths": [len(obs) // sequences] * sequences, "tolerance": 1e-300}
    seconds, model = fastest(lambda: HMM(*parameters).fit(obs, max_iterations=STEPS, **given), 3)
    return {"seconds": seconds / STEPS, "check": model.transition.tolist()}


def baum_welch_hmmlearn(states: int, sequences: int) -> dict:
    from hmmlearn.hmm import CategoricalHMM

    model = CategoricalHMM(states, implementation="scaling", n_iter=STEPS, tol=0, init_params="")
    model.startprob_, model.transmat_, model.emissionprob_, obs = chain(states)
    seconds = fastest(lambda: model.fit(obs[:, None], [len(obs) // sequences] * sequences), 1)[0]
    return {"seconds": seconds / STEPS, "check": model.transmat_.tolist()}


def baum_welch() -> Iterator[Row]:
    for states, sequences in ((4, 1), (32, 100)):
        ours = measure(baum_welch_ours, states, sequences)
        theirs = measure(baum_welch_hmmlearn, states, sequences, peer="peers")
        np.testing.assert_allclose(ours["check"], theirs["check"], atol=1e-8)
        yield faster(
            f"A step of Baum-Welch, 1 M symbols, {states} states", ours, "hmmlearn", theirs, 3
        )


def em_ours(model: str, rows: int, data: str) -> dict:
    import distbp

    network = distbp.read(model)
    states = distbp.JunctionTree(network).sample(rows, seed=0)
    states[np.random.default_rng(0).random(states.shape) < 0.2] = -1
    ids = range(network.num_variables)
    columns = [np.array([network.title(v), *network.labels(v), "?"]) for v in ids]
    cells = [columns[v][[0, *np.where(states[:, v] < 0, -1, states[:, v] + 1)]] for v in ids]
    np.savetxt(data, np.transpose(cells), "%s", ",")
    given = {"pseudo_count": 1, "tolerance": 1e-300, "max_iterations": STEPS}
    seconds, found = fastest(lambda: distbp.learn.em(network, data, **given), 3)
    return {"seconds": seconds / found.iterations}


def em_agrum(model: str, data: str) -> dict:
    import pyagrum

    network = pyagrum.loadBN(model)
    learner = pyagrum.BNLearner(data, network, ["?"])
    learner.setNumberOfThreads(2)
    learner.useEMWithDiffCriterion(1e-300, 0.0)
    learner.useSmoothingPrior(1)
    learner.EMsetMaxIter(2)
    seconds = fastest(lambda: learner.learnParameters(network), 1)[0]
    return {"seconds": seconds / learner.EMnbrIterations()}


def em() -> Iterator[Row]:
    for name, rows in (("asia", 10_000), ("alarm", 5_000)):
        with tempfile.TemporaryDirectory() as folder:
            model, data = str(NETWORKS / "bif" / f"{name}.bif"), str(Path(folder, "data.csv"))
            ours = measure(em_ours, model, rows, data)
            theirs = measure(em_agrum, model, data, peer="peers")
        work = f"A step of EM, `{name}`, {rows:,} rows, a fifth missing"
        yield faster(work, ours, "pyAgrum", theirs, 3)


CASES = (baum_welch, em)
