import numpy as np
import pytest
from PIL import Image

import distbp
from distbp.vision import read_image, scribbles


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("ending", ["png", "gif", "jpg", "webp"])
def test_compression_adds_no_classes(tmp_path, mode, ending):
    drawn, expected = np.full((40, 48, 3), 255, np.uint8), np.full((40, 48), -1)
    drawn[25:33, 10:40], expected[25:33, 10:40] = (0, 0, 255), 0
    drawn[5:13, 5:30], expected[5:13, 5:30] = (255, 120, 0), 1
    Image.fromarray(drawn).convert(mode).save(tmp_path / f"a.{ending}")
    classes, _ = scribbles.find(read_image(tmp_path / f"a.{ending}"), np.full_like(drawn, 128))
    assert set(classes.flat) == {-1, 0, 1}
    assert ((classes == expected) | (classes == -1)).all()


def test_greys_that_compression_blurs_together_are_refused(tmp_path):
    drawn = np.full((40, 48), 255, np.uint8)
    drawn[25:33, 10:40], drawn[5:13, 5:30] = 29, 76
    Image.fromarray(drawn).save(tmp_path / "a.jpg")
    with pytest.raises(distbp.InputError, match="colours"):
        scribbles.find(read_image(tmp_path / "a.jpg"), np.full((40, 48, 1), 128))


def test_small_labels_in_thin_strokes_are_all_classes():
    drawn = np.zeros((20, 20), np.uint8)
    drawn[2:8, 2:8], drawn[10], drawn[13], drawn[16] = 1, 2, 3, 4
    classes, _ = scribbles.find(drawn, np.full((20, 20, 1), 128))
    np.testing.assert_array_equal(classes + 1, drawn)
