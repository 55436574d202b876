"""Print the tables of docs/accuracy.md: the public UAI models against their reference answers."""

import sys

import numpy as np
from harness import DATA, ROOT

import distbp

sys.path.append(str(ROOT))
from tests import corpus


def marginals() -> None:
    print("| Model | Run | Mean error | Largest error | Error of log10 Z |\n|---|---|---|---|---|")
    for path, given, row in corpus.models(DATA):
        if path.parent.name != "mar_pr":
            continue
        graph = distbp.read(path)
        evidence = distbp.read_evidence(given[1], graph)
        result = distbp.marginals(graph, evidence, method="loopy", deterministic=True)
        counts = graph.offsets[:-1] + np.arange(graph.num_variables)
        published = np.delete(corpus.numbers(path.with_suffix(".uai.MAR"))[1:], counts)
        errors = np.abs(result.beliefs.values - published)
        known = float(row["published_log10_Z"])
        log_z = (
            "no estimate" if result.log_z is None else f"{result.log_z / np.log(10) - known:+.3f}"
        )
        figures = f"{errors.mean():.4f} | {errors.max():.4f} | {log_z}"
        print(f"| {path.stem} | {result.report.reason} | {figures} |")


def assignments() -> None:
    print("| Model | Method | Run | log10 value | Bound | Reference |\n|---|---|---|---|---|---|")
    for path, given, row in corpus.models(DATA):
        if path.parent.name != "map":
            continue
        graph = distbp.read(path)
        evidence = distbp.read_evidence(given[1], graph) if given else None
        pairwise = max(group.arity for group in graph.groups) == 2
        for method in ("auto", "trws" if pairwise else "loopy"):
            best = distbp.map_assignment(graph, evidence, method=method, deterministic=True)
            known = row["computed_optimum_log10_value"] or row["supplied_MAP_log10_value"]
            known = float(known) if known else -282.997 / np.log(10)  # pedigree9, as published
            proved = row["computed_optimum_log10_value"] or "published optimum" in row["note"]
            bound = "" if best.bound is None else f"{best.bound / np.log(10):.3f}"
            cells = [path.name.split(".")[0], best.report.method, best.report.reason]
            cells += [
                f"{best.log_value / np.log(10):.3f}",
                bound,
                f"{known:.3f}" + "*" * bool(proved),
            ]
            print(f"| {' | '.join(cells)} |")
            if not best.report.exact:
                break


marginals()
print()
assignments()
