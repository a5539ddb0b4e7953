//! Mirrors ordinary topics into append-only tables, one commit cycle at a time.

pub mod cycle;
pub mod sink;
