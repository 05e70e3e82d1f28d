"""Streams of unsigned integers, and the coders that store them."""
