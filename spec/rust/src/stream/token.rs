//! Section 9.3: splitting a symbol into a token and extra bits.

use crate::varint::bitlen;

#[derive(Clone, Copy)]
pub struct Split {
    pub mantissa: u32,
    pub shift: u32,
}

impl Split {
    /// The specification's `top` and `extra`.
    pub fn top_and_extra(self, token: u8) -> (u64, u32) {
        let token = u32::from(token);
        let e = (token >> self.mantissa).saturating_sub(1);
        ((token - (e << self.mantissa)).into(), e + self.shift)
    }

    /// The bits in the largest symbol that `token` stands for.
    pub fn width(self, token: u8) -> u32 {
        let (top, extra) = self.top_and_extra(token);
        bitlen(top) + extra
    }

    /// `None` if the symbol is too large for a token at this mantissa.
    pub fn token(self, symbol: u64) -> Option<u8> {
        let high = symbol.checked_shr(self.shift).unwrap_or(0);
        let e = bitlen(high).saturating_sub(self.mantissa + 1);
        u8::try_from((high >> e) + u64::from(e << self.mantissa)).ok()
    }
}
