//! Limits on the depth and the size of a decoded value.

use coldlog_common::error::{Error, Kind, Result, bail};

/// The deepest nesting of a value.
pub const MAX_DEPTH: usize = 100;
/// The maximum number of values in one record.
pub const MAX_VALUES: usize = 2_000_000;
/// The maximum number of values in the sample of one schema.
pub const MAX_SAMPLE_VALUES: usize = 10_000;

/// The number of values that may still be decoded. It keeps a small record or schema from exhausting memory.
pub struct Budget(pub usize);

impl Budget {
    /// Counts one value at this depth, and fails if a limit is exceeded.
    pub fn spend(&mut self, depth: usize) -> Result<()> {
        if depth > MAX_DEPTH {
            bail!(Invalid, "it is nested over {MAX_DEPTH} deep");
        }
        self.0 = self.0.checked_sub(1).ok_or_else(|| Error::new(Kind::Invalid, "it holds too many values"))?;
        Ok(())
    }
}
