//! Allows a call only if its caller has the required role, under the configuration in force at that moment.

use std::sync::Arc;

use axum::{
    Extension,
    extract::{Request, State},
    http::header::AUTHORIZATION,
    middleware::Next,
    response::Response,
};
use coldlog_core::{
    auth::{Role, Token},
    node::Node,
    throttled_log::warn_throttled,
};
use tonic::{Status, metadata::MetadataValue};

use super::accept::{Peer, Transport};

/// The health service needs no authorization, since load balancers and kubelets have no credentials.
const HEALTH_SERVICE: &str = "/grpc.health.v1.Health/";

/// The lowest role that may call each method. No client may call a method that is not listed.
const REQUIRED_ROLES: &[(&str, Role)] = &[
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
    ("/coldlog.v1.Segments/PollRestore", Role::Broker),
    ("/coldlog.v1.Segments/ReadRestoredLog", Role::Broker),
    ("/coldlog.v1.Tiering/Fetch", Role::Read),
    ("/coldlog.v1.Tiering/OffsetForTime", Role::Read),
    ("/coldlog.v1.Tiering/GetProgress", Role::Read),
    (GET_PROGRESS_WITH_EPOCH, Role::Broker),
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

/// The entry in `REQUIRED_ROLES` for a GetProgress call that has a leader epoch. Such a call records the epoch, which
/// fences older leaders, so it needs a higher role. The middleware cannot see the request's fields, so the handler
/// makes this check.
pub const GET_PROGRESS_WITH_EPOCH: &str = "/coldlog.v1.Tiering/GetProgress with a leader_epoch";

fn required_role(action: &str) -> Option<Role> {
    REQUIRED_ROLES.iter().find(|(listed, _)| *listed == action).map(|(_, role)| *role)
}

/// The credentials and the method of one call.
#[derive(Clone)]
pub struct Caller {
    node: Arc<Node>,
    peer: Arc<Peer>,
    token: Option<Token>,
    method: String,
}

/// The middleware that refuses unauthorized calls, and attaches a [`Caller`] to the others.
pub async fn authorize(
    State(node): State<Arc<Node>>,
    Extension(peer): Extension<Arc<Peer>>,
    mut request: Request,
    next: Next,
) -> Response {
    let token = request.headers_mut().remove(AUTHORIZATION).map(|header| bearer_token(header.as_bytes()));
    if !request.uri().path().starts_with(HEALTH_SERVICE) {
        let caller = Caller { node, peer, token, method: request.uri().path().into() };
        if let Err(refusal) = caller.check() {
            return refusal.into_http();
        }
        caller.peer.slot.protect();
        request.extensions_mut().insert(caller);
    }
    next.run(request).await
}

/// Parses an `authorization` header. Any other scheme gives the empty token, which no client has.
fn bearer_token(header: &[u8]) -> Token {
    let parts = header.split_at_checked("bearer ".len()).filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "));
    Token::new(parts.map_or(&[], |(_, token)| token.trim_ascii()))
}

impl Caller {
    /// Returns the caller that the middleware attached to a request.
    pub fn of<T>(request: &tonic::Request<T>) -> Result<Self, Status> {
        request.extensions().get().cloned().ok_or_else(|| Status::internal("the call bypassed authorization"))
    }

    pub fn is_on_unix_socket(&self) -> bool {
        matches!(self.peer.transport, Transport::Unix)
    }

    /// Returns the client's name if its credentials identify one, and otherwise its address.
    pub fn name(&self) -> String {
        let certificate =
            if let Transport::Tls(certificate) = &self.peer.transport { certificate.as_ref() } else { None };
        match self.node.config().access.identify(self.token.as_ref(), certificate) {
            Ok((name, _)) if !self.is_on_unix_socket() => format!("client {name}"),
            _ => self.peer.address.clone(),
        }
    }

    /// Checks that the caller may make this call. A long stream repeats the check, since a reload can revoke access.
    pub fn check(&self) -> Result<(), Status> {
        self.check_action(&self.method)
    }

    /// Checks that the caller may perform an action in `REQUIRED_ROLES`, and logs a refusal.
    pub fn check_action(&self, action: &str) -> Result<(), Status> {
        self.check_role(action).map_err(|mut refusal| {
            warn_throttled(format_args!("refused a call from {}: {}", self.peer.address, refusal.message()));
            refusal.metadata_mut().insert("coldlog-refused", MetadataValue::from_static("caller"));
            refusal
        })
    }

    fn check_role(&self, action: &str) -> Result<(), Status> {
        let config = self.node.config();
        let certificate = match &self.peer.transport {
            Transport::Unix => return Ok(()),
            Transport::Plain if config.access.tls.is_some() => {
                return Err(Status::unauthenticated("the sidecar now has [tls]; connect again, with TLS"));
            }
            Transport::Plain => None,
            Transport::Tls(certificate) => certificate.as_ref(),
        };
        if config.access.clients.is_empty() {
            return Ok(());
        }
        let client = config.access.identify(self.token.as_ref(), certificate);
        let (name, role) = client.map_err(|error| Status::unauthenticated(error.to_string()))?;
        let requirement = match required_role(action) {
            Some(required) if role >= required => return Ok(()),
            Some(required) => format!("{} needs `{}`", &action[1..], required.name()),
            // Keep this text. The plugin matches the end of the message to detect that this sidecar lacks an RPC.
            None => "no role may call this method".into(),
        };
        Err(Status::permission_denied(format!("client `{name}` has the role `{}`, and {requirement}", role.name())))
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
        methods.retain(|method| required_role(method).is_none());
        assert!(methods.is_empty(), "add {methods:?} to REQUIRED_ROLES");
    }
}
