"""Tools that build, generate and mutate gradwire messages for testing decoders."""
