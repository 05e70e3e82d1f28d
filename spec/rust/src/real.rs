//! Section 2: arithmetic in the working type. Rust never fuses or reorders float operations.

use crate::Dtype;
use std::ops::{Add, Mul, Neg, Sub};

pub trait Real:
    Copy + Into<f64> + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Neg<Output = Self>
{
    const DTYPE: Dtype;
    const ZERO: Self;

    /// The specification's `real(i)`.
    fn from_integer(value: i64) -> Self;

    fn from_f64(value: f64) -> Self;

    /// The specification's `clamp(x)`.
    fn clamped(self) -> Self;

    /// `None` if the bits are not finite.
    fn widen(dtype: Dtype, bits: u64) -> Option<Self> {
        dtype.widen(bits).map(Self::from_f64)
    }
}

macro_rules! real {
    ($float:ident, $dtype:ident) => {
        impl Real for $float {
            const DTYPE: Dtype = Dtype::$dtype;
            const ZERO: Self = 0.0;

            fn from_integer(value: i64) -> Self {
                value as $float
            }

            fn from_f64(value: f64) -> Self {
                value as $float
            }

            fn clamped(self) -> Self {
                if self.is_nan() {
                    0.0
                } else {
                    self.clamp($float::MIN, $float::MAX)
                }
            }
        }
    };
}

real!(f32, Float32);
real!(f64, Float64);
