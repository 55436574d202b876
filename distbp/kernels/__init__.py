"""Compiled message updates and layouts: arrays in, arrays out."""
