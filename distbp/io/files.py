"""Opening files: text in, and output that is written whole or not at all."""

import contextlib
import gzip
import os
import secrets
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

from distbp.errors import InputError, OutputError

PathLike = str | os.PathLike[str]
MAX_TEXT = 2**31 - 1  # characters, after decompression


def ending(path: PathLike) -> str:
    """The lower-case suffix that names the format: `.uai` for `Model.UAI.gz`."""
    return Path(str(path).lower().removesuffix(".gz")).suffix


def _gzipped(path: PathLike) -> bool:
    return str(path).lower().endswith(".gz")


def read_text(path: PathLike, limit: int = MAX_TEXT) -> str:
    """A UTF-8 file, gzipped if its name says so, with every line ending in a line feed."""
    return "".join(read_chunks(path, limit))


def read_chunks(path: PathLike, limit: int = MAX_TEXT) -> Iterator[str]:
    """That text in pieces that fit the processor's cache."""
    size = 0
    try:
        with (gzip.open if _gzipped(path) else open)(path, "rt", encoding="utf-8-sig") as file:
            while size <= limit and (chunk := file.read(1 << 18)):
                yield chunk
                size += len(chunk)
    except UnicodeDecodeError:
        raise InputError(
            f"{path}: not UTF-8 text; save it as UTF-8, or add .gz to its name if it is gzipped"
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    if size > limit:
        raise InputError(f"{path}: this format is limited to {limit:,} characters")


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
    """A file that replaces `path` once it is complete; gzipped if the name says so."""
    target = Path(path).resolve()
    draft = target.with_name(f".distbp-{secrets.token_hex(6)}.tmp")
    try:
        with open(draft, "xb") as file:
            if _gzipped(path):
                with gzip.GzipFile(target.name, "wb", compresslevel=3, fileobj=file) as packed:
                    yield packed  # type: ignore[misc]
            else:
                yield file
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
