"""The specification, section by section. Everything here is exact, and does no I/O."""
