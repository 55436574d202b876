"""Pictures, as (height, width, channels) or deep grey. Two or four channels end in alpha."""

import logging
import math
import struct
import warnings

import numpy as np
from PIL import Image, ImageOps

from distbp.errors import InputError
from distbp.io.files import PathLike, check_output, ending, writing

log = logging.getLogger(__name__)

MAX_PIXELS = 2**26
ENDINGS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".tif": "TIFF", ".tiff": "TIFF"}
RAW_ENDINGS = (".npy", ".png", ".tif", ".tiff")
_READ = ("PNG", "JPEG", "TIFF", "BMP", "PPM", "WEBP", "GIF")


def read_image(path: PathLike) -> np.ndarray:
    """Upright, as a viewer shows it. Deep grey keeps its values."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_READ) as file:
            if file.width * file.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            if file.format == "TIFF" and getattr(file, "is_animated", False):
                log.warning("%s has several pages; reading the first", path)
            file.getexif()  # keeps the orientation
            file.info.pop("exif", None)  # or turning would write it anew, which odd tags break
            image = ImageOps.exif_transpose(file)
            if image.mode[0] in "IF":
                return _deep(np.asarray(image))[..., None]
            pixels = np.asarray(image.convert("RGBA"))
    except Image.UnidentifiedImageError:
        raise InputError(f"{path}: not a picture in one of {', '.join(_READ)}") from None
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    except (TypeError, LookupError, OverflowError, struct.error) as error:  # from Pillow's parsers
        raise InputError(f"{path}: the picture is damaged: {error}") from None
    grey, opaque = (pixels[..., 1:3] == pixels[..., :1]).all(), (pixels[..., 3] == 255).all()
    return pixels[..., ([0] if grey else [0, 1, 2]) + ([] if opaque else [3])]


def _deep(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise ValueError("some pixels are not finite")
    return values.astype(np.uint16 if (values.astype(np.uint16) == values).all() else values.dtype)


def fit_for(values: np.ndarray, path: PathLike) -> np.ndarray:
    """32-bit grey is scaled to 16 bits, unless the format can hold it."""
    if values.itemsize < 4 or ENDINGS[ending(path)] == "TIFF":
        return values
    low, high = min(float(values.min()), 0), max(float(values.max()), 1)
    return np.rint((values - low) * (65535 / (high - low))).astype(np.uint16)


def write_image(pixels: np.ndarray, path: PathLike) -> None:
    """JPEG keeps neither alpha nor 16 bits."""
    check_output(path, ENDINGS)
    shape, kind = getattr(pixels, "shape", ()), ENDINGS[ending(path)]
    if len(shape) not in (2, 3) or 0 in shape or math.prod(shape[2:]) > 4:
        raise InputError("a picture is an array (height, width) or (height, width, 1 to 4)")
    pixels = np.atleast_3d(pixels)
    deep = (np.int32, np.float32, np.float64) if (kind, pixels.shape[2]) == ("TIFF", 1) else ()
    if pixels.dtype not in (bool, np.uint8, np.uint16, *deep):
        raise InputError(
            f"a picture is uint8 or uint16, or float in a grey TIFF; got {pixels.dtype}"
        )
    if pixels.dtype == bool:
        pixels = pixels * np.uint8(255)
    if pixels.dtype == np.uint16 and (kind == "JPEG" or pixels.shape[2] > 1):
        pixels = (pixels >> 8).astype(np.uint8)
    if kind == "JPEG":
        pixels = pixels[..., : 3 if pixels.shape[2] > 2 else 1]
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    with writing(path) as file:
        image.save(file, kind, **{"quality": 95} if kind == "JPEG" else {})


def write_labels(labels: np.ndarray, path: PathLike) -> None:
    """As a NumPy array, or as a picture whose values are the labels."""
    if ending(path) != ".npy":
        return write_image(labels.astype(np.uint8 if labels.max() < 256 else np.uint16), path)
    with writing(path) as file:
        np.save(file, labels, allow_pickle=False)
