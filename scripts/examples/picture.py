"""Make docs/stereo.png: a generated left view, its disparities, and the confidence in them."""

import sys

import numpy as np

from distbp import vision
from distbp.vision.scenes import scene

left, right, _ = scene(220, 300, 24, seed=3)
result = vision.stereo(left, right, confidence=True)
sure = np.broadcast_to(255 * result.confidence[..., None], left.shape).astype(np.uint8)
vision.write_image(
    np.hstack((left, result.picture, sure)), sys.argv[1] if sys.argv[1:] else "stereo.png"
)
