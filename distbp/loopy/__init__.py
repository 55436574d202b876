"""Loopy belief propagation on shards."""
