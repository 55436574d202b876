"""Output folders that can be written again after an interruption of any kind."""

import contextlib
import os
import re
import secrets
from collections.abc import Iterator
from typing import IO

from pyarrow import fs

from distbp.errors import InputError, OutputError
from distbp.runtime.locations import TEMPORARY, Location

MARKER = ".distbp-unfinished"


class OutputFolder:
    """A folder that holds a marker file from `begin` until `finishing` ends.

    The marker proves that the files beside it are an unfinished output of ours. On a local file
    system its writer holds a lock on it, which tells a running writer from a dead one.

    Parameters
    ----------
    folder
        Where the output goes.
    written
        A regular expression for the relative paths of the output's files, without the manifest
        that completes it. No other file is ever deleted.
    """

    def __init__(self, folder: Location, written: str) -> None:
        self._folder, self._marker = folder, folder / MARKER
        self._written = re.compile(rf"{written}|(.*/)?({TEMPORARY}|{re.escape(MARKER)})")
        self._token = secrets.token_hex(8).encode()
        self._locked: IO[bytes] | None = None
        self._existed = folder.exists()
        self._begun = False

    def clear(self) -> None:
        """Make the folder, or empty it of an unfinished output. Refuse one with anything else."""
        names = self._folder.names()
        if not all(re.fullmatch(TEMPORARY, name) for name in names):
            if MARKER not in names or not self._holds_only_ours():
                raise InputError(f"{self._folder} is not empty; name a new folder")
            self._lock()
        self._remove(names)
        self._unlock()
        self._folder.make_folder()

    def begin(self) -> None:
        """Write the marker, unless that has been done."""
        if not self._begun:
            self._lock()  # refuses the marker of a running writer
            with self._marker.writing() as file:
                file.write(self._token)
            self._lock()
            self._begun = True

    @contextlib.contextmanager
    def finishing(self) -> Iterator[None]:
        """Write the manifest inside this. It raises if another run has taken the folder over."""
        if self._begun and not self._owns_marker():
            raise OutputError(f"another run has replaced the unfinished {self._folder}")
        yield
        self._begun = False
        self._marker.remove()
        self._unlock()

    def discard(self) -> None:
        """Delete what was written, unless it is finished or someone has added a file to it."""
        with contextlib.suppress(InputError):
            if self._begun and self._owns_marker() and self._holds_only_ours():
                self._remove(self._folder.names())
                if not self._existed:
                    self._folder.remove()
        self._unlock()

    def _owns_marker(self) -> bool:
        if owned := self._marker.read_bytes() == self._token:
            self._lock()  # closing a file ends all of a process's locks on it
        return owned

    def _holds_only_ours(self) -> bool:
        entries, start = self._folder.entries(recursive=True), len(self._folder.path) + 1
        paths = (entry.path[start:] for entry in entries if entry.type != fs.FileType.Directory)
        return all(map(self._written.fullmatch, paths))

    def _remove(self, names: list[str]) -> None:
        """The marker goes last, and stays if anything else does."""
        for entry in (self._folder / name for name in names if name != MARKER):
            entry.remove()
            if entry.exists():
                raise InputError(f"could not delete the unfinished {entry}")
        self._marker.remove()

    def _lock(self) -> None:
        self._unlock()
        if not isinstance(self._folder.system, fs.LocalFileSystem):
            return
        try:
            self._locked = open(self._marker.path, "r+b")  # noqa: SIM115
            os.lockf(self._locked.fileno(), os.F_TLOCK, 0)
        except OSError as error:
            self._unlock()
            if isinstance(error, BlockingIOError):  # other errors: no marker, or no locks here
                raise InputError(f"another run is writing {self._folder}") from None

    def _unlock(self) -> None:
        if self._locked is not None:
            self._locked.close()
            self._locked = None
