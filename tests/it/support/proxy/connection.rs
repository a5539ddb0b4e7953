//! Serves one client connection of the proxy. Each has its own connection to the store.

use std::{future, sync::Arc};

use http_body_util::BodyExt;
use hyper::{Response, body::Incoming, client, server, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpStream, sync::Mutex, time::sleep};

use super::{
    Fault, ProxyState, Request,
    body::{self, Body, Error},
    traffic::Entry,
};

pub(super) struct Connection {
    shared: Arc<ProxyState>,
    store: Mutex<Option<client::conn::http1::SendRequest<Body>>>,
}

impl Connection {
    pub async fn serve(socket: TcpStream, shared: Arc<ProxyState>) {
        socket.set_nodelay(true).unwrap();
        let connection = Arc::new(Self { shared, store: Mutex::default() });
        let service = service_fn(|request| connection.clone().answer(request));
        // Errors are expected here, because the proxy breaks connections on purpose.
        let _ = server::conn::http1::Builder::new().serve_connection(TokioIo::new(socket), service).await;
    }

    /// Handles one request and applies any matching fault. Returning an error closes the client's connection.
    async fn answer(self: Arc<Self>, request: hyper::Request<Incoming>) -> Result<Response<Body>, Error> {
        let parsed = Request::parse(request.method(), request.uri(), request.headers());
        let hit = self.shared.rules.lock().iter_mut().find_map(|rule| rule.hit(&parsed));
        let entry = Arc::new(Entry::begin(self.shared.traffic.lock().clone(), parsed));
        let Some((fault, lifted)) = hit else { return self.forward(self.metered(request, &entry), entry).await };
        if let Fault::Delay(delay) = fault {
            sleep(delay).await;
        }
        let mut request = self.metered(request, &entry);
        match fault {
            Fault::Delay(_) => self.forward(request, entry).await,
            Fault::Hold => {
                let (head, body) = request.into_parts();
                let request = hyper::Request::from_parts(head, body::whole(body.collect().await?.to_bytes()));
                let late = async move {
                    lifted.cancelled().await;
                    self.forward(request, entry).await
                };
                tokio::spawn(late).await?
            }
            Fault::Hang => {
                request.collect().await?;
                future::pending().await
            }
            Fault::HangInRequest => {
                request.frame().await;
                future::pending().await
            }
            Fault::Reply(status, text) => {
                request.collect().await?;
                Ok(Response::builder().status(status).body(body::whole(text))?)
            }
            Fault::DropReply => {
                self.forward(request, entry).await?.collect().await?;
                Err("the reply is dropped".into())
            }
            Fault::HangInReply | Fault::CutReply => {
                let (head, body) = self.forward(request, entry).await?.into_parts();
                let then = async move {
                    if matches!(fault, Fault::CutReply) { "the reply is cut".into() } else { future::pending().await }
                };
                Ok(Response::from_parts(head, body::first_half(body, then).await?))
            }
        }
    }

    fn metered(&self, request: hyper::Request<Incoming>, entry: &Arc<Entry>) -> hyper::Request<Body> {
        let rate = *self.shared.bytes_per_second.lock();
        let entry = entry.clone();
        request.map(|body| body::paced(body, rate, move |bytes| entry.update(|seen| seen.request_bytes += bytes)))
    }

    async fn forward(&self, request: hyper::Request<Body>, entry: Arc<Entry>) -> Result<Response<Body>, Error> {
        let mut store = self.store.lock().await;
        if let Some(sender) = &mut *store
            && sender.ready().await.is_err()
        {
            *store = None;
        }
        let sender = match &mut *store {
            Some(sender) => sender,
            None => store.insert(self.connect().await?),
        };
        let response = sender.send_request(request).await?;
        let rate = *self.shared.bytes_per_second.lock();
        Ok(response.map(|body| body::paced(body, rate, move |bytes| entry.update(|seen| seen.reply_bytes += bytes))))
    }

    async fn connect(&self) -> Result<client::conn::http1::SendRequest<Body>, Error> {
        let socket = TcpStream::connect(&self.shared.store).await?;
        socket.set_nodelay(true)?;
        let (sender, connection) = client::conn::http1::handshake(TokioIo::new(socket)).await?;
        tokio::spawn(connection);
        Ok(sender)
    }
}
