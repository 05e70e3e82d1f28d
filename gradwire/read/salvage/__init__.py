"""`salvage`: every value that can be proven from a damaged message."""
