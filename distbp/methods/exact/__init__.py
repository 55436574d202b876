"""Exact inference: elimination orders, clique trees, and discrete queries on them."""
