import io
import json

import numpy as np
import pytest
from PIL import Image, ImageDraw

import distbp
from distbp import vision
from distbp.vision.scenes import scene
from tests import middlebury


@pytest.mark.parametrize(("name", "published"), [("tsukuba", 369_279), ("venus", 3_050_969)])
def test_the_middlebury_energies(data, name, published):
    graph, floor = middlebury.graph(data, name), middlebury.BOUNDS[name]
    labels = np.rint(middlebury.disparities(data, name, "computed-labelling")).astype(int)
    assert graph.log_value(labels.ravel()) == -published
    for shards, slack in ((None, 1.003), (8, 1.005)):
        best = distbp.map_assignment(graph, shards=shards)
        assert (best.report.method, best.report.finished) == ("trws", True)
        assert floor / 1.001 <= -best.bound <= published
        assert -best.log_value <= slack * floor


@pytest.mark.parametrize("name", ["tsukuba", "venus"])
def test_stereo_with_its_defaults(data, command, tmp_path, name):
    pair = [middlebury.path(data, name, part) for part in ("imL", "imR")]
    assert command("stereo", *pair, "--out", tmp_path / "d.png")[0] == 0
    assert middlebury.share_wrong(data, name, np.load(tmp_path / "d.npy")) <= 0.06


@pytest.mark.slow
def test_stereo_finds_its_range_and_knows_where_it_is_unsure():
    left, right, truth = scene(120, 200, 40)
    result = vision.stereo(left, right, confidence=True)
    wrong = np.abs(result.labels - truth) > 1
    assert wrong.mean() < 0.15
    assert result.lower_bound <= result.energy
    assert result.confidence[wrong].mean() < result.confidence[~wrong].mean() - 0.05


def shapes():
    y, x = np.indices((60, 80))
    disc = np.hypot(y - 30, x - 40) < 18
    clean = np.where(disc[..., None], [200, 90, 60], [70, 110, 160])
    noisy = clean + np.random.default_rng(0).normal(0, 15, clean.shape)
    return disc, clean, np.clip(noisy, 0, 255).astype(np.uint8)


@pytest.mark.parametrize(
    ("mode", "ending"),
    [
        ("L", "png"),
        ("RGB", "tif"),
        ("RGBA", "png"),
        ("LA", "png"),
        ("P", "png"),
        ("I;16", "png"),
        ("I;16", "TIFF"),
        ("CMYK", "jpg"),
    ],
)
@pytest.mark.slow
def test_denoising_every_kind_of_file(command, tmp_path, mode, ending):
    _, clean, noisy = shapes()
    scale, grey = 257 if mode == "I;16" else 1, mode[0] in "LI"
    clean, noisy = (clean[..., 0], noisy[..., 0]) if grey else (clean, noisy)
    image = Image.fromarray(noisy * np.uint16(scale) if scale > 1 else noisy)
    image = image.quantize() if mode == "P" else image.convert(mode)
    if "A" in mode:
        image.putalpha(99)
    image.save(tmp_path / f"in.{ending}", quality=100) if ending == "jpg" else image.save(
        tmp_path / f"in.{ending}"
    )
    words = ("--out", tmp_path / "out.png", "--confidence", tmp_path / "sure.png", "--json")
    status, printed, _ = command("denoise", tmp_path / f"in.{ending}", *words)
    assert (status, json.loads(printed)["method"]) == (0, "trws")
    out = vision.read_image(tmp_path / "out.png")
    if "A" in mode:
        assert (out[..., -1] == 99).all()
    errors = out[..., : 1 if grey else 3] / scale - np.atleast_3d(clean)
    assert np.sqrt((errors**2).mean()) < 15 / 2
    assert Image.open(tmp_path / "sure.png").size == (80, 60)


@pytest.mark.parametrize("style", ["layer", "white", "copy", "jpeg", "soft", "numbers"])
@pytest.mark.slow
def test_scribbles_as_people_draw_them(style):
    disc, _, noisy = shapes()
    canvas = {
        "layer": Image.new("RGBA", (80, 60)),
        "copy": Image.fromarray(noisy),
        "numbers": Image.new("L", (80, 60)),
    }
    drawing = canvas.get(style, Image.new("RGB", (80, 60), "white"))
    pen, colours = ImageDraw.Draw(drawing), (1, 2) if style == "numbers" else ("blue", "lime")
    pen.line((4, 6, 70, 5), colours[0], 7)
    pen.line((30, 26, 50, 33), colours[1], 7)
    if style == "soft":
        drawing = drawing.resize((200, 150), Image.BILINEAR).resize((80, 60), Image.BILINEAR)
    if style == "jpeg":
        drawing.save(file := io.BytesIO(), "JPEG", quality=85)
        drawing = Image.open(file)
    result = vision.segment(noisy, np.array(drawing))
    assert (result.labels == disc).mean() > 0.99


def test_bad_pictures_and_clashing_names_are_refused(command, tmp_path):
    good, small, torn = (tmp_path / name for name in ("good.png", "small.png", "torn.png"))
    Image.fromarray(shapes()[2]).save(good)
    Image.new("L", (3, 3)).save(small)
    torn.write_bytes(good.read_bytes()[:999])
    for words, message in (
        (("stereo", good, small, "--out", tmp_path / "x.png"), "differ in size"),
        (("denoise", torn, "--out", tmp_path / "x.png"), "torn.png: image file is truncated"),
        (("denoise", __file__, "--out", tmp_path / "x.png"), "not a picture"),
        (("denoise", good, "--out", good), "not an input"),
        (("segment", good, good, "--out", tmp_path / "x.png"), "2 to 64 colours"),
    ):
        status, _, errors = command(*words)
        assert (status, message in errors) == (2, True), errors
