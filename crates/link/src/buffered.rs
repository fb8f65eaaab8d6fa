//! Buffers for the link's stream, so that a burst of frames takes one system call on each side.
//!
//! yamux reads and writes a frame's header and its body separately, and flushes after each frame. Every write wakes the
//! other process. But yamux turns to reading only once it has nothing more to write, so the flush is done then.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, BufStream, ReadBuf};

/// Each live session has two of these. A larger frame goes past them.
const BUFFER_BYTES: usize = 2 << 10;

pub struct Buffered<S>(BufStream<S>);

impl<S: AsyncRead + AsyncWrite> Buffered<S> {
    pub fn new(stream: S) -> Self {
        Self(BufStream::with_capacity(BUFFER_BYTES, BUFFER_BYTES, stream))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for Buffered<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        // A flush that must wait does not hold up the read, since the other end may be waiting to write too.
        let _ = Pin::new(&mut self.0).poll_flush(cx)?;
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for Buffered<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
