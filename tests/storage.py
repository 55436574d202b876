"""A file system that fails on demand."""

import itertools

from pyarrow import fs

from distbp.runtime.locations import Location


class Faulty(fs.FileSystemHandler):
    """The local one, which first calls `before(operation, path)`. That may raise."""

    def __init__(self, before):
        self.before = before

    def get_type_name(self):
        return "faulty"

    def __eq__(self, other):
        return isinstance(other, Faulty)


def _forward(operation, method):
    def call(self, path, *rest):
        self.before(operation, str(getattr(path, "base_dir", path)))
        return getattr(fs.LocalFileSystem(), method)(path, *rest[: operation == "move"])

    return call


for _name in Faulty.__abstractmethods__:
    setattr(Faulty, _name, _forward(_name, _name.removesuffix("_selector")))
Faulty.__abstractmethods__ = frozenset()


def faulty(before):
    return fs.PyFileSystem(Faulty(before))


def full_disk(folder, failures):
    """The folder, on storage that has no room for its first `failures` files."""
    writes = itertools.count()

    def before(operation, _):
        if operation == "open_output_stream" and next(writes) < failures:
            raise OSError(28, "No space left on device")

    return Location(faulty(before), str(folder))
