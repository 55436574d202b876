"""A Ray of our own: on loopback, with no outbound connection and nothing left behind."""

import atexit
import contextlib
import functools
import logging
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from typing import Any
from unittest import mock

import ray
from ray._private import node, ray_constants, services, utils, worker
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from distbp.errors import ClusterError, legible
from distbp.runtime import watchdog
from distbp.runtime.signals import exit_on_signals

_LONGEST_FOLDER = 35  # Ray's sockets lie deep inside it, and their paths have a length limit


@contextlib.contextmanager
def private_settings() -> Iterator[None]:
    """While this holds, a Ray node starts privately, whenever `ray` was imported.

    By default it would find its address by a socket towards a public host, listen on every
    interface, write a token into the home folder, and start an API server that asks the cloud's
    metadata service where it runs, which no setting prevents.
    """
    environment = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too: the node's address is loopback
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        mock.patch.object(node.Node, "start_api_server", lambda *_, **__: None),
    ):
        AuthenticationTokenLoader.instance().reset_cache()
        yield


def init(address: str | None, **settings: Any) -> None:
    """Ray names the job after the command line, and fails if a file's name there is not UTF-8."""
    name = legible(utils.get_entrypoint_name())
    with (
        mock.patch.object(utils, "get_entrypoint_name", lambda: name),
        # Its crash handler would answer SIGTERM with a stack trace.
        mock.patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
    ):
        ray.init(address=address, logging_level=logging.ERROR, **settings)


class EmbeddedRay:
    """Runs on a thread of its own. Ray's processes die with the thread that started them, and
    Ctrl-C must not interrupt a start half way.
    """

    def __init__(self, cpus: int) -> None:
        parent = tempfile.gettempdir()
        short = len(os.fsencode(parent)) + len("/distbp-12345678") <= _LONGEST_FOLDER
        self._folder = tempfile.mkdtemp(prefix="distbp-", dir=parent if short else "/tmp")
        self._watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", watchdog.__file__, str(os.getpid()), self._folder],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        self._started: Future[node.Node] = Future()
        self._stopped = threading.Event()
        atexit.register(self.stop)
        exit_on_signals()
        threading.Thread(target=self._host, args=(cpus,), name="distbp-ray", daemon=True).start()

    def wait(self) -> None:
        try:
            self._started.result()
        except Exception as error:
            self.stop()
            raise ClusterError(f"the embedded Ray did not start: {error}") from error

    @property
    def running(self) -> bool:
        """False once anyone has called `ray.shutdown()`."""
        if not self._started.done():
            return True
        return not self._started.exception() and worker._global_node is self._started.result()

    def stop(self) -> None:
        wait([self._started])
        if self.running:
            ray.shutdown(wait_for_processes=True)
        self._stopped.set()
        AuthenticationTokenLoader.instance().reset_cache()
        shutil.rmtree(self._folder, ignore_errors=True)
        if self._watchdog.poll() is None:  # so the group's id is still ours
            os.killpg(self._watchdog.pid, signal.SIGKILL)
            self._watchdog.wait()
        atexit.unregister(self.stop)

    def _host(self, cpus: int) -> None:
        in_group = functools.partial(services.ConsolePopen, process_group=self._watchdog.pid)
        try:
            # One node needs no autoscaler, and actors report through their results.
            with (
                private_settings(),
                mock.patch.object(services, "ConsolePopen", in_group),
                mock.patch.object(node.Node, "start_monitor", lambda _: None),
                mock.patch.object(node.Node, "start_log_monitor", lambda _: None),
            ):
                init(
                    "local",
                    num_cpus=cpus,
                    num_gpus=0,
                    include_dashboard=False,
                    log_to_driver=False,
                    _temp_dir=self._folder,
                )
            self._started.set_result(worker._global_node)
        except BaseException as error:
            self._started.set_exception(error)
        self._stopped.wait()
