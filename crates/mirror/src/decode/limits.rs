//! Limits on the depth and the size of a decoded value.

use coldlog_common::error::{Error, Kind, Result, bail};

pub const MAX_DEPTH: usize = 100;
/// In one record, and in the sample of one schema.
pub const MAX_VALUES: usize = 2_000_000;
pub const MAX_SAMPLE_VALUES: usize = 10_000;
/// Keeps a small record or schema from unfolding into all of memory.
pub struct Budget(pub usize);

impl Budget {
    pub fn spend(&mut self, depth: usize) -> Result<()> {
        if depth > MAX_DEPTH {
            bail!(Invalid, "it is nested over {MAX_DEPTH} deep");
        }
        self.0 = self.0.checked_sub(1).ok_or_else(|| Error::new(Kind::Invalid, "it holds too many values"))?;
        Ok(())
    }
}
