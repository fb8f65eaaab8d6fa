//! Keeping the work on a large request from holding up other sessions.
//!
//! Parsing, hashing or copying 32 MiB takes tens of milliseconds, and the runtime has only a thread for each core.

use std::future::poll_fn;

use axum::body::HttpBody;
use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;
use tokio::runtime::{Handle, RuntimeFlavor};

/// Up to this size, work takes about a millisecond.
const LIGHT_BYTES: usize = 1 << 20;

/// Runs `work` on data of this size. If that is large, the thread's other tasks move to another whenever it computes.
///
/// The work is boxed, because a whole request's future is large and each caller would copy it on the stack.
pub fn sized<T>(bytes: usize, work: impl Future<Output = T>) -> impl Future<Output = T> {
    let is_heavy = bytes > LIGHT_BYTES && Handle::current().runtime_flavor() == RuntimeFlavor::MultiThread;
    let mut work = Box::pin(work);
    poll_fn(move |context| {
        let mut step = || work.as_mut().poll(context);
        if is_heavy { tokio::task::block_in_place(step) } else { step() }
    })
}

/// For work whose size is not known beforehand.
pub async fn of_unknown_size<T>(work: impl Future<Output = T>) -> T {
    sized(usize::MAX, work).await
}

/// Gives what is free now back to the system, and each large buffer from now on. glibc would learn from the first ones
/// to keep up to 64 MiB for each thread.
#[allow(unsafe_code)]
pub fn return_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: these touch only the allocator's own state, under its locks.
    unsafe {
        // A long context fits. Fresh pages for each copy of it would take a fifth of the gateway's time in such a turn.
        const REUSED_BYTES: i32 = 4 << 20;
        libc::mallopt(libc::M_MMAP_THRESHOLD, REUSED_BYTES);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 * REUSED_BYTES);
        libc::malloc_trim(0);
    }
}

/// The middleware for routes that read a whole body.
pub async fn by_body(request: Request, next: Next) -> Response {
    let bytes = request.body().size_hint().upper().and_then(|bytes| bytes.try_into().ok());
    sized(bytes.unwrap_or(usize::MAX), next.run(request)).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn other_tasks_run_while_heavy_work_holds_the_only_thread() {
        let heavy = tokio::spawn(sized(LIGHT_BYTES + 1, async {
            let (sender, receiver) = std::sync::mpsc::channel();
            tokio::spawn(async move { sender.send(()) });
            receiver.recv_timeout(std::time::Duration::from_secs(30))
        }));
        assert_eq!(heavy.await.unwrap(), Ok(()));
    }
}
