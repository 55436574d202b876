"""Low-density parity-check codes: reading, encoding, decoding, and error rates."""

from distbp.ldpc.code import Code, Decoded
from distbp.ldpc.reading import read
from distbp.ldpc.simulation import Point, simulate

__all__ = ["Code", "Decoded", "Point", "read", "simulate"]
