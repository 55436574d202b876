"""Sequential tree-reweighted message passing, for MAP on pairwise models."""
