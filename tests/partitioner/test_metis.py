import ctypes
import platform
import subprocess
import sys
import threading
from unittest import mock

import numpy as np
import pytest
import ray  # noqa: F401
from scipy import sparse

from partitioner import metis, ordering, partition


@pytest.fixture
def draws():
    """A thread that calls C's rand() without the GIL, as Ray's threads do, but all the time."""
    libc, done = ctypes.CDLL(None), threading.Event()
    items = ctypes.create_string_buffer(1_000_000)

    def draw():
        while not done.is_set():
            libc.qsort(items, ctypes.c_size_t(len(items)), ctypes.c_size_t(1), libc.rand)

    thread = threading.Thread(target=draw)
    thread.start()
    yield
    done.set()
    thread.join()


WITHOUT_RAY = """
import sys
import numpy as np
from scipy import sparse
from partitioner import ordering, partition
matrix = sparse.load_npz(sys.argv[1])
found = partition(matrix, 8, seed=3).parts, ordering.dissection(matrix.indptr, matrix.indices, 3)
assert "ray" not in sys.modules
np.save(sys.argv[2], found)
"""


@pytest.mark.slow
@pytest.mark.parametrize("in_child", [False, True])
def test_a_seed_gives_the_same_parts_and_order_beside_ray(tmp_path, draws, monkeypatch, in_child):
    if in_child:
        monkeypatch.setattr(metis, "_isolate_rand", lambda: False)
    path = sparse.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(120, 120))
    matrix = sparse.kronsum(path, path, format="csr")
    files = tmp_path / "matrix.npz", tmp_path / "found.npy"
    sparse.save_npz(files[0], matrix)
    subprocess.run([sys.executable, "-c", WITHOUT_RAY, *files], check=True)
    parts, order = np.load(files[1])
    assert (partition(matrix, 8, seed=3).parts == parts).all()
    assert (ordering.dissection(matrix.indptr, matrix.indices, 3) == order).all()
    assert (partition(matrix, 8, seed=4).parts != parts).any()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other systems use a child process")
def test_metis_runs_once_in_this_process_and_leaves_rand_alone(monkeypatch):
    libc, run = ctypes.CDLL(None), mock.Mock(wraps=metis._run)
    monkeypatch.setattr(metis, "_run", run)
    libc.srand(5)
    draws = {libc.rand() for _ in range(10)}  # a few, in case a running Ray takes one
    libc.srand(5)
    partition(np.ones((9, 9)), 2)
    assert run.call_count == 1
    assert libc.rand() in draws


@pytest.mark.slow
def test_the_child_copes_with_odd_paths_and_talkative_start_up(tmp_path, monkeypatch):
    expected = partition(np.ones((9, 9)), 2).parts
    (tmp_path / "sitecustomize.py").write_text("print('hello', flush=True)")
    monkeypatch.setattr(metis, "_isolate_rand", lambda: False)
    monkeypatch.setattr(sys, "path", [tmp_path, *sys.path])
    assert partition(np.ones((9, 9)), 2).parts.tolist() == expected.tolist()


@pytest.mark.slow
def test_a_failed_child_is_an_error_and_not_an_answer(monkeypatch):
    monkeypatch.setattr(metis, "_isolate_rand", lambda: False)
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(ChildProcessError, match="METIS ended with status 1"):
        partition(np.ones((9, 9)), 2)
