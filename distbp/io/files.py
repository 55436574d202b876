"""Opening files: text in, and output that is written whole or not at all."""

import bz2
import contextlib
import gzip
import lzma
import os
import re
import secrets
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO, Any

from distbp.errors import InputError, OutputError

PathLike = str | os.PathLike[str]
MAX_TEXT = 2**31 - 1  # characters, after decompression
_CHUNK = 1 << 18  # characters read at a time, which stay in a core's second-level cache
STRAY_BYTE = re.compile("[\udc80-\udcff]")  # how `read_chunks` gives a byte that is not UTF-8
NOT_UTF8 = "not UTF-8 text; save it as UTF-8, or add .gz, .xz or .bz2 to the name of a packed file"

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open}
# At most, gzip packs 1,032 to 1 and xz 7,000 to 1; bzip2 packs a run of one byte far more.
_MAX_RATIO = 2**13
_ANY_RATIO_SIZE = 2**26  # 64 MB can do no harm, however small the packed file is


def expansion_limit(characters: int) -> int:
    """Return how many numbers a file of this length may stand for without listing them.

    Any file may take 8 MB. An equality of two variables of 1,000 states is a sparse table with
    110 entries for each character; the 5G and DVB-S2 codes have under 2^19 ones.
    """
    return 2**20 + 128 * characters


@contextlib.contextmanager
def errors_in(where: object) -> Iterator[None]:
    """Start the message of each `InputError` inside a `with` statement with `where`."""
    try:
        yield
    except InputError as error:
        message = str(error)
        raise InputError(f"{where}: " * (not message.startswith(str(where))) + message) from None


def _compression(path: PathLike) -> str:
    return next((suffix for suffix in _OPENERS if str(path).lower().endswith(suffix)), "")


def ending(path: PathLike) -> str:
    """Return the lower-case suffix that names the format: `.uai` for `Model.UAI.gz`."""
    return Path(str(path).lower().removesuffix(_compression(path))).suffix


def read_text(path: PathLike, limit: int = MAX_TEXT) -> str:
    """Return a UTF-8 file, unpacked if its name says so, with line feeds as line ends."""
    text = "".join(read_chunks(path, limit))
    if not text.isascii() and (stray := STRAY_BYTE.search(text)):
        line = text.count("\n", 0, stray.start()) + 1
        raise InputError(f"{path}:{line}: {NOT_UTF8}")
    return text


def read_chunks(path: PathLike, limit: int = MAX_TEXT) -> Iterator[str]:
    """Yield the text of a file in chunks, for formats with comments.

    Bytes that are not UTF-8 stay in it as `STRAY_BYTE`, to be refused only where they matter.
    """
    return _chunks(path, limit, mode="rt", encoding="utf-8-sig", errors="surrogateescape")


def read_bytes(path: PathLike) -> bytes:
    """Return the unpacked content, for a format that declares its own encoding."""
    return b"".join(_chunks(path, MAX_TEXT, mode="rb"))


def _chunks(path: PathLike, limit: int, **mode: str) -> Iterator[Any]:
    size, packed, reason = 0, _compression(path), f"this format is limited to {limit:,} characters"
    try:
        if packed and (most := _ANY_RATIO_SIZE + _MAX_RATIO * os.path.getsize(path)) < limit:
            limit, reason = most, f"a packed file may grow {_MAX_RATIO:,} times; unpack it first"
        with _OPENERS.get(packed, open)(path, **mode) as file:
            while size <= limit and (chunk := file.read(_CHUNK)):
                yield chunk
                size += len(chunk)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    if size > limit:
        raise InputError(f"{path}: {reason}")


def check_output(path: PathLike, endings: Collection[str]) -> None:
    """Refuse, before any work is done, a path that could not take the result."""
    if ending(path) not in [known.lower() for known in endings]:
        raise InputError(f"{path}: the name must end in one of {', '.join(endings)}")
    folder = Path(path).resolve().parent
    if Path(path).is_dir():
        raise InputError(f"{path}: this is a folder")
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"{path}: the folder {folder} does not exist or is not writable")


@contextlib.contextmanager
def writing(path: PathLike) -> Iterator[IO[bytes]]:
    """Yield a file that replaces `path` once it is complete. It is packed if the name says so."""
    target = Path(path).resolve()
    draft = target.with_name(f".distbp-{secrets.token_hex(6)}.tmp")
    try:
        with open(draft, "xb") as file:
            with _packing(file, path) as packed:
                yield packed
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    except OSError as error:
        raise OutputError(f"could not write {path}: {error.strerror or error}") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _packing(file: IO[bytes], path: PathLike) -> contextlib.AbstractContextManager[Any]:
    """Return a stream into `file`, which stays open. The levels favour speed."""
    match _compression(path):
        case ".gz":
            return gzip.GzipFile(Path(path).name, "wb", compresslevel=3, fileobj=file)
        case ".xz":
            return lzma.open(file, "wb", preset=1)
        case ".bz2":
            return bz2.open(file, "wb")
    return contextlib.nullcontext(file)
