//! The gateway's end of a link that runs over an exec'd process. [`crate::runner::relay`] has the other, and the format.

use std::io;

use anyhow::ensure;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::last_lines;
use crate::runner::relay::{END, GREETING, HEARTBEAT};

const FRAME_BYTES: usize = 64 << 10;

/// Waits until the relay is up. An engine may say in the relay's place why it is not.
pub async fn greet(output: &mut (impl AsyncRead + Unpin)) -> anyhow::Result<()> {
    let mut said = Vec::new();
    let listen = async {
        (&mut *output).take(GREETING.len() as u64).read_to_end(&mut said).await?;
        if said != GREETING {
            output.take(4096).read_to_end(&mut said).await?;
        }
        io::Result::Ok(())
    };
    let _ = timeout(3 * HEARTBEAT, listen).await;
    ensure!(said == GREETING, "the runner gave no answer. {}", last_lines(&said));
    Ok(())
}

/// The link's stream, and the work of carrying it, which lasts until the relay has ended.
/// The relay is told to end when the stream is dropped, or on `stop`.
pub fn carry(
    mut input: impl AsyncWrite + Unpin,
    mut output: impl AsyncRead + Unpin,
    stop: CancellationToken,
) -> (DuplexStream, impl Future<Output = ()>) {
    let (stream, ours) = tokio::io::duplex(FRAME_BYTES);
    let work = async move {
        let (from_link, mut to_link) = tokio::io::split(ours);
        let outward = async {
            let _ = frame(from_link, &mut input, &stop).await;
            tokio::time::sleep(HEARTBEAT).await;
        };
        let inward = async {
            let _ = stop.run_until_cancelled(tokio::io::copy(&mut output, &mut to_link)).await;
            let _ = tokio::io::copy(&mut output, &mut tokio::io::sink()).await;
        };
        tokio::select! { () = outward => {}, () = inward => {} }
    };
    (stream, work)
}

async fn frame(
    mut from: impl AsyncRead + Unpin,
    to: &mut (impl AsyncWrite + Unpin),
    stop: &CancellationToken,
) -> io::Result<()> {
    let mut frame = Vec::new();
    loop {
        frame.clear();
        frame.extend_from_slice(&[0; 4]);
        frame.reserve(8 << 10);
        let length = match stop.run_until_cancelled(timeout(HEARTBEAT, from.read_buf(&mut frame))).await {
            Some(Ok(Ok(count @ 1..))) => count as u32,
            Some(Err(_silence)) => 0,
            Some(Ok(_)) | None => END,
        };
        frame[..4].copy_from_slice(&length.to_be_bytes());
        to.write_all(&frame).await?;
        to.flush().await?;
        if length == END {
            return Ok(());
        }
    }
}
