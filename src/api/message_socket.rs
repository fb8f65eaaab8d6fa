//! A WebSocket whose messages are request bodies, and are read under the same limits.
//!
//! tungstenite's own socket gathers a whole message before anyone can count it against a key's share of memory, and
//! keeps buffers of that size afterwards. So only its handshake and its frame headers are used here.

use std::collections::HashMap;
use std::io::{self, Cursor};
use std::pin::pin;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use axum::extract::Request;
use axum::response::Response;
use bytes::Bytes;
use futures::Stream;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use moorage_protocol::failure::{Code, Failure};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, BufWriter, ReadHalf, WriteHalf};
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::timeout;
use tokio_tungstenite::tungstenite::protocol::frame::FrameHeader;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{CloseCode, Control, Data, OpCode};
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use super::Payload;
use crate::id::KeyId;

const MAX_SOCKETS_PER_KEY: usize = 256;
/// How many messages are read ahead of the one that is being answered.
const MAX_QUEUED: usize = 16;
const CHUNK_BYTES: u64 = 64 << 10;
/// RFC 6455 sets this limit.
const MAX_CONTROL_BYTES: u64 = 125;
/// How long a client may leave a message unread.
const PATIENCE: Duration = Duration::from_mins(2);
/// How long a client that is still sending gets to read why the socket closes.
const LINGER: Duration = Duration::from_secs(10);

static SOCKETS: LazyLock<parking_lot::Mutex<HashMap<KeyId, Arc<Semaphore>>>> = LazyLock::new(Default::default);

pub struct MessageSocket {
    messages: mpsc::Receiver<Result<Payload, Failure>>,
    writer: Writer,
}

#[derive(Clone)]
struct Writer(Arc<Mutex<BufWriter<WriteHalf<TokioIo<Upgraded>>>>>);

struct Reader {
    stream: BufReader<ReadHalf<TokioIo<Upgraded>>>,
    writer: Writer,
}

/// Returns the response to a request for a WebSocket, and then runs `serve` until it returns or the client goes away.
pub fn accept<F: Future<Output = io::Result<CloseCode>> + Send>(
    request: Request,
    key: &KeyId,
    serve: impl FnOnce(MessageSocket) -> F + Send + 'static,
) -> Result<Response, Failure> {
    let connections = request.extensions().get::<TaskTracker>().cloned().unwrap_or_default();
    let (response, upgraded) = moorage_link::websocket::handshake(request)?;
    let (permit, key) = (count_socket(key)?, key.clone());
    let task = async move {
        let Some(stream) = upgraded.await else { return };
        let (from_client, to_client) = tokio::io::split(stream);
        let writer = Writer(Arc::new(Mutex::new(BufWriter::new(to_client))));
        let (sender, messages) = mpsc::channel(MAX_QUEUED);
        let mut reading = pin!(Reader { stream: BufReader::new(from_client), writer: writer.clone() }.run(key, sender));
        let ending = tokio::select! {
            () = &mut reading => None,
            code = serve(MessageSocket { messages, writer: writer.clone() }) => code.ok(),
        };
        if let Some(code) = ending {
            let _ = timeout(LINGER, async { tokio::join!(writer.close(code), reading) }).await;
        }
        drop(permit);
    };
    connections.spawn(crate::telemetry::TraceContext::current().scope(task.in_current_span()));
    Ok(response)
}

fn count_socket(key: &KeyId) -> Result<OwnedSemaphorePermit, Failure> {
    let slots = SOCKETS.lock().entry(key.clone()).or_insert_with(|| Semaphore::new(MAX_SOCKETS_PER_KEY).into()).clone();
    slots.try_acquire_owned().map_err(|_| {
        Failure::new(
            Code::RateLimitExceeded,
            format!("A key may have {MAX_SOCKETS_PER_KEY} WebSockets open. Close one."),
        )
    })
}

impl MessageSocket {
    /// No message follows one that could not be read. Safe to cancel.
    pub async fn next(&mut self) -> Option<Result<Payload, Failure>> {
        self.messages.recv().await
    }

    pub async fn send(&self, text: &str) -> io::Result<()> {
        self.writer.send(OpCode::Data(Data::Text), text.as_bytes()).await
    }

    pub async fn ping(&self) -> io::Result<()> {
        self.writer.send(OpCode::Control(Control::Ping), &[]).await
    }
}

impl Writer {
    async fn send(&self, opcode: OpCode, payload: &[u8]) -> io::Result<()> {
        let mut header = Vec::new();
        let unmasked = FrameHeader { opcode, ..FrameHeader::default() };
        unmasked.format(payload.len() as u64, &mut header).map_err(io::Error::other)?;
        let write = async {
            let mut stream = self.0.lock().await;
            stream.write_all(&header).await?;
            stream.write_all(payload).await?;
            stream.flush().await
        };
        timeout(PATIENCE, write).await?
    }

    /// Nothing can be sent afterwards.
    async fn close(&self, code: CloseCode) -> io::Result<()> {
        self.send(OpCode::Control(Control::Close), &u16::from(code).to_be_bytes()).await?;
        self.0.lock().await.shutdown().await
    }
}

impl Reader {
    /// Ends when the client has gone.
    async fn run(mut self, key: KeyId, messages: mpsc::Sender<Result<Payload, Failure>>) {
        loop {
            let message = match self.data_header(false).await {
                Ok((header, length)) => {
                    Payload::collect(Some(key.clone()), header.is_final.then_some(length), self.chunks(header, length))
                        .await
                }
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    Err(Failure::new(Code::InvalidRequest, format!("The WebSocket is broken: {error}.")))
                }
                Err(_) => return,
            };
            let is_whole = message.is_ok();
            if messages.send(message).await.is_err() || !is_whole {
                break;
            }
        }
        // Closing a connection with unread bytes would reset it, and the client would never see the error.
        let _ = tokio::io::copy(&mut self.stream, &mut tokio::io::sink()).await;
    }

    /// The content of the message that starts with this header.
    fn chunks(&mut self, mut header: FrameHeader, mut length: u64) -> impl Stream<Item = io::Result<Bytes>> {
        async_stream::try_stream! {
            loop {
                // A multiple of the mask's size, so that each chunk starts at the mask's first byte.
                let size = length.min(CHUNK_BYTES);
                yield self.unmasked(&header, size).await?.into();
                length -= size;
                match (length, header.is_final) {
                    (0, true) => break,
                    (0, false) => (header, length) = self.data_header(true).await?,
                    _ => {}
                }
            }
        }
    }

    /// Reads on to the next frame of a message, and answers the control frames before it.
    async fn data_header(&mut self, continues: bool) -> io::Result<(FrameHeader, u64)> {
        loop {
            let (header, length) = self.header().await?;
            let control = match header.opcode {
                OpCode::Data(Data::Continue) if continues => return Ok((header, length)),
                OpCode::Data(Data::Text | Data::Binary) if !continues => return Ok((header, length)),
                OpCode::Control(control) if header.is_final && length <= MAX_CONTROL_BYTES => control,
                _ => return Err(invalid("a frame is out of place")),
            };
            let payload = self.unmasked(&header, length).await?;
            match control {
                Control::Ping => self.writer.send(OpCode::Control(Control::Pong), &payload).await?,
                Control::Close => {
                    self.writer.close(CloseCode::Normal).await?;
                    return Err(io::ErrorKind::ConnectionAborted.into());
                }
                Control::Pong | Control::Reserved(_) => {}
            }
        }
    }

    async fn header(&mut self) -> io::Result<(FrameHeader, u64)> {
        let mut bytes = Vec::new();
        loop {
            bytes.push(self.stream.read_u8().await?);
            match FrameHeader::parse(&mut Cursor::new(&bytes)).map_err(invalid)? {
                Some((header, _)) if header.rsv1 || header.rsv2 || header.rsv3 => {
                    return Err(invalid("a frame uses an extension"));
                }
                Some(whole) => return Ok(whole),
                None => {}
            }
        }
    }

    async fn unmasked(&mut self, header: &FrameHeader, size: u64) -> io::Result<Vec<u8>> {
        let mask = header.mask.ok_or_else(|| invalid("a frame has no mask"))?;
        let mut bytes = vec![0; size as usize];
        self.stream.read_exact(&mut bytes).await?;
        bytes.iter_mut().zip(mask.iter().cycle()).for_each(|(byte, mask)| *byte ^= mask);
        Ok(bytes)
    }
}

fn invalid(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}
