"""A file system that fails on demand."""

from pyarrow import fs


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
