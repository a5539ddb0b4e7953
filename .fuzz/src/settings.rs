//! Stands in for the few settings that the decoders read.

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Raw,
    Json,
    Avro,
    Protobuf,
    Debezium,
}

#[derive(Default)]
pub struct RegistrySettings {
    pub login: Option<Login>,
    pub ca: Option<String>,
}

pub struct Login;
