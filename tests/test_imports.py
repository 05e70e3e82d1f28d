"""What `import gradwire` and decoding load, and what the package exports."""

import subprocess
import sys

from samples import METHODS, gradient

import gradwire as gw


def modules_after(code, given=b""):
    program = f"import io, sys, numpy, gradwire as gw\n{code}\nprint(*sys.modules)"
    command = [sys.executable, "-c", program]
    return subprocess.run(command, input=given, capture_output=True, check=True).stdout.split()


def test_decoding_never_imports_a_method():
    rules = dict(zip(map(str, range(len(METHODS))), METHODS, strict=True))
    loaded = modules_after(
        "data = sys.stdin.buffer.read()\n"
        "gw.decode(data, out=gw.load(io.BytesIO(data))), gw.decode(data, dense=False)\n"
        "gw.verify(data), gw.inspect(data), gw.annotate(data)",
        gw.encode([gradient(40, 40)] * len(METHODS), rules),
    )
    assert b"gradwire.read.decode" in loaded
    assert not [name for name in loaded if name.startswith((b"gradwire.methods", b"torch"))]


def test_nothing_in_the_core_imports_torch():
    loaded = modules_after(
        "from gradwire import *\n"
        "x = numpy.ones(9)\n"
        "Accumulator(x).add(Encoder('topk_int8').encode(x))"
    )
    assert b"gradwire.methods.selectors.topk" in loaded
    assert not {b"torch", b"flwr", b"rich", b"tqdm"} & set(loaded)


def test_every_public_name_resolves_and_no_other_does():
    assert all(getattr(gw, name) is not None for name in gw.__all__)
    assert set(gw.__all__) <= set(dir(gw))
    assert not hasattr(gw, "absent")


def test_the_torch_edge_says_what_to_install():
    program = "import sys; sys.modules['torch'] = None; import gradwire.torch"
    failure = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install 'torch" in failure.stderr
