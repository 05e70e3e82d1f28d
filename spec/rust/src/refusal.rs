//! Section 12: refusals and their classes.

use std::fmt;

/// What a refusal means for the caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Class {
    /// More bytes might complete the message.
    Truncated,
    /// It may be valid for a newer or better equipped reader.
    Unsupported,
    /// It asks for more than the reader allows, or for more memory than there is.
    Limit,
    /// It does not fit the base or the state that the reader holds.
    Mismatch,
    /// No reader will accept it.
    Corrupt,
}

impl Class {
    /// The name that the specification uses.
    pub fn name(self) -> &'static str {
        match self {
            Class::Truncated => "truncated",
            Class::Unsupported => "unsupported",
            Class::Limit => "limit",
            Class::Mismatch => "mismatch",
            Class::Corrupt => "corrupt",
        }
    }
}

macro_rules! refusals {
    ($($class:ident { $($variant:ident = $name:literal,)* })*) => {
        /// The rule that a message broke.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Refusal {
            $($(#[doc = concat!("`", $name, "`")] $variant,)*)*
        }

        impl Refusal {
            /// The name that the specification uses.
            pub fn name(self) -> &'static str {
                match self {
                    $($(Refusal::$variant => $name,)*)*
                }
            }

            /// The class that the specification gives it.
            pub fn class(self) -> Class {
                match self {
                    $($(Refusal::$variant)|* => Class::$class,)*
                }
            }
        }
    };
}

refusals! {
    Truncated {
        Truncated = "truncated",
    }
    Unsupported {
        Version = "version",
        Structure = "structure",
        RecordKind = "record-kind",
        Dtype = "dtype",
        TensorFlags = "tensor-flags",
        LayerKind = "layer-kind",
        Transform = "transform",
        SegmentFlags = "segment-flags",
        IndexEncoding = "index-encoding",
        ValueBlock = "value-block",
        GridForm = "grid-form",
        Coder = "coder",
        CoderMissing = "coder-missing",
        RansForm = "rans-form",
    }
    Limit {
        ShapeSize = "shape-size",
        LimitBytes = "limit-bytes",
        LimitRecord = "limit-record",
        LimitTensors = "limit-tensors",
        LimitRank = "limit-rank",
        LimitLayers = "limit-layers",
        LimitFactorRank = "limit-factor-rank",
        LimitName = "limit-name",
        LimitMetadata = "limit-metadata",
        LimitMemory = "limit-memory",
    }
    Mismatch {
        BaseDigest = "base-digest",
        BaseTensor = "base-tensor",
        BaseCheck = "base-check",
        State = "state",
    }
    Corrupt {
        Magic = "magic",
        Link = "link",
        Checksum = "checksum",
        RecordOrder = "record-order",
        BodyShort = "body-short",
        BodyLong = "body-long",
        Trailing = "trailing",
        Varint = "varint",
        Bits = "bits",
        NotFinite = "not-finite",
        EndCount = "end-count",
        EndOffset = "end-offset",
        Single = "single",
        TensorNumber = "tensor-number",
        NameUnexpected = "name-unexpected",
        NameUtf8 = "name-utf8",
        NameRepeated = "name-repeated",
        SparseFlag = "sparse-flag",
        BaseRecord = "base-record",
        LayerUse = "layer-use",
        TransformSize = "transform-size",
        SegmentLayer = "segment-layer",
        SegmentRange = "segment-range",
        SegmentCount = "segment-count",
        SegmentOrder = "segment-order",
        SegmentSpan = "segment-span",
        Positions = "positions",
        BlockUse = "block-use",
        RawDtype = "raw-dtype",
        Bool = "bool",
        Group = "group",
        ZeroPoint = "zero-point",
        TableSize = "table-size",
        TableCode = "table-code",
        LowrankShape = "lowrank-shape",
        Width = "width",
        Shift = "shift",
        Symbol = "symbol",
        RansTable = "rans-table",
        RansState = "rans-state",
        RansWords = "rans-words",
        Contexts = "contexts",
        CoderName = "coder-name",
        Payload = "payload",
        StateName = "state-name",
        Checks = "checks",
        ResultCheck = "result-check",
        Tie = "tie",
        Classes = "classes",
    }
}

/// A refused message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DecodeError {
    /// The rule that was broken.
    pub refusal: Refusal,
    /// Where the last field read begins, in bytes from the start of the message.
    pub offset: usize,
}

impl DecodeError {
    pub(crate) fn at(offset: usize) -> impl Fn(Refusal) -> Self {
        move |refusal| DecodeError { refusal, offset }
    }

    /// The class of the refusal.
    pub fn class(&self) -> Class {
        self.refusal.class()
    }
}

impl fmt::Display for DecodeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (class, name) = (self.class().name(), self.refusal.name());
        write!(
            f,
            "message refused ({class}): {name} at byte {}",
            self.offset
        )
    }
}

impl std::error::Error for DecodeError {}

/// Inner code names only the rule, since the body being read keeps track of the offset.
pub(crate) type Result<T> = std::result::Result<T, Refusal>;

pub(crate) fn require(holds: bool, otherwise: Refusal) -> Result<()> {
    if holds {
        Ok(())
    } else {
        Err(otherwise)
    }
}
