//! A TCP relay that can be cut as a network is: nothing is refused or closed, and what was sent arrives afterwards.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

/// It has a thread of its own, because a gateway that is being dropped blocks the test's.
pub struct Relay {
    pub port: u16,
    is_open: watch::Sender<bool>,
}

impl Relay {
    pub fn to(target: u16) -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let (port, (is_open, mut state)) = (listener.local_addr().unwrap().port(), watch::channel(true));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        std::thread::spawn(move || {
            runtime.spawn(accept(listener, target, state.clone()));
            runtime.block_on(async { while state.changed().await.is_ok() {} });
        });
        Self { port, is_open }
    }

    pub fn set_open(&self, is_open: bool) {
        self.is_open.send_replace(is_open);
    }
}

async fn accept(listener: std::net::TcpListener, target: u16, is_open: watch::Receiver<bool>) {
    let listener = TcpListener::from_std(listener).unwrap();
    loop {
        let (near, _) = listener.accept().await.unwrap();
        let Ok(far) = TcpStream::connect(("127.0.0.1", target)).await else { continue };
        let _ = near.set_nodelay(true).and(far.set_nodelay(true));
        let ((from_near, to_near), (from_far, to_far)) = (near.into_split(), far.into_split());
        tokio::spawn(copy(from_near, to_far, is_open.clone()));
        tokio::spawn(copy(from_far, to_near, is_open.clone()));
    }
}

async fn copy(mut from: OwnedReadHalf, mut to: OwnedWriteHalf, mut is_open: watch::Receiver<bool>) {
    let mut buffer = vec![0; 16 << 10];
    loop {
        let length = from.read(&mut buffer).await.unwrap_or(0);
        let _ = is_open.wait_for(|is_open| *is_open).await.map(drop);
        if length == 0 || to.write_all(&buffer[..length]).await.is_err() {
            return;
        }
    }
}
