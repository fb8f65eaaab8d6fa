//! Getting a turn's order, and its interruption, to the runner.

use std::sync::Arc;

use axum::http::Method;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::failure::{Code, Failure};
use crate::heavy;
use crate::id::TurnId;
use crate::link::{Error, Link, Order, Receipt};
use crate::session::context;
use crate::session::tether::Signal;
use crate::store::Store;
use crate::turn::Message;

pub struct Dispatch {
    pub order: Order,
    /// The stored turn whose context the order needs.
    pub parent: Option<TurnId>,
    /// Whether to send that context without being asked.
    pub rebuild: bool,
}

/// One turn's errand over one link. A new link gets a new one; the runner knows an order that it has had.
pub struct Courier {
    pub store: Store,
    pub link: Link,
    pub turn: TurnId,
    pub interrupted: CancellationToken,
    pub signals: mpsc::Sender<Signal>,
}

impl Courier {
    pub async fn run(self, dispatch: Option<Arc<Dispatch>>) {
        let failure = match self.deliver(dispatch).await {
            Ok(()) | Err(Error::Down) => return,
            Err(Error::Refused(failure)) => failure,
            Err(garbled) => Failure::new(Code::AgentFailed, format!("The turn could not start: {garbled}")),
        };
        let _ = self.signals.send(Signal::Refused(self.turn, failure)).await;
    }

    async fn deliver(&self, dispatch: Option<Arc<Dispatch>>) -> Result<(), Error> {
        if let Some(dispatch) = dispatch
            && (dispatch.rebuild || self.offer(&dispatch.order).await? == Receipt::NeedsHistory)
        {
            heavy::apart(self.offer_with_history(&dispatch)).await?;
        }
        self.interrupted.cancelled().await;
        // The order has gone out, so a refusal here must not pass for a turn that never ran.
        self.link.call(Method::POST, &format!("/turns/{}/interrupt", self.turn), &()).await.map_err(|_| Error::Down)
    }

    async fn offer_with_history(&self, dispatch: &Dispatch) -> Result<(), Error> {
        let history = match &dispatch.parent {
            Some(parent) => context::up_to(&self.store, parent).await.map_err(Error::Refused)?,
            None => Vec::new(),
        };
        match self.offer(&Order { history: Some(history), ..dispatch.order.clone() }).await? {
            Receipt::Accepted => Ok(()),
            _ => Err(Error::Garbled("it asked for a history that it had been sent".into())),
        }
    }

    async fn offer(&self, order: &Order) -> Result<Receipt, Error> {
        let bytes = order.input.iter().map(Message::size).sum();
        match heavy::sized(bytes, self.link.call(Method::POST, "/turns", order)).await? {
            Receipt::Busy => Err(Error::Refused(super::begin::busy())),
            receipt => Ok(receipt),
        }
    }
}
