//! Keeps the strings and byte strings of one large row in a temporary file, so that they are never copied in memory.
//!
//! The row's Arrow arrays hold an empty value in place of each spilled one.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    io::{self, BufWriter, Write},
    ops::Range,
    os::unix::fs::FileExt,
};

use coldlog_common::error::{Error, Kind, Result, bail};

/// The limit on one row's spilled bytes. It keeps a Parquet page, whose size has 31 bits, within that size.
const MAX_BYTES: u64 = 1 << 30;
const COPY_BYTES: usize = 256 << 10;

/// The spilled values of one row.
pub struct Spill {
    file: BufWriter<File>,
    length: u64,
    /// The position of each value in the file, by the field id of its column.
    values: HashMap<i32, Vec<Range<u64>>>,
    /// The field ids of the columns whose values stay in memory.
    kept: HashSet<i32>,
}

/// A writer that fails with `FileTooLarge` instead of writing more than `remaining` bytes.
pub(super) struct LimitedWriter<W> {
    pub inner: W,
    pub remaining: usize,
}

impl<W: Write> Write for LimitedWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.remaining = self.remaining.checked_sub(bytes.len()).ok_or(io::ErrorKind::FileTooLarge)?;
        self.inner.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

impl Spill {
    /// Spills to an empty file. The columns with the field ids in `kept` are not spilled.
    pub fn new(file: File, kept: HashSet<i32>) -> Self {
        Self { file: BufWriter::new(file), length: 0, values: HashMap::new(), kept }
    }

    /// Returns true if this column's values belong in the file.
    pub(super) fn accepts(&self, field_id: i32) -> bool {
        !self.kept.contains(&field_id)
    }

    /// Adds the bytes that `write` writes as the column's next value.
    pub(super) fn add(&mut self, field_id: i32, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        let mut file = LimitedWriter { inner: &mut self.file, remaining: (MAX_BYTES - self.length) as usize };
        match write(&mut file) {
            Err(error) if error.kind() == io::ErrorKind::FileTooLarge && error.raw_os_error().is_none() => {
                bail!(Invalid, "as columns the record takes over {} MiB", MAX_BYTES >> 20)
            }
            // The kind must not be `Invalid`, or a full disk would make the record a bad one.
            Err(error) => return Err(Error::new(Kind::Unavailable, format!("cannot write to the data dir: {error}"))),
            Ok(()) => {}
        }
        let end = MAX_BYTES - file.remaining as u64;
        self.values.entry(field_id).or_default().push(self.length..end);
        self.length = end;
        Ok(())
    }

    /// Forgets the column's values.
    pub(super) fn clear_column(&mut self, field_id: i32) {
        self.values.remove(&field_id);
    }

    /// Returns the positions of the column's non-null values in order, or None if the column has none in the file.
    pub fn values_of(&self, field_id: i32) -> Option<&[Range<u64>]> {
        self.values.get(&field_id).map(Vec::as_slice)
    }

    /// Writes the buffered bytes to the file. Call this before `copy_to`.
    pub fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }

    /// Copies the value at this position.
    pub fn copy_to(&self, value: &Range<u64>, output: &mut dyn Write) -> io::Result<()> {
        let length_from = |start: u64| COPY_BYTES.min((value.end - start) as usize);
        let mut buffer = vec![0; length_from(value.start)];
        for start in value.clone().step_by(COPY_BYTES) {
            let part = &mut buffer[..length_from(start)];
            self.file.get_ref().read_exact_at(part, start)?;
            output.write_all(part)?;
        }
        Ok(())
    }
}
