//! Converts the errors of the Iceberg, Arrow, Parquet and SQLite libraries to coldlog's error type.

use coldlog_common::error::{Error, Kind, with_causes};
use rusqlite::ErrorCode;

/// Converts an error of the Iceberg library.
pub fn iceberg_error(error: iceberg::Error) -> Error {
    Error::new(Kind::Invalid, with_causes(&error)).with_source(error)
}

/// Converts an error of the Arrow library.
pub fn arrow_error(error: arrow_schema::ArrowError) -> Error {
    Error::new(Kind::Invalid, &error).with_source(error)
}

/// Converts an error of the Parquet library.
pub fn parquet_error(error: parquet::errors::ParquetError) -> Error {
    Error::new(Kind::Invalid, &error).with_source(error)
}

/// Converts an error of a SQLite database. A corrupt file is data loss, and any other failure may be retried.
pub fn sqlite_error(error: rusqlite::Error) -> Error {
    let (kind, message) = describe_sqlite_error(&error);
    Error::new(kind, message).with_source(error)
}

fn describe_sqlite_error(error: &rusqlite::Error) -> (Kind, String) {
    let is_corrupt = matches!(error.sqlite_error_code(), Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase));
    let kind = if is_corrupt { Kind::DataLoss } else { Kind::Unavailable };
    (kind, format!("SQLite: {error}"))
}

/// Converts an error of a local SQLite index, which the mirror can delete and build again.
pub fn index_error(error: rusqlite::Error) -> Error {
    let (kind, message) = describe_sqlite_error(&error);
    Error::new(kind, message).with_source(LocalIndexError::Sqlite(error))
}

/// A failure of a local SQLite index, kept as the source of its error.
#[derive(Debug, thiserror::Error)]
pub enum LocalIndexError {
    /// SQLite failed.
    #[error(transparent)]
    Sqlite(rusqlite::Error),
    /// The index refers to rows that the table does not have.
    #[error("the key index names rows that are in no file")]
    DanglingRows,
}

/// Returns true if the error shows that a local index is damaged, so that deleting the index repairs it.
pub fn is_index_damaged(error: &Error) -> bool {
    error.kind == Kind::DataLoss && error.source_as::<LocalIndexError>().is_some()
}
