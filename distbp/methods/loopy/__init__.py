"""Loopy belief propagation: sum-product and max-product."""
