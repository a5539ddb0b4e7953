//! Relays HTTP bodies in full, at a limited rate, or in part.

use std::{error, time::Duration};

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, future, stream};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::{Body as _, Frame, Incoming};
use tokio::time::{Instant, sleep_until};

pub type Error = Box<dyn error::Error + Send + Sync>;
pub type Body = UnsyncBoxBody<Bytes, Error>;

/// The most time that pacing makes up for after a late timer. Without this allowance, timers with millisecond
/// resolution would keep the rate well below the limit.
const CATCH_UP: Duration = Duration::from_millis(20);

pub fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(Error::from).boxed_unsync()
}

/// Relays a body at no more than `bytes_per_second`, and calls `count` with the size of each piece.
pub fn paced(body: Incoming, bytes_per_second: Option<f64>, count: impl Fn(usize) + Send + 'static) -> Body {
    if body.is_end_stream() {
        return whole("");
    }
    let mut due = Instant::now();
    let pieces = body.into_data_stream().map_err(Error::from).and_then(move |piece| {
        count(piece.len());
        let wait = bytes_per_second.map(|rate| {
            due = due.max(Instant::now() - CATCH_UP) + Duration::from_secs_f64(piece.len() as f64 / rate);
            sleep_until(due)
        });
        async move {
            if let Some(wait) = wait {
                wait.await;
            }
            Ok(piece)
        }
    });
    from_pieces(pieces)
}

/// Relays the first half of a body, and then fails with the error from `then`, or hangs if `then` never finishes.
pub async fn first_half(body: Body, then: impl Future<Output = Error> + Send + 'static) -> Result<Body, Error> {
    let bytes = body.collect().await?.to_bytes();
    let half = stream::once(future::ok(bytes.slice(..bytes.len() / 2)));
    Ok(from_pieces(half.chain(stream::once(async {
        // Yielding lets hyper send the first half before it sees the error.
        tokio::task::yield_now().await;
        Err(then.await)
    }))))
}

fn from_pieces(pieces: impl Stream<Item = Result<Bytes, Error>> + Send + 'static) -> Body {
    StreamBody::new(pieces.map_ok(Frame::data)).boxed_unsync()
}
