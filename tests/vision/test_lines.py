"""Thin lines among specks, deep pictures' outliers, types of pixel, and options."""

import numpy as np
import pytest
from scipy.ndimage import binary_dilation

import distbp
from distbp import vision
from distbp.vision.scenes import scene


def star(side=90):
    """Lines of one pixel in twelve directions."""
    drawn, steps = np.zeros((side, side), bool), np.arange(10, side // 2 - 3)
    for angle in np.radians([0, 20, 45, 70, 90, 135, 160, 190, 225, 255, 300, 330]):
        direction = np.array([np.sin(angle), np.cos(angle)])
        offsets = np.rint(np.outer(direction / np.abs(direction).max(), steps)).astype(int)
        drawn[tuple(side // 2 + offsets)] = True
    return drawn


@pytest.mark.parametrize(("paper", "ink"), [(190, 50), (60, 200)])
@pytest.mark.parametrize(("share", "kept"), [(0, 1), (0.005, 0.99), (0.05, 0.97), (0.15, 0.9)])
@pytest.mark.slow
def test_lines_of_any_direction_stay_while_specks_go(paper, ink, share, kept):
    random, lines = np.random.default_rng(0), star()
    clean, specks = np.where(lines, ink, paper), random.random(lines.shape) < share
    noisy = np.where(specks, 255 * random.integers(2, size=lines.shape), random.normal(clean, 6))
    right = np.abs(vision.denoise(noisy.astype(np.uint8)).picture - clean) < 40
    assert right[lines & ~specks].mean() >= kept
    free = specks & ~binary_dilation(lines)
    assert (~right[free]).sum() <= 0.05 * free.sum()  # those that form clumps or short lines


@pytest.mark.parametrize("share", [0.002, 0.02])
@pytest.mark.slow
def test_hot_and_dead_pixels_go_from_deep_pictures(share):
    random, lines = np.random.default_rng(0), star(60)
    clean = np.where(lines, 40_000, 9000) + np.arange(60) * 2
    specks = (random.random(lines.shape) < share) & ~binary_dilation(lines, np.ones((3, 3)))
    noisy = np.where(specks, random.integers(65_536, size=lines.shape), random.normal(clean, 10))
    right = np.abs(vision.denoise(noisy.astype(np.uint16)).picture - clean) < 100
    assert right[~specks].all() and right[specks].mean() > 0.9


@pytest.mark.parametrize(
    ("kind", "scale", "shift"),
    [
        (np.int8, 1, -128),
        (np.uint16, 257, 0),
        (np.uint32, 1, 4e9),
        (np.float16, 200, 0),
        (np.float64, 1e-60, 0),
        (np.float64, 1, 1e12),
    ],
)
@pytest.mark.slow
def test_any_type_of_pixel(kind, scale, shift):
    def stored(values):
        return (values * float(scale) + shift).astype(kind)

    clean = np.repeat([60.0, 180.0], 15)[:, None] * np.ones((20, 1, 3))
    noisy = np.rint(np.random.default_rng(0).normal(clean, 8))
    picture = vision.denoise(stored(noisy)).picture
    assert picture.dtype == kind and ((picture.astype(float) - shift) / scale - clean).std() < 4
    left, right, truth = scene(30, 60, 6)
    assert (np.abs(vision.stereo(stored(left), stored(right)).labels - truth) <= 1).mean() > 0.9
    strokes, drawn = np.zeros(noisy.shape, np.uint8), noisy.copy()
    for layer in (strokes, drawn):
        layer[5:15, 3:7], layer[5:15, 22:26] = (0, 0, 255), (255, 0, 0)
    for scribbles in (strokes, stored(drawn)):
        assert (vision.segment(stored(noisy), scribbles).labels == (clean[..., 0] > 99)).all()


def test_masks_and_idle_options_are_refused(tmp_path):
    plain = np.arange(16.0).reshape(4, 4)
    masked = np.ma.masked_equal(plain, 5)
    for call, message in [
        (lambda: vision.denoise(masked), "missing values"),
        (lambda: vision.stereo(plain, masked), "missing values"),
        (lambda: vision.segment(plain, masked), "missing values"),
        (lambda: vision.denoise(plain, checkpoint=tmp_path), "checkpoint"),
        (lambda: vision.stereo(plain, plain, timelimit=1), "time_limit"),
        (lambda: vision.stereo(plain, plain, 2.5), "disparities must be integers"),
        (lambda: vision.denoise(plain, "3"), "noise must be a number"),
        (lambda: vision.denoise(plain, levels=[3, 4]), "levels must be a number"),
    ]:
        with pytest.raises(distbp.InputError, match=message):
            call()
