//! SHA-256, for the digest of a base.

/// The first 32 bits of the fractions of the `degree`-th roots of the first `N` primes.
const fn root_fractions<const N: usize>(degree: u32) -> [u32; N] {
    let mut fractions = [0; N];
    let mut found = 0;
    let mut candidate: u128 = 2;
    while found < N {
        let mut divisor = 2;
        while !candidate.is_multiple_of(divisor) {
            divisor += 1;
        }
        if divisor == candidate {
            let mut root: u128 = 0;
            let mut bit = 1 << 36;
            while bit > 0 {
                if (root | bit).pow(degree) <= candidate << (32 * degree) {
                    root |= bit;
                }
                bit >>= 1;
            }
            fractions[found] = root as u32;
            found += 1;
        }
        candidate += 1;
    }
    fractions
}

const INITIAL_STATE: [u32; 8] = root_fractions(2);
const ROUND_CONSTANTS: [u32; 64] = root_fractions(3);

pub struct Sha256 {
    state: [u32; 8],
    block: [u8; 64],
    length: u64,
}

impl Sha256 {
    pub fn new() -> Self {
        Sha256 {
            state: INITIAL_STATE,
            block: [0; 64],
            length: 0,
        }
    }

    pub fn update(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let used = (self.length % 64) as usize;
            let (head, rest) = bytes.split_at(bytes.len().min(64 - used));
            self.block[used..used + head.len()].copy_from_slice(head);
            self.length += head.len() as u64;
            if used + head.len() == 64 {
                self.compress();
            }
            bytes = rest;
        }
    }

    pub fn finish(mut self) -> [u8; 32] {
        let bits = self.length.wrapping_mul(8);
        self.update(&[0x80]);
        while self.length % 64 != 56 {
            self.update(&[0]);
        }
        self.update(&bits.to_be_bytes());
        std::array::from_fn(|i| self.state[i / 4].to_be_bytes()[i % 4])
    }

    fn compress(&mut self) {
        let mut schedule = [0u32; 64];
        for (word, bytes) in schedule.iter_mut().zip(self.block.chunks_exact(4)) {
            *word = u32::from_be_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]);
        }
        for i in 16..64 {
            let (far, near) = (schedule[i - 15], schedule[i - 2]);
            schedule[i] = (far.rotate_right(7) ^ far.rotate_right(18) ^ (far >> 3))
                .wrapping_add(near.rotate_right(17) ^ near.rotate_right(19) ^ (near >> 10))
                .wrapping_add(schedule[i - 16])
                .wrapping_add(schedule[i - 7]);
        }
        let mut working = self.state;
        for (word, constant) in schedule.into_iter().zip(ROUND_CONSTANTS) {
            let [a, b, c, d, e, f, g, h] = working;
            let t1 = (e.rotate_right(6) ^ e.rotate_right(11) ^ e.rotate_right(25))
                .wrapping_add((e & f) ^ (!e & g))
                .wrapping_add(h)
                .wrapping_add(constant)
                .wrapping_add(word);
            let t2 = (a.rotate_right(2) ^ a.rotate_right(13) ^ a.rotate_right(22))
                .wrapping_add((a & b) ^ (a & c) ^ (b & c));
            working = [t1.wrapping_add(t2), a, b, c, d.wrapping_add(t1), e, f, g];
        }
        for (word, step) in self.state.iter_mut().zip(working) {
            *word = word.wrapping_add(step);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_known_digests() {
        let cases: [(&[u8], &str); 2] = [
            (
                b"abc",
                "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad",
            ),
            (
                b"abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq",
                "248d6a61d20638b8e5c026930c3e6039a33ce45964ff2167f6ecedd419db06c1",
            ),
        ];
        for (text, digest) in cases {
            let mut hash = Sha256::new();
            text.chunks(5).for_each(|part| hash.update(part));
            assert_eq!(hash.finish().map(|b| format!("{b:02x}")).concat(), digest);
        }
    }
}
