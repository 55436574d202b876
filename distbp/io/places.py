"""Folders on any `pyarrow.fs` file system, and the tables and JSON that we keep in them."""

import contextlib
import dataclasses
import json
import os
import secrets
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
from pyarrow import fs

from distbp.errors import InputError, OutputError


@dataclasses.dataclass(frozen=True)
class Place:
    system: fs.FileSystem
    path: str

    @classmethod
    def of(cls, address: Any, system: fs.FileSystem | None = None) -> "Place":
        """From a local path, an address such as s3://bucket/key, or a path in `system`."""
        if isinstance(address, Place):
            return address
        if system is not None:
            return cls(system, str(address).rstrip("/"))
        if "://" not in str(address):
            return cls(fs.LocalFileSystem(), os.path.abspath(address))
        try:
            system, path = fs.FileSystem.from_uri(str(address))
        except (OSError, pa.ArrowException):  # Arrow's message would repeat any credentials
            raise InputError(f"cannot open this {str(address).partition(':')[0]} address") from None
        return cls(system, path.rstrip("/"))

    def __truediv__(self, name: str) -> "Place":
        return Place(self.system, f"{self.path}/{name}")

    def __str__(self) -> str:
        return self.path

    def holds(self, other: "Place") -> bool:
        return self.system.equals(other.system) and f"{other.path}/".startswith(f"{self.path}/")

    def exists(self) -> bool:
        with self.reading():
            return bool(self.system.get_file_info(self.path).type != fs.FileType.NotFound)

    def names_a_folder(self) -> bool:
        with self.reading():
            return bool(self.system.get_file_info(self.path).type == fs.FileType.Directory)

    def names(self) -> list[str]:
        """Of what this folder holds, sorted."""
        with self.reading():
            found = self.system.get_file_info(fs.FileSelector(self.path, allow_not_found=True))
        return sorted(entry.base_name for entry in found)

    def make_empty(self) -> Callable[[], None]:
        """Returns a function that takes back this and whatever is then written here."""
        if self.names():
            raise InputError(f"{self} is not empty; name a new folder")
        existed = self.exists()
        with self._failing():
            self.system.create_dir(self.path)
        return self._clear if existed else self.remove

    def _clear(self) -> None:
        with contextlib.suppress(InputError):
            for name in self.names():
                (self / name).remove()

    def remove(self) -> None:
        with contextlib.suppress(OSError, InputError):
            folder = self.names_a_folder()
            (self.system.delete_dir if folder else self.system.delete_file)(self.path)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException, KeyError, UnicodeError) as error:
            raise InputError(f"{self}: {error}") from None

    @contextlib.contextmanager
    def writing(self) -> Iterator[pa.NativeFile]:
        """A file that appears whole or not at all."""
        folder = self.path.rpartition("/")[0]
        draft = Place(self.system, f"{folder}/.distbp-{secrets.token_hex(6)}.tmp")
        try:
            with self._failing():
                self.system.create_dir(folder)
                with self.system.open_output_stream(draft.path, compression=None) as file:
                    yield file
                self.system.move(draft.path, self.path)
        except BaseException:
            draft.remove()
            raise

    def write_json(self, kind: str, facts: dict[str, Any]) -> None:
        with self.writing() as file:
            file.write(json.dumps({"format": kind, "format_version": 1, **facts}).encode())

    def read_json(self, kind: str) -> dict[str, Any]:
        with self.reading(), self.system.open_input_file(self.path) as file:
            try:
                facts = json.loads(file.read().decode("utf-8-sig"))
            except (ValueError, RecursionError) as error:
                raise InputError(f"{self}: not JSON in UTF-8: {error}") from None
        if not isinstance(facts, dict) or facts.get("format") != kind:
            raise InputError(f"{self}: expected the format {kind}")
        if facts.get("format_version") != 1:
            raise InputError(
                f"{self}: this release reads format version 1, not {facts.get('format_version')}"
            )
        return facts

    def write_batches(self, batches: list[pa.RecordBatch]) -> None:
        with self.writing() as file, pa.ipc.new_file(file, batches[0].schema) as writer:
            for batch in batches:
                writer.write_batch(batch)

    def read_batch(self, number: int) -> pa.RecordBatch:
        with self.reading(), self.system.open_input_file(self.path) as file:
            return pa.ipc.open_file(file).get_batch(number)

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OutputError(f"could not write {self}: {error}") from None


@contextlib.contextmanager
def visible(folder: Place) -> Iterator[Place]:
    """A new file in the folder, for other nodes to look for with `require_seen`."""
    probe = folder / f".probe-{secrets.token_hex(6)}"
    with probe.writing():
        pass
    try:
        yield probe
    finally:
        probe.remove()


def require_seen(folder: Place, answers: list[bool]) -> None:
    if not all(answers):
        raise InputError(
            f"some node cannot see {folder}: use a shared file system or an object store"
        )
