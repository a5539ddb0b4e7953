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
    let is_corrupt = matches!(error.sqlite_error_code(), Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase));
    let kind = if is_corrupt { Kind::DataLoss } else { Kind::Unavailable };
    Error::new(kind, format!("SQLite: {error}")).with_source(error)
}

/// Converts an error of a local SQLite index, which the mirror can delete and build again.
pub fn index_error(error: rusqlite::Error) -> Error {
    sqlite_error(error).in_local_index()
}
