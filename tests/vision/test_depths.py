"""Pictures of more than 8 bits, with hot pixels, and in mixed types."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from distbp import vision
from distbp.vision.scenes import scene


def rms(errors):
    return np.sqrt(np.mean(np.square(errors)))


@pytest.mark.parametrize("base", [1080, 1395, 30_000])
@pytest.mark.slow
def test_a_wide_range_does_not_coarsen_denoising(base):
    clean = np.full((30, 40), float(base))
    clean[:, 20:] += 80
    clean[0] = np.linspace(100, 65_000, 40)
    noisy = np.rint(clean + 10 * np.random.default_rng(0).normal(size=clean.shape))
    result = vision.denoise(noisy.astype(np.uint16), confidence=True)
    assert rms((result.picture - clean)[1:]) < 4
    assert rms((result.picture - noisy)[0]) < 4
    assert 0.5 < result.confidence.mean() <= 1


@pytest.mark.parametrize(
    ("shape", "part"),
    [((120, 160), np.s_[:, :50]), ((120, 160), np.s_[30:90, 50:110]), ((1, 900), np.s_[:])],
)
@pytest.mark.slow
def test_noise_is_found_beside_blank_areas_and_in_one_row(shape, part):
    clean, noisy = np.full((2, *shape), 255.0)
    clean[part] = 100
    noisy[part] = np.random.default_rng(0).normal(100, 10, clean[part].shape)
    for turn in (np.asarray, np.transpose):
        picture = turn(vision.denoise(turn(noisy).astype(np.uint8)).picture)
        assert rms((picture - clean)[part]) < 7


@pytest.mark.parametrize("noise", [0, 8])
@pytest.mark.slow
def test_thin_strokes_stay_and_specks_go(noise):
    page, random = Image.new("L", (160, 120), 230), np.random.default_rng(0)
    ImageDraw.Draw(page).text((4, 4), "Sum and product, or max\n" * 6, fill=30, spacing=1)
    clean, specks = np.array(page, float), np.s_[90::12, 3::22]
    noisy = np.rint(clean + noise * random.normal(size=clean.shape)).clip(0, 255)
    noisy[specks] = random.integers(100, size=noisy[specks].shape)
    errors = vision.denoise(noisy.astype(np.uint8)).picture - clean
    assert (np.abs(errors) > max(4 * noise, 1)).mean() < 0.001  # commas' tips pass for specks
    assert not noise or rms(errors) < 0.7 * noise
    assert np.abs(errors[specks]).max() <= 2 * noise


def test_dense_specks_go_even_where_they_touch():
    random, clean = np.random.default_rng(0), np.full((100, 100), 60.0)
    clean[20:70, 30:80] = 160
    noisy = random.normal(clean, 8)
    noisy = np.where(random.random(clean.shape) < 0.1, random.integers(256, size=(100, 100)), noisy)
    assert (np.abs(vision.denoise(noisy.astype(np.uint8)).picture - clean) > 60).sum() < 30


@pytest.mark.slow
def test_a_float_tiff_keeps_its_units(command, tmp_path):
    clean = np.repeat([-0.3, 0.7], 600).reshape(30, 40)
    noisy = clean + 0.03 * np.random.default_rng(0).normal(size=clean.shape)
    vision.write_image(noisy.astype(np.float32), tmp_path / "a.tif")
    for out in ("b.tif", "b.png"):
        assert (
            command("denoise", tmp_path / "a.tif", "--noise", 0.03, "--out", tmp_path / out)[0] == 0
        )
    assert rms(vision.read_image(tmp_path / "b.tif")[..., 0] - clean) < 0.012


@pytest.mark.slow
def test_stereo_does_not_depend_on_how_brightness_is_stored():
    left, right, truth = scene(40, 80, 8)
    deep = [(4 * picture.mean(axis=2)).astype(np.uint16) for picture in (left, right)]
    deep[0][0, 0] = 65535
    for pair in ((left * 1.0, right), (left / 255, right), deep):
        assert (np.abs(vision.stereo(*pair).labels - truth) <= 1).mean() > 0.9


@pytest.mark.slow
def test_strokes_on_a_copy_of_any_depth():
    grey = np.repeat([80, 160], 30) + 5 * np.random.default_rng(0).normal(size=(40, 60))
    rgb = np.dstack([grey.astype(np.uint8)] * 3)
    rgba, deep = np.dstack((rgb, np.full((40, 60), 255, np.uint8))), rgb[..., :1] * np.uint16(257)
    rgba[0, 0, 3] = 0

    def drawn(picture, first=(0, 0, 255), second=(255, 0, 0)):
        picture = picture.copy()
        picture[10:30, 8:13, :3], picture[10:30, 45:50, :3] = first, second
        return picture

    for pair in (
        (rgba, drawn(rgba)),
        (deep, drawn(rgb)),
        (deep, drawn(deep, 0, 65535)),
        (rgb / 255, drawn(rgb) / 255),
    ):
        assert np.bincount(vision.segment(*pair).labels.ravel()).tolist() == [1200, 1200]
