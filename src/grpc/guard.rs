//! Lets a call through only if its caller has the role for it, by the configuration in force at that moment.

use std::sync::Arc;

use axum::{
    Extension,
    extract::{Request, State},
    http::header::AUTHORIZATION,
    middleware::Next,
    response::Response,
};
use coldlog_core::{
    auth::{Role, Token, complain},
    node::Node,
};
use tonic::{Status, metadata::MetadataValue};

use super::accept::{Link, Peer};

/// Every method of this service is open, since load balancers and kubelets have no credential.
const HEALTH: &str = "/grpc.health.v1.Health/";

/// No client may call a method that is not here.
const LEAST_ROLES: &[(&str, Role)] = &[
    ("/coldlog.v1.Segments/Read", Role::Read),
    ("/coldlog.v1.Segments/ReadIndex", Role::Read),
    ("/coldlog.v1.Segments/Load", Role::Read),
    ("/coldlog.v1.Segments/FindSegment", Role::Read),
    ("/coldlog.v1.Segments/GetHighestOffset", Role::Read),
    ("/coldlog.v1.Segments/ListSegments", Role::Read),
    ("/coldlog.v1.Segments/Copy", Role::Broker),
    ("/coldlog.v1.Segments/Delete", Role::Broker),
    ("/coldlog.v1.Segments/DeleteAll", Role::Broker),
    ("/coldlog.v1.Segments/Report", Role::Broker),
    ("/coldlog.v1.Tiering/Fetch", Role::Read),
    ("/coldlog.v1.Tiering/OffsetForTime", Role::Read),
    ("/coldlog.v1.Tiering/GetProgress", Role::Read),
    (FENCING, Role::Broker),
    ("/coldlog.v1.Tiering/Roll", Role::Broker),
    ("/coldlog.v1.Tiering/Trim", Role::Broker),
    ("/coldlog.v1.Tiering/DeletePartition", Role::Broker),
    ("/coldlog.v1.Admin/GetStatus", Role::Admin),
    ("/coldlog.v1.Admin/GetCluster", Role::Admin),
    ("/coldlog.v1.Admin/SetPolicy", Role::Admin),
    ("/coldlog.v1.Admin/UnsetPolicy", Role::Admin),
    ("/coldlog.v1.Admin/GetHistory", Role::Admin),
    ("/coldlog.v1.Admin/Pause", Role::Admin),
    ("/coldlog.v1.Admin/Resume", Role::Admin),
    ("/coldlog.v1.Admin/Flush", Role::Admin),
    ("/coldlog.v1.Admin/GetJob", Role::Admin),
    ("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", Role::Read),
    ("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", Role::Read),
];

/// It writes the epoch, which shuts out older leaders. Only the handler sees the field, so the handler asks.
pub const FENCING: &str = "/coldlog.v1.Tiering/GetProgress with a leader_epoch";

fn least_role(action: &str) -> Option<Role> {
    LEAST_ROLES.iter().find(|(listed, _)| *listed == action).map(|(_, role)| *role)
}

#[derive(Clone)]
pub struct Caller {
    node: Arc<Node>,
    peer: Arc<Peer>,
    token: Option<Token>,
    method: String,
}

pub async fn guard(
    State(node): State<Arc<Node>>,
    Extension(peer): Extension<Arc<Peer>>,
    mut request: Request,
    next: Next,
) -> Response {
    let token = request.headers_mut().remove(AUTHORIZATION).map(|header| bearer(header.as_bytes()));
    if !request.uri().path().starts_with(HEALTH) {
        let caller = Caller { node, peer, token, method: request.uri().path().into() };
        if let Err(refusal) = caller.check() {
            return refusal.into_http();
        }
        caller.peer.seat.keep();
        request.extensions_mut().insert(caller);
    }
    next.run(request).await
}

/// A header of another scheme is taken for the empty token, which no client has.
fn bearer(header: &[u8]) -> Token {
    let parts = header.split_at_checked("bearer ".len()).filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "));
    Token::new(parts.map_or(&[], |(_, token)| token.trim_ascii()))
}

impl Caller {
    pub fn of<T>(request: &tonic::Request<T>) -> Result<Self, Status> {
        request.extensions().get().cloned().ok_or_else(|| Status::internal("the call did not pass the guard"))
    }

    pub fn is_on_socket(&self) -> bool {
        matches!(self.peer.link, Link::Unix)
    }

    /// The client that its credential shows, or else where it called from.
    pub fn name(&self) -> String {
        let certificate = if let Link::Tls(certificate) = &self.peer.link { certificate.as_ref() } else { None };
        match self.node.config().access.identify(self.token.as_ref(), certificate) {
            Ok((name, _)) if !self.is_on_socket() => format!("client {name}"),
            _ => self.peer.address.clone(),
        }
    }

    /// Whether it may still make the call that it is making.
    pub fn check(&self) -> Result<(), Status> {
        self.check_for(&self.method)
    }

    pub fn check_for(&self, action: &str) -> Result<(), Status> {
        self.decide(action).map_err(|mut refusal| {
            complain(format_args!("refused a call from {}: {}", self.peer.address, refusal.message()));
            refusal.metadata_mut().insert("coldlog-refused", MetadataValue::from_static("caller"));
            refusal
        })
    }

    fn decide(&self, action: &str) -> Result<(), Status> {
        let config = self.node.config();
        let certificate = match &self.peer.link {
            Link::Unix => return Ok(()),
            Link::Plain if config.access.tls.is_some() => {
                return Err(Status::unauthenticated("the sidecar now has [tls]; connect again, with TLS"));
            }
            Link::Plain => None,
            Link::Tls(certificate) => certificate.as_ref(),
        };
        if config.access.clients.is_empty() {
            return Ok(());
        }
        let client = config.access.identify(self.token.as_ref(), certificate);
        let (name, role) = client.map_err(|error| Status::unauthenticated(error.to_string()))?;
        let need = match least_role(action) {
            Some(least) if role >= least => return Ok(()),
            Some(least) => format!("{} needs `{}`", &action[1..], least.name()),
            None => "no role may call this method".into(),
        };
        Err(Status::permission_denied(format!("client `{name}` has the role `{}`, and {need}", role.name())))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn every_method_of_the_api_has_a_role() {
        let mut methods = Vec::new();
        for file in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/proto/coldlog/v1")).unwrap() {
            let text = fs::read_to_string(file.unwrap().path()).unwrap();
            let mut service = "";
            for line in text.lines() {
                match line.trim().split([' ', '(']).collect::<Vec<_>>()[..] {
                    ["service", name, ..] => service = name,
                    ["rpc", name, ..] => methods.push(format!("/coldlog.v1.{service}/{name}")),
                    _ => {}
                }
            }
        }
        assert!(methods.len() > 10);
        methods.retain(|method| least_role(method).is_none());
        assert!(methods.is_empty(), "add {methods:?} to LEAST_ROLES");
    }
}
