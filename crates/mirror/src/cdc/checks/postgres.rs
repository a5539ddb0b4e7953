//! A read-only connection to PostgreSQL. Its calls block.

use std::{pin::pin, sync::Arc, time::Duration};

use coldlog_common::{
    error::{Error, Kind, Result, with_causes},
    runtime::with_timeout,
};
use coldlog_kafka_client::root_certificates;
use futures::TryStreamExt;
use tokio_postgres::{
    Client, Row,
    config::SslMode,
    error::SqlState,
    types::{FromSqlOwned, ToSql},
};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto::aws_lc_rs::default_provider};

use crate::{blocking_pool::block_on, settings::DatabaseSettings};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The timeout for a catalog query.
pub const CATALOG_TIMEOUT: Duration = Duration::from_secs(60);
/// The timeout for a query that reads a whole table.
pub const TABLE_SCAN_TIMEOUT: Duration = Duration::from_secs(3600);

/// The session's settings. With row security off, a policy that would hide rows causes an error instead.
const SESSION_SETUP: &str = "
    SET default_transaction_read_only = on; SET search_path = pg_catalog; SET row_security = off;
    SET lock_timeout = '10s'; SET TimeZone = 'UTC'; SET DateStyle = 'ISO'; SET extra_float_digits = 3; SET jit = off";

pub struct Postgres {
    client: Client,
    user: String,
}

fn tls(settings: &DatabaseSettings) -> Result<MakeRustlsConnect> {
    let needs_roots = settings.tls || settings.ca.is_some();
    let roots = if needs_roots { root_certificates(settings.ca.as_deref())? } else { RootCertStore::empty() };
    let builder = ClientConfig::builder_with_provider(Arc::new(default_provider()));
    let builder = builder.with_safe_default_protocol_versions().map_err(|error| Error::new(Kind::Config, error))?;
    Ok(MakeRustlsConnect::new(builder.with_root_certificates(roots).with_no_client_auth()))
}

/// Classifies an error, and adds advice. The SQLSTATE classes are 28 (login refused), 3D (no such database) and 22
/// (invalid data).
fn convert_error(error: tokio_postgres::Error, user: &str) -> Error {
    let Some(db_error) = error.as_db_error() else {
        return Error::new(Kind::Unavailable, with_causes(&error))
            .with_advice("check url and tls in [sources.database]");
    };
    let message = db_error.message();
    match db_error.code().code().get(..2) {
        _ if *db_error.code() == SqlState::INSUFFICIENT_PRIVILEGE => {
            Error::new(Kind::Denied, message).with_advice(&format!(
                "run `GRANT pg_read_all_data TO {0}`, and if a table has row security, `ALTER ROLE {0} BYPASSRLS`",
                identifier(user)
            ))
        }
        _ if *db_error.code() == SqlState::LOCK_NOT_AVAILABLE => Error::new(Kind::Unavailable, message).with_advice(
            "a statement such as VACUUM FULL has locked a published table, and the mirror resumes when the statement ends",
        ),
        Some("28") => {
            Error::new(Kind::Denied, message).with_advice("check credentials_file and tls in [sources.database]")
        }
        Some("3D") => Error::new(Kind::Refused, message).with_advice("check url in [sources.database]"),
        Some("22") => Error::new(Kind::Refused, message),
        _ => Error::new(Kind::Unavailable, message),
    }
}

/// Quotes an SQL identifier.
pub fn identifier(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// Quotes a string literal for SQL that is shown to the user. Queries use parameters instead.
pub fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

impl Postgres {
    pub fn connect(settings: &DatabaseSettings) -> Result<Self> {
        let DatabaseSettings { address, login, .. } = settings;
        let mut config = tokio_postgres::Config::new();
        config.host(&address.host).port(address.port).dbname(&address.name).application_name("coldlog");
        config.user(&login.user).password(login.password.text());
        config.ssl_mode(if settings.tls { SslMode::Require } else { SslMode::Disable });
        let tls = tls(settings)?;
        block_on(with_timeout(CONNECT_TIMEOUT, async {
            let (client, connection) = config.connect(tls).await.map_err(|error| convert_error(error, &login.user))?;
            // The task ends when the client is dropped, and the client's next call reports any failure.
            tokio::spawn(connection);
            client.batch_execute(SESSION_SETUP).await.map_err(|error| convert_error(error, &login.user))?;
            Ok(Self { client, user: login.user.clone() })
        }))
    }

    pub fn is_closed(&self) -> bool {
        self.client.is_closed()
    }

    /// Sets the statement timeout, so that the server stops a query that the mirror has abandoned. Zero means no limit.
    async fn set_timeout(&self, limit: Duration) -> Result<()> {
        let statement = format!("SET statement_timeout = {}", limit.as_millis());
        self.client.batch_execute(&statement).await.map_err(|error| convert_error(error, &self.user))
    }

    /// Runs a query that returns one value.
    pub fn value<T: FromSqlOwned>(&self, sql: &str, parameters: &[&(dyn ToSql + Sync)], limit: Duration) -> Result<T> {
        block_on(with_timeout(limit + CONNECT_TIMEOUT, async {
            self.set_timeout(limit).await?;
            let row = self.client.query_one(sql, parameters).await;
            row.and_then(|row| row.try_get(0)).map_err(|error| convert_error(error, &self.user))
        }))
    }

    /// Streams a query's rows to `visit`. The rows come from one database snapshot, and only a few are in memory at a
    /// time.
    pub fn each_row(&self, sql: &str, mut visit: impl FnMut(Row) -> Result<()>) -> Result<()> {
        let convert_error = |error| convert_error(error, &self.user);
        block_on(with_timeout(CATALOG_TIMEOUT, self.set_timeout(Duration::ZERO)))?;
        let start = async { self.client.query_raw(sql, [0i32; 0]).await.map_err(convert_error) };
        let mut rows = pin!(block_on(with_timeout(TABLE_SCAN_TIMEOUT, start))?);
        while let Some(row) =
            block_on(with_timeout(TABLE_SCAN_TIMEOUT, async { rows.try_next().await.map_err(convert_error) }))?
        {
            visit(row)?;
        }
        Ok(())
    }
}
