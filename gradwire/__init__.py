"""gradwire: a versioned binary wire format for gradients and model updates.

data = gradwire.encode(tensors, "budget(bits=1)")
back = gradwire.decode(data)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._kernels import simd_level
from .errors import (
    BudgetError,
    CodecError,
    CorruptError,
    DecodeError,
    GradwireError,
    GradwireWarning,
    InputError,
    LimitError,
    MismatchError,
    NonFiniteError,
    TruncatedError,
    UnsupportedError,
)
from .format.checks import checksum
from .format.coders.registry import Coder, register_coder
from .format.wire.limits import Limits
from .read.decode import decode, verify
from .read.decoder import Decoder
from .read.load import load
from .read.nesting import unflatten
from .read.patch import Change, Patch
from .read.reader import Reader
from .tensors.dtypes import numpy_dtype
from .tensors.nested.flatten import flatten
from .tensors.nested.tree import Tree
from .tensors.sparse import Sparse
from .tensors.structure import is_nested

if TYPE_CHECKING:
    from .methods.catalog import catalog, register_method
    from .methods.context import Context
    from .methods.rules import CodecLike, Rule, codec_for, match_rules
    from .methods.stage import Codec, Quantizer, Selector
    from .read.accumulator import Accumulator, Added
    from .read.inspection import Field, LayerInfo, MessageInfo, TensorInfo, annotate, inspect
    from .read.salvage.recover import salvage
    from .read.salvage.result import LostBytes, LostTensors, PartialTensor, Salvaged
    from .write.atomic import AtomicFile
    from .write.dry_run import check_codec
    from .write.encode import encode
    from .write.feedback.encoder import Encoder, Pending
    from .write.feedback.state import Stats, Totals
    from .write.writer import Writer, save

__version__ = "0.2.0"

# Loaded on first use, so that a program that only decodes never imports a method.
_LATER = {
    "read.accumulator": ("Accumulator", "Added"),
    "write.feedback.encoder": ("Encoder", "Pending"),
    "write.feedback.state": ("Stats", "Totals"),
    "write.atomic": ("AtomicFile",),
    "write.dry_run": ("check_codec",),
    "write.encode": ("encode",),
    "read.inspection": ("Field", "LayerInfo", "MessageInfo", "TensorInfo", "annotate", "inspect"),
    "methods.catalog": ("catalog", "register_method"),
    "methods.context": ("Context",),
    "methods.rules": ("CodecLike", "Rule", "codec_for", "match_rules"),
    "methods.stage": ("Codec", "Quantizer", "Selector"),
    "read.salvage.result": ("LostBytes", "LostTensors", "PartialTensor", "Salvaged"),
    "read.salvage.recover": ("salvage",),
    "write.writer": ("Writer", "save"),
}

__all__ = ["Limits", "Sparse", "decode", "encode", "simd_level", "verify"]
__all__ += ["AtomicFile", "Decoder", "Reader", "Writer", "load", "save"]
__all__ += ["Tree", "flatten", "is_nested", "unflatten"]
__all__ += ["Change", "Patch", "checksum", "numpy_dtype"]
__all__ += ["Accumulator", "Added", "Encoder", "Pending", "Stats", "Totals"]
__all__ += ["Codec", "CodecLike", "Rule", "catalog", "check_codec", "codec_for", "match_rules"]
__all__ += ["Coder", "Context", "Quantizer", "Selector", "register_coder", "register_method"]
__all__ += ["Field", "LayerInfo", "MessageInfo", "TensorInfo", "annotate", "inspect"]
__all__ += ["LostBytes", "LostTensors", "PartialTensor", "Salvaged", "salvage"]
__all__ += ["BudgetError", "CodecError", "InputError", "NonFiniteError"]
__all__ += ["CorruptError", "LimitError", "MismatchError", "TruncatedError", "UnsupportedError"]
__all__ += ["DecodeError", "GradwireError", "GradwireWarning"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _LATER.items():
            if name in names:
                value = globals()[name] = getattr(import_module(f".{module}", __name__), name)
                return value
        if name in ("torch", "flower", "sync"):
            return import_module(f".{name}", __name__)
        raise AttributeError(f"module 'gradwire' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
