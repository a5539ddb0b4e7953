//! Passes HTTP bodies on without copying them: whole, at a set pace, or in part.

use std::{error, time::Duration};

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, future, stream};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::{Body as _, Frame, Incoming};
use tokio::time::{Instant, sleep_until};

pub type Error = Box<dyn error::Error + Send + Sync>;
pub type Body = UnsyncBoxBody<Bytes, Error>;

/// How far a late timer may be made up for. Without it, millisecond timers would hold the rate well under the cap.
const CATCH_UP: Duration = Duration::from_millis(20);

pub fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(Error::from).boxed_unsync()
}

/// Relays a body at no more than `bytes_per_second`, telling `count` of each piece.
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

/// The first half of a body, followed by whatever `then` ends in, if it ever does.
pub async fn first_half(body: Body, then: impl Future<Output = Error> + Send + 'static) -> Result<Body, Error> {
    let bytes = body.collect().await?.to_bytes();
    let half = stream::once(future::ok(bytes.slice(..bytes.len() / 2)));
    Ok(from_pieces(half.chain(stream::once(async {
        // Lets hyper send the half before it learns of the error.
        tokio::task::yield_now().await;
        Err(then.await)
    }))))
}

fn from_pieces(pieces: impl Stream<Item = Result<Bytes, Error>> + Send + 'static) -> Body {
    StreamBody::new(pieces.map_ok(Frame::data)).boxed_unsync()
}
