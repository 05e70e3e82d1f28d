//! Section 9.4: the contexts that pick a `rans` table for each symbol.

use crate::body::Body;
use crate::refusal::{require, Refusal, Result};
use crate::Decoder;

pub struct Contexts {
    pub tables: usize,
    floor: u64,
    row_classes: Vec<u64>,
    column_classes: Vec<u64>,
}

impl Contexts {
    pub fn read(body: &mut Body, n: usize, decoder: &Decoder) -> Result<Self> {
        let columns = body.varint()?;
        require(
            (n as u64).checked_rem(columns) == Some(0),
            Refusal::Contexts,
        )?;
        let columns = columns as usize;
        let tables = usize::from(body.u8()?);
        require((1..=32).contains(&tables), Refusal::Contexts)?;
        let floor = body.u8()?.into();
        let row_classes = read_classes(body, n / columns, decoder)?;
        let column_classes = read_classes(body, columns, decoder)?;
        Ok(Contexts {
            tables,
            floor,
            row_classes,
            column_classes,
        })
    }

    pub fn table_of(&self, i: usize) -> usize {
        let columns = self.column_classes.len();
        let class = self.row_classes[i / columns] + self.column_classes[i % columns];
        (class.saturating_sub(self.floor) as usize).min(self.tables - 1)
    }
}

fn read_classes(body: &mut Body, n: usize, decoder: &Decoder) -> Result<Vec<u64>> {
    let coder = body.u8()?;
    require(coder != super::RANS_WITH_CONTEXTS, Refusal::Contexts)?;
    super::read_after_coder(body, coder, n, 8, decoder)
}
