import os
from pathlib import Path

import numpy as np
import pytest

import distbp
from distbp import cli
from distbp.methods import arithmetic
from distbp.sharding import placement, structure
from distbp.sharding.subgraphs import Partition

os.environ.pop("RAY_ADDRESS", None)  # tests never touch a real cluster
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Public data is slow to read, and the arithmetics of large models are slow to compile."""
    for item in items:
        if {"data", "as_large"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def data():
    folder = Path(os.environ.get("DISTBP_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"no public data in {folder}; set DISTBP_DATA")
    return folder


@pytest.fixture(scope="session", autouse=True)
def stop_ray():
    yield
    distbp.shutdown()


@pytest.fixture
def scatter(monkeypatch):
    """scatter(n) deals the variables at random to n shards on threads: the worst partition."""

    def use(shards):
        def divide(graph, *_):
            parts = np.random.default_rng(shards).integers(shards, size=graph.num_variables)
            return Partition(graph.offsets, parts.astype(np.int32), shards)

        monkeypatch.setattr(placement, "divide", divide)

    return use


@pytest.fixture
def as_large(monkeypatch):
    """Treat small models like large ones: float32, wide vectors, several variables in a chunk."""
    monkeypatch.setattr(arithmetic, "_SMALL", 0)
    monkeypatch.setattr(structure, "_FEW_VARIABLES", 0)


@pytest.fixture
def command(capsys):
    """Run the command in this process: (exit status, standard output, standard error)."""

    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            cli.main([str(argument) for argument in arguments])
        return ended.value.code, *capsys.readouterr()

    return run
