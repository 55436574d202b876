"""Checkpoints: numbered generations of Arrow files, each complete once its manifest exists."""

import logging
import re
import time
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from distbp.columns import to_arrow, to_numpy
from distbp.errors import InputError, OutputError
from distbp.io.places import Place

log = logging.getLogger(__name__)

_FORMAT, _MANIFEST = "distbp-checkpoint", "checkpoint.json"
_MODEL = "model or task"
_SHARE = 0.03  # of the run that writing may take


def fingerprint(parts: Iterable[Any]) -> str:
    """Of arrays, and of anything else by its text."""
    code = size = 0
    for part in parts:
        data = (
            np.ascontiguousarray(part).reshape(-1).view(np.uint8)
            if isinstance(part, np.ndarray)
            else repr(part).encode()
        )
        code, size = zlib.crc32(data, code), size + len(data)  # type: ignore[arg-type]
    return f"{size:x}-{code:08x}"


def save_array(generation: Place, number: int, values: np.ndarray) -> str:
    batch = pa.RecordBatch.from_arrays([to_arrow(values.ravel())], ["values"])
    (generation / f"shard-{number}.arrow").write_batches([batch])
    return fingerprint([values])


def load_into(target: np.ndarray, generation: Place, number: int, expected: str) -> bool:
    """Return False, with `target` untouched, if the file is missing or torn.

    A file that cannot be read is not known to be either, and raises `InputError`.
    """
    content = (generation / f"shard-{number}.arrow").read_bytes() or b""
    try:
        batch = pa.ipc.open_file(content).get_batch(0)
        batch.validate()
        values = to_numpy(batch.column(0))
    except (OSError, pa.ArrowException, IndexError, ValueError, TypeError):
        return False
    if whole := values.size == target.size and fingerprint([values]) == expected:
        target[...] = values.reshape(target.shape)
    return whole


class Checkpointed:
    """The part of a shard that saves and restores its messages."""

    _number: int
    _cold: bool  # whether it has no messages of its own

    @property
    def _messages(self) -> np.ndarray:
        raise NotImplementedError

    def save(self, generation: Place) -> tuple[str, str]:
        """The fingerprint, or why it failed: the driver cleans up only once no shard is writing."""
        try:
            return save_array(generation, self._number, self._messages), ""
        except OutputError as error:
            return "", str(error)

    def restore(self, generation: Place, expected: str) -> bool:
        """A shard that has messages of its own keeps them. False if the file is torn."""
        return not self._cold or load_into(self._messages, generation, self._number, expected)


class Checkpoints:
    """Keeps the last two generations of one run."""

    def __init__(self, address: Any, run: dict[str, str], interval: float) -> None:
        """`run` has what must be the same to resume, under the words for it."""
        self.folder, self._run, self._interval = Place.of(address), run, interval
        self.due = time.monotonic() + interval
        self._whole: int | None = None  # the generation that was last written or restored
        self._failing = False

    def restore(self, load: Callable[[Place, list[str]], bool]) -> bool:
        """Try load(generation, its files' fingerprints), newest first, until it succeeds.

        Nothing is deleted here, and a storage error that persists is raised.
        """
        for number in self._numbers(retry=True)[::-1]:
            generation = self._generation(number)
            content = (generation / _MANIFEST).read_bytes()
            try:
                manifest = (generation / _MANIFEST).parse_json(content, _FORMAT)
                run, files = dict(manifest["run"]), list(manifest["files"])
            except (InputError, KeyError, TypeError, ValueError) as error:
                if "format version" in str(error):
                    raise
                log.warning("%s is torn; trying the checkpoint before it", generation)
                continue
            for what in (what for what in self._run if run.get(what) != self._run[what]):
                raise InputError(
                    f"{self.folder} holds a checkpoint of another {what if what in run else _MODEL}"
                    "; repeat that run's options, or name another folder"
                )
            if load(generation, files):
                log.info("resuming from %s", generation)
                self._whole = number
                return True
            log.warning("%s is torn; trying the checkpoint before it", generation)
        return False

    def save(self, write: Callable[[Place], list[str]]) -> None:
        """write(generation) stores the files and returns their fingerprints.

        If that fails, the earlier checkpoints stay, the failure is logged, and the run goes on.
        """
        start = time.monotonic()
        try:
            self._add_generation(write)
        except (OutputError, InputError) as error:
            if not self._failing:
                log.warning("no checkpoint was saved; the solve goes on and tries again: %s", error)
            self._failing = True
        else:
            if self._failing:
                log.info("checkpoints are being saved again")
            self._failing = False
        now = time.monotonic()
        self.due = now + max(self._interval, (now - start) / _SHARE)

    def _add_generation(self, write: Callable[[Place], list[str]]) -> None:
        earlier = self._numbers(retry=False)
        generation = self._generation(number := max(earlier, default=0) + 1)
        try:
            (generation / _MANIFEST).write_json(
                _FORMAT, {"run": self._run, "files": write(generation)}
            )
        except BaseException:
            generation.remove()
            raise
        kept, self._whole = self._whole, number
        for old in earlier:
            if old != kept:
                self._generation(old).remove()

    def _numbers(self, retry: bool) -> list[int]:
        entries = self.folder.entries(retry=retry)
        names = (re.fullmatch(r"distbp-checkpoint-(\d{6,})", entry.base_name) for entry in entries)
        return sorted(int(name[1]) for name in names if name)

    def _generation(self, number: int) -> Place:
        return self.folder / f"distbp-checkpoint-{number:06}"


class SavedArrays:
    """Checkpoints of arrays that the driver holds. Without an address it does nothing."""

    def __init__(self, address: Any, interval: float, model: Iterable[Any]) -> None:
        self._folder = (
            None
            if address is None
            else Checkpoints(address, {_MODEL: fingerprint(model)}, interval)
        )

    @property
    def due(self) -> bool:
        return self._folder is not None and time.monotonic() >= self._folder.due

    def restore(self, like: np.ndarray) -> list[np.ndarray]:
        """Those of the last whole checkpoint, if there is one. Each is shaped like `like`."""
        found: list[np.ndarray] = []

        def load(generation: Place, sums: list[str]) -> bool:
            found[:] = [np.empty_like(like) for _ in sums]
            return all(load_into(found[n], generation, n, code) for n, code in enumerate(sums))

        return found if self._folder and self._folder.restore(load) else []

    def save(self, arrays: list[np.ndarray]) -> None:
        if self._folder:
            self._folder.save(lambda to: [save_array(to, n, a) for n, a in enumerate(arrays)])
