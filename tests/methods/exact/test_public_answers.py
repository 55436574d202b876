"""Published and independently computed answers, with default settings."""

import csv
import json
import re

import numpy as np
import pytest

import distbp
from tests import corpus


def test_uai_models(data, command, tmp_path):
    for model, evidence, row in corpus.models(data):
        if row["computed_log10_Z"]:
            status, out, _ = command(
                "solve", model, *evidence, "--json", "--out", tmp_path / "x.MAR"
            )
            fields = json.loads(out)
            assert (status, fields["exact"]) == (0, True), model
            assert fields["log_z"] / np.log(10) == pytest.approx(
                float(row["computed_log10_Z"]), abs=6e-7
            )
            if row["published_log10_Z"]:
                published = corpus.numbers(model.with_suffix(".uai.MAR"))
                np.testing.assert_allclose(
                    corpus.numbers(tmp_path / "x.MAR"), published, 6e-6, 1e-6
                )
        if row["computed_optimum_log10_value"]:
            fields = json.loads(command("solve", model, *evidence, "--json", "--task=map")[1])
            expected = float(row["computed_optimum_log10_value"])
            if fields["exact"] or model.parent.name != "map":
                assert fields["log_value"] / np.log(10) == pytest.approx(expected, abs=6e-6), model


def test_bayesian_networks(data):
    folder = data / "discrete" / "bn"
    queries = json.loads((folder / "computed_queries.json").read_text())
    paths = [(next(folder.glob(f"bif/{name}*")), query) for name, query in queries.items()]
    for path, query in [*paths, (folder / "net" / "alarm.net", queries["alarm.bif"])]:
        network = distbp.read(path)
        result = distbp.marginals(network, query["evidence"])
        assert result.report.exact, path
        assert result.log_z / np.log(10) == pytest.approx(query["log10_p_evidence"], abs=1e-6)
        for name, posterior in query["posteriors"].items():
            np.testing.assert_allclose(result.beliefs[name], posterior, atol=1e-6)
            np.testing.assert_allclose(
                distbp.joint(network, name, query["evidence"]), posterior, atol=1e-6
            )
    for path in [*folder.glob("net/*"), *folder.glob("xmlbif/*")]:
        assert distbp.marginals(distbp.read(path)).log_z == pytest.approx(0, abs=1e-9)
    burglary = distbp.joint(
        distbp.read(folder / "xmlbif" / "aima-alarm.xml"), "B", {"J": 0, "M": 0}
    )
    np.testing.assert_allclose(burglary, [0.284, 0.716], atol=5e-4)


def test_libdai_models(data):
    folder = data / "discrete" / "fg"
    for row in csv.DictReader((folder / "computed.tsv").read_text().splitlines(), delimiter="\t"):
        graph = distbp.read(folder / row["model"])
        assert distbp.marginals(graph).log_z == pytest.approx(float(row["ln_Z"]), abs=1e-8)
        value = graph.log_value(distbp.map_assignment(graph).states)
        assert value == pytest.approx(float(row["ln_max_product"]), abs=1e-8)
    text, graph = (folder / "testfast.out").read_text(), distbp.read(folder / "testfast.fg")
    for name, method in (("EXACT", "exact"), ("BP", "loopy")):
        lines = re.search(rf"^{name}\s.*\n((?:# \(.*\n)+)", text, re.MULTILINE)[1]
        published = np.array(re.findall(r"\d\.\d+e.\d+", lines), float)
        np.testing.assert_allclose(
            distbp.marginals(graph, method=method).beliefs.values, published, atol=5.1e-5
        )
