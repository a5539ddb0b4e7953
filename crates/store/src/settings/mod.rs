//! The settings that say where a store is and how to reach it. They are available in every build, whichever back ends
//! it includes.

mod azure;
mod endpoint;
mod hdfs;
mod location;
mod opendal;
mod s3;
mod store;

pub use self::opendal::{OpendalLocation, OpendalService};
pub use azure::{AzureAccount, AzureLocation};
pub use endpoint::{parse_ca, parse_endpoint};
pub use hdfs::HdfsSettings;
pub use location::Location;
pub use s3::{S3Settings, ServerSideEncryption};
pub use store::StoreSettings;
