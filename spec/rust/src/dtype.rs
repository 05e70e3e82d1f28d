//! Section 5.1: dtypes, widening and narrowing.

use crate::preamble::Version;
use crate::refusal::{Refusal, Result};

macro_rules! dtypes {
    ($($id:literal $variant:ident $name:literal $size:literal,)*) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Dtype {
            $(#[doc = concat!("`", $name, "`")] $variant = $id,)*
        }

        impl Dtype {
            pub(crate) fn from_id(id: u8, version: Version) -> Result<Self> {
                match id {
                    $($id if Dtype::$variant.since() <= version => Ok(Dtype::$variant),)*
                    _ => Err(Refusal::Dtype),
                }
            }

            /// The name that the specification uses.
            pub fn name(self) -> &'static str {
                match self {
                    $(Dtype::$variant => $name,)*
                }
            }

            /// The bytes in one element.
            pub fn size(self) -> usize {
                match self {
                    $(Dtype::$variant => $size,)*
                }
            }
        }
    };
}

dtypes! {
    0 Float64 "float64" 8,
    1 Float32 "float32" 4,
    2 Float16 "float16" 2,
    3 Bfloat16 "bfloat16" 2,
    4 Float8E4m3fn "float8_e4m3fn" 1,
    5 Float8E5m2 "float8_e5m2" 1,
    6 Complex64 "complex64" 8,
    7 Complex128 "complex128" 16,
    8 Int8 "int8" 1,
    9 Int16 "int16" 2,
    10 Int32 "int32" 4,
    11 Int64 "int64" 8,
    12 Uint8 "uint8" 1,
    13 Uint16 "uint16" 2,
    14 Uint32 "uint32" 4,
    15 Uint64 "uint64" 8,
    16 Bool "bool" 1,
    17 Float8E4m3fnuz "float8_e4m3fnuz" 1,
    18 Float8E5m2fnuz "float8_e5m2fnuz" 1,
    19 Float8E8m0fnu "float8_e8m0fnu" 1,
    20 Float4E2m1fnX2 "float4_e2m1fn_x2" 1,
    21 Float4E2m1fn "float4_e2m1fn" 1,
    22 Float6E2m3fn "float6_e2m3fn" 1,
    23 Float6E3m2fn "float6_e3m2fn" 1,
    24 Int4 "int4" 1,
    25 Uint4 "uint4" 1,
    26 Complex32 "complex32" 4,
    27 Bits8 "bits8" 1,
    28 Bits16 "bits16" 2,
    29 Bits1x8 "bits1x8" 1,
    30 Bits2x4 "bits2x4" 1,
    31 Bits4x2 "bits4x2" 1,
}

impl Dtype {
    /// The first version that has this dtype.
    pub(crate) fn since(self) -> Version {
        if self as u8 <= Dtype::Bool as u8 {
            Version::One
        } else {
            Version::Two
        }
    }

    pub(crate) fn is_float(self) -> bool {
        self as u8 <= Dtype::Float8E5m2 as u8
    }

    pub(crate) fn is_unsigned(self) -> bool {
        matches!(
            self,
            Dtype::Uint8 | Dtype::Uint16 | Dtype::Uint32 | Dtype::Uint64
        )
    }

    /// The value of a finite float. float64 holds all of them exactly, whatever the working type.
    pub(crate) fn widen(self, bits: u64) -> Option<f64> {
        let value = match self.small_float() {
            Some(layout) => return layout.widen(bits),
            None if self == Dtype::Float32 => f64::from(f32::from_bits(bits as u32)),
            None => f64::from_bits(bits),
        };
        value.is_finite().then_some(value)
    }

    /// The bits of this float dtype for a finite value of its working type.
    pub(crate) fn narrow(self, value: f64) -> u64 {
        match self.small_float() {
            Some(layout) => layout.narrow(value),
            None if self == Dtype::Float32 => (value as f32).to_bits().into(),
            None => value.to_bits(),
        }
    }

    fn small_float(self) -> Option<SmallFloat> {
        let (exponent_bits, fraction_bits, largest) = match self {
            Dtype::Float16 => (5, 10, 0x7BFF),
            Dtype::Bfloat16 => (8, 7, 0x7F7F),
            Dtype::Float8E4m3fn => (4, 3, 0x7E),
            Dtype::Float8E5m2 => (5, 2, 0x7B),
            _ => return None,
        };
        Some(SmallFloat {
            sign: 1 << (exponent_bits + fraction_bits),
            least_exponent: 2 - (1 << (exponent_bits - 1)),
            fraction_bits,
            largest,
        })
    }
}

/// The layout of a float that Rust has no type for.
struct SmallFloat {
    sign: u64,
    /// That of the smallest normal number, which the subnormals share.
    least_exponent: i32,
    fraction_bits: i32,
    largest: u64,
}

impl SmallFloat {
    fn widen(&self, bits: u64) -> Option<f64> {
        let magnitude = bits & !self.sign;
        if magnitude > self.largest {
            return None;
        }
        // Taking away one binade fewer than the exponent field leaves the implicit bit in place.
        let binades = (magnitude >> self.fraction_bits).saturating_sub(1);
        let significand = magnitude - (binades << self.fraction_bits);
        let exponent = self.least_exponent + binades as i32;
        let value = significand as f64 * power_of_two(exponent - self.fraction_bits);
        Some(if bits & self.sign == 0 { value } else { -value })
    }

    fn narrow(&self, value: f64) -> u64 {
        let exponent = ((value.abs().to_bits() >> 52) as i32 - 1023).max(self.least_exponent);
        let significand = value.abs() * power_of_two(self.fraction_bits - exponent);
        // A significand that rounds up to a power of two carries into the exponent field.
        let binades = (exponent - self.least_exponent) as u64;
        let magnitude = (binades << self.fraction_bits) + significand.round_ties_even() as u64;
        magnitude.min(self.largest)
            | if value.is_sign_negative() {
                self.sign
            } else {
                0
            }
    }
}

/// `powi` does not promise an exact result.
fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((1023 + exponent) as u64) << 52)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn widens_known_values() {
        assert_eq!(Dtype::Float16.widen(0x7BFF), Some(65504.0));
        assert_eq!(Dtype::Float16.widen(0x8001), Some(-1.0 / 16_777_216.0));
        assert_eq!(Dtype::Bfloat16.widen(0x3FC0), Some(1.5));
        assert_eq!(Dtype::Float8E4m3fn.widen(0x7E), Some(448.0));
        assert_eq!(Dtype::Float8E5m2.widen(0x7B), Some(57344.0));
        assert_eq!(Dtype::Float8E5m2.widen(0x7C), None);
    }

    #[test]
    fn narrows_to_nearest_even_and_saturates() {
        for dtype in [
            Dtype::Float16,
            Dtype::Bfloat16,
            Dtype::Float8E4m3fn,
            Dtype::Float8E5m2,
        ] {
            let SmallFloat { sign, largest, .. } = dtype.small_float().unwrap();
            for bits in 0..largest {
                let (low, high) = (dtype.widen(bits).unwrap(), dtype.widen(bits + 1).unwrap());
                let middle = ((low + high) / 2.0) as f32;
                assert_eq!(dtype.narrow(low), bits);
                assert_eq!(dtype.narrow(-low), bits | sign);
                assert_eq!(dtype.narrow(middle.next_down().into()), bits);
                assert_eq!(dtype.narrow(middle.into()), bits + bits % 2);
                assert_eq!(dtype.narrow(middle.next_up().into()), bits + 1);
            }
            assert_eq!(dtype.narrow(f32::MIN.into()), largest | sign);
        }
    }
}
