"""Preamble, records, checksums and limits. Bytes in, records out, and no I/O."""
