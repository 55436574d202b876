"""Pictures come out with the values that are in the file."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

import distbp
from distbp.vision import read_image, write_image
from distbp.vision.scenes import scene

TYPES = ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "f2", "f4", "f8"]


def samples(dtype, channels=1):
    random, shape = np.random.default_rng(0), (18, 21, channels)
    if dtype[0] == "f":
        return random.normal(0, 100, shape).astype(dtype)
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    "saved", [{}, {"compression": "lzw", "byteorder": ">"}, {"tile": (16, 16), "bigtiff": True}]
)
def test_tiff_samples_of_every_type(tmp_path, dtype, saved):
    path, grey, colour = tmp_path / "a.tif", samples(dtype), samples(dtype, 3)
    for expected, stored, layout in (
        (grey, grey[..., 0], {}),
        (colour, colour, {"photometric": "rgb"}),
        (colour, colour.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}),
    ):
        tifffile.imwrite(path, stored, **layout, **saved)
        np.testing.assert_array_equal(read_image(path), expected)


@pytest.mark.parametrize(
    ("stored", "bits", "expected"),
    [
        (np.array([0, 5, 255], "u1"), None, [255, 250, 0]),
        (np.array([0, 5, 65535], "u2"), None, [65535, 65530, 0]),
        (np.array([0, 5, 15], "u1"), 4, [255, 170, 0]),
        (np.array([0, 0.25, 1], "f4"), None, [1, 0.75, 0]),
        (np.array([0, 1, 1], bool), None, [255, 0, 0]),
    ],
)
def test_min_is_white_is_turned_so_that_larger_is_brighter(tmp_path, stored, bits, expected):
    tifffile.imwrite(tmp_path / "a.tif", stored[None], photometric="miniswhite", bitspersample=bits)
    assert read_image(tmp_path / "a.tif").ravel().tolist() == expected


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        *((mode, "tiff_lzw") for mode in ("1", "P", "LA", "RGBA", "CMYK", "YCbCr")),
        ("1", "group4"),
        ("RGB", "jpeg"),
        ("YCbCr", "jpeg"),
    ],
)
@pytest.mark.parametrize("orientation", range(1, 9))
def test_8_bit_tiffs_agree_with_pillow(tmp_path, mode, compression, orientation):
    image = (
        Image.fromarray(samples("u1", 4)).convert("RGBA" if "A" in mode else "RGB").convert(mode)
    )
    image.save(tmp_path / "plain.tif", compression=compression)
    image.save(tmp_path / "a.tif", compression=compression, tiffinfo={274: orientation})
    with Image.open(tmp_path / "plain.tif") as plain:
        shown = plain.convert({"1": "L", "LA": "LA", "RGBA": "RGBA"}.get(mode, "RGB"))
    shown.getexif()[274] = orientation
    expected = np.atleast_3d(ImageOps.exif_transpose(shown))
    rounding = 2 * (compression == "jpeg")
    np.testing.assert_allclose(read_image(tmp_path / "a.tif").astype(int), expected, atol=rounding)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_deep_pictures_are_read_and_written_whole(tmp_path, channels):
    pixels = samples("u2", channels)
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(pixels))
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), pixels)
    for name, values in (("b.png", pixels), *(("b.tif", samples(t, channels)) for t in TYPES)):
        write_image(values, tmp_path / name)
        np.testing.assert_array_equal(read_image(tmp_path / name), values)


def test_a_16_bit_ppm(tmp_path):
    pixels = samples("u2", 3)
    (tmp_path / "a.ppm").write_bytes(b"P6 21 18 65535\n" + pixels.astype(">u2").tobytes())
    np.testing.assert_array_equal(read_image(tmp_path / "a.ppm"), pixels)


@pytest.mark.parametrize("compression", [None, "lzw", "zlib"])
def test_a_tiff_that_is_cut_short_is_refused(tmp_path, compression):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, samples("u2")[..., 0], compression=compression, rowsperstrip=4)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(distbp.InputError, match=r"a\.tif"):
        read_image(path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "low", "high", "channels"),
    [
        ("i1", -80, 80, 1),
        ("f2", 0.2, 0.8, 1),
        ("u4", 1e9, 4e9, 1),
        ("u2", 9e3, 5e4, 3),
        ("f8", -1, 1, 3),
    ],
)
def test_denoising_keeps_the_units_of_a_tiff(command, tmp_path, dtype, low, high, channels):
    clean = np.repeat([low, high], 300 * channels).reshape(20, 30, channels)
    noise = (high - low) / 30
    noisy = np.random.default_rng(0).normal(clean, noise).astype(dtype)
    write_image(noisy, tmp_path / "a.tif")
    for out in ("b.tif", "b.png", "b.jpg"):
        assert command("denoise", tmp_path / "a.tif", "--out", tmp_path / out)[0] == 0
        picture = read_image(tmp_path / out)
        assert picture[:9].max() < picture[11:].min()
    assert (tifffile.imread(tmp_path / "b.tif").reshape(clean.shape) - clean).std() < noise / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [("i1", 1, -128), ("u2", 257, 0), ("f8", 1 / 255, 0), ("u4", 2**24, 0)],
)
def test_stereo_and_segmentation_of_deep_tiffs(command, tmp_path, dtype, scale, offset):
    left, right, truth = scene(40, 80, 8)
    halves = np.random.default_rng(0).normal(np.repeat([80, 160], 40), 5, (40, 80))
    for name, picture in (("l.tif", left), ("r.tif", right), ("h.tif", halves)):
        write_image((picture * float(scale) + offset).astype(dtype), tmp_path / name)
    strokes = np.zeros((40, 80, 3), np.uint8)
    strokes[10:30, 8:13, 2] = strokes[10:30, 65:70, 0] = 255
    write_image(strokes, tmp_path / "s.png")
    out = ("--out", tmp_path / "out.tif")
    assert command("stereo", tmp_path / "l.tif", tmp_path / "r.tif", *out)[0] == 0
    assert (np.abs(np.load(tmp_path / "out.npy") - truth) <= 1).mean() > 0.9
    assert command("segment", tmp_path / "h.tif", tmp_path / "s.png", *out)[0] == 0
    assert np.bincount(np.load(tmp_path / "out.npy").ravel()).tolist() == [1600, 1600]
