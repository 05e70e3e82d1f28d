"""Run one Python target under atheris: python -m fuzz.targets NAME [libFuzzer arguments]."""

import sys
from importlib import import_module

import atheris

from ..mutation import mutate_message


def main() -> None:
    name = sys.argv.pop(1)
    # The package loads much of itself on first use, which must happen while imports are watched.
    with atheris.instrument_imports(include=["gradwire"], enable_loader_override=False):
        import gradwire

        readers = "inspect", "salvage", "Patch", "Accumulator"
        for public in ("Codec", "catalog") if name == "codec" else readers:
            getattr(gradwire, public)
    target = import_module(f".{name}", __package__)
    target.prepare()

    def mutate(data: bytes, most: int, seed: int) -> bytes:
        return mutate_message(data, most, seed, atheris.Mutate)

    atheris.Setup(
        sys.argv, target.check, **({} if name in ("codec", "tree") else {"custom_mutator": mutate})
    )
    atheris.Fuzz()


main()
