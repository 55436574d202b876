"""The methods for discrete models, and the choice among them."""
