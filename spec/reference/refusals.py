"""Section 12: the reasons to refuse a message, and the class of each."""

_NAMES = {
    "truncated": "truncated",
    "unsupported": """
        version structure record-kind dtype tensor-flags layer-kind transform segment-flags
        index-encoding value-block grid-form coder coder-missing rans-form""",
    "limit": """
        shape-size limit-bytes limit-record limit-tensors limit-rank limit-layers
        limit-factor-rank limit-name limit-metadata""",
    "mismatch": "base-digest base-tensor base-check state",
    "corrupt": """
        magic link checksum record-order body-short body-long trailing varint bits not-finite
        end-count end-offset single tensor-number name-unexpected name-utf8 name-repeated
        sparse-flag base-record layer-use transform-size segment-layer segment-range segment-count
        segment-order segment-span positions block-use raw-dtype bool group zero-point table-size
        table-code lowrank-shape width shift symbol rans-table rans-state rans-words contexts
        coder-name payload state-name checks result-check tie classes""",
}
CLASS_OF = {name: error_class for error_class, names in _NAMES.items() for name in names.split()}


class Refusal(Exception):
    """The message is refused: `name` is the spec's bracketed name and `error_class` its class."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.name = name
        self.error_class = CLASS_OF[name]


def require(condition: bool, refusal: str) -> None:
    if not condition:
        raise Refusal(refusal)
