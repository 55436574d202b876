"""The public UAI models."""

import csv

import numpy as np


def models(data):
    """For each model: its path, its evidence options, and its row of reference values."""
    folder = data / "discrete" / "uai"
    for row in csv.DictReader((folder / "references.tsv").read_text().splitlines(), delimiter="\t"):
        stem = folder / row["model"].removesuffix(".gz")
        given = [
            path
            for path in (stem.with_name(stem.name + ".evid"), stem.with_suffix(".evid"))
            if path.exists()
        ]
        yield folder / row["model"], ["--evidence", given[0]] if given else [], row


def numbers(path):
    return np.array(path.read_text().split()[1:], float)
