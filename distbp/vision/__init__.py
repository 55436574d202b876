"""Stereo, denoising and segmentation as labelling problems on the pixel grid."""

from distbp.io.images import read_image, write_image
from distbp.vision.denoising import denoise
from distbp.vision.labelling import Labelling
from distbp.vision.matching import stereo
from distbp.vision.segmentation import segment

__all__ = ["Labelling", "denoise", "read_image", "segment", "stereo", "write_image"]
