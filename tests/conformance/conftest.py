import pytest

from fuzz.decoders import NO_CARGO, build_rust, rust_decoder


@pytest.fixture(scope="session")
def rust():
    """The Rust decoder, with both of the crate's binaries built."""
    if not build_rust():
        pytest.skip(NO_CARGO)
    with rust_decoder() as decoder:
        yield decoder
