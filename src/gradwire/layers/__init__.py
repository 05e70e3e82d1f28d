"""Tensors as layers of segments: their records, and how their elements are built from them."""
