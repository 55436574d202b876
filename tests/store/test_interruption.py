"""A command that was interrupted can be run again, and deletes only its own unfinished files."""

import json
import signal
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest

import distbp
from distbp.runtime.locations import Location
from distbp.store import ModelWriter
from distbp.store.result import SUMMARY, read_summary

# Runs the command, and sends it a signal just before it writes the file that completes its output.
INTERRUPTED = """
import os, signal, sys, time
from distbp import cli
from distbp.runtime.locations import Location

number, last, *words = sys.argv[1:]
signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore these
signal.signal(signal.SIGHUP, signal.SIG_DFL)
writing = Location.writing

def interrupted(place):
    if place.path.endswith(last):
        print(flush=True)
        sys.stdin.read()
        os.kill(os.getpid(), int(number))
        time.sleep(30)
    return writing(place)

Location.writing = interrupted
cli.main(words)
"""


def start(number, last, *words):
    arguments = [sys.executable, "-c", INTERRUPTED, *map(str, (int(number), last, *words))]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(arguments, text=True, **pipes)


def interrupt(number, last, *words):
    with start(number, last, *words) as process:
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode in (1, 128 + number, -number)


def unfinished(folder):
    writer = ModelWriter(folder)
    writer.add_variables(7)
    writer.add_factors([[0, 1]], distbp.Potts(1))
    return writer


def test_an_unfinished_model_is_replaced_and_a_finished_one_is_not(tmp_path):
    first = unfinished(tmp_path)
    with pytest.raises(distbp.InputError, match="is unfinished"):
        distbp.read(tmp_path)
    with ModelWriter(tmp_path) as writer:
        writer.add_variables(2)
    with pytest.raises(distbp.OutputError, match="another run"):
        first.close()
    with pytest.raises(distbp.InputError, match="not empty"):
        ModelWriter(tmp_path)
    assert distbp.read(tmp_path).num_variables == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.json", "variables"]


@pytest.mark.parametrize("name", ["notes.txt", "variables/mine.parquet", ".hidden"])
def test_files_of_the_user_are_never_deleted(tmp_path, name):
    with pytest.raises(KeyboardInterrupt), unfinished(tmp_path):
        (tmp_path / name).write_text("mine")
        raise KeyboardInterrupt
    with pytest.raises(distbp.InputError, match="not empty"):
        ModelWriter(tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_a_finished_output_that_lost_its_manifest_is_kept(tmp_path):
    unfinished(tmp_path).close()
    (tmp_path / "model.json").unlink()
    with pytest.raises(distbp.InputError, match="not empty"):
        ModelWriter(tmp_path)


@pytest.mark.slow
def test_a_running_writer_keeps_its_folder(command, tmp_path):
    words = ("generate", "grid", "5x5", "--out", tmp_path)
    with start(signal.SIGKILL, "model.json", *words) as process:
        assert process.stdout.readline()
        assert "another run is writing" in command(*words)[2]
    assert command(*words)[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_each_command_runs_again_after_a_signal(command, tmp_path, number):
    model, store, out = (tmp_path / name for name in ("model", "store", "out"))
    for last, words in (
        ("model.json", ("generate", "grid", "9x9", "--out", model)),
        ("store.json", ("partition", model, "--shards", 2, "--out", store)),
        (SUMMARY, ("solve", store, "--out", out)),
    ):
        interrupt(number, last, *words)
        assert words[-1].exists() == (number == signal.SIGKILL or words[0] == "solve")
        assert command(*words)[0] == 0
        assert "not empty" in command(*words)[2]
    found = pq.read_table(out).sort_by("variable")["probabilities"].to_pylist()
    expected = distbp.marginals(distbp.read(model), method="loopy").beliefs[:]
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.slow
def test_a_result_with_a_json_summary_is_resumed(tmp_path):
    store = distbp.store.partition(distbp.generate.grid((20, 20)), 2, tmp_path / "store")
    options = {"out": (out := tmp_path / "out"), "checkpoint": tmp_path / "saved"}
    assert not distbp.marginals(store, max_iterations=1, **options).report.converged
    fields = read_summary(Location.of(out)) | {"format": "distbp-result"}
    (out / SUMMARY).unlink()
    (out / "_distbp.json").write_text(json.dumps(fields))
    result = distbp.marginals(store, **options)
    assert result.report.converged
    assert read_summary(Location.of(out))["log_z"] == result.log_z
