//! Charging model calls to keys and sessions, and refusing those that their budgets do not allow.
//!
//! A call is counted in memory at once, so that the next one sees it, and in the database soon after. A replica
//! learns from there what the others have counted, before each call.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::money::Usd;
use moorage_protocol::turn::{Event, Usage};
use parking_lot::Mutex;
use tokio_util::task::TaskTracker;

use crate::access::{Caller, Keys};
use crate::config::{Price, Provider};
use crate::day::Day;
use crate::id::SessionId;
use crate::store::{Budget, CallRecord, Store};

/// The shares of a session's budget at which it gets an event.
const THRESHOLDS: [u8; 4] = [100, 90, 75, 50];
const MAX_MODEL_CHARS: usize = 100;

#[derive(Clone)]
pub struct Spending {
    store: Store,
    keys: Keys,
    tasks: TaskTracker,
    /// The budgets that are in use, by their holders. A write keeps its budget here, so the row of any other is current.
    budgets: Arc<tokio::sync::Mutex<HashMap<SessionId, Weak<SharedBudget>>>>,
}

struct SharedBudget {
    holder: SessionId,
    state: Mutex<Budget>,
}

/// Who pays for a call.
#[derive(Clone)]
pub struct Account {
    spending: Spending,
    key: Caller,
    session: Option<(SessionId, Arc<SharedBudget>)>,
}

/// A call that may be made, and that has yet to be counted.
pub struct Charge {
    account: Account,
    model: String,
    price: Option<Price>,
}

/// What the gateway has seen a call use.
#[derive(Clone, Copy, Debug, Default)]
pub struct Metered {
    pub usage: Usage,
    /// The part of the cache writes that lasts an hour.
    pub hour_writes: u64,
}

impl Spending {
    pub fn new(store: Store, keys: Keys, tasks: TaskTracker) -> Self {
        Self { store, keys, tasks, budgets: Arc::default() }
    }

    pub async fn account(&self, key: &Caller, session: Option<&SessionId>) -> Result<Account, Failure> {
        let session = match session {
            Some(id) => Some((id.clone(), self.budget_of(id).await?)),
            None => None,
        };
        Ok(Account { spending: self.clone(), key: key.clone(), session })
    }

    /// Sets the cap of the budget that a session spends from. The future must not be dropped.
    pub async fn set_cap(&self, session: &SessionId, cap: Option<Usd>) -> Result<(), Failure> {
        let budget = self.budget_of(session).await?;
        // Two changes must reach the database and the memory in the same order.
        let _order = self.budgets.lock().await;
        self.store.set_cap(&budget.holder, cap).await?;
        budget.state.lock().cap = cap;
        Ok(())
    }

    async fn budget_of(&self, session: &SessionId) -> Result<Arc<SharedBudget>, Failure> {
        let missing = || Failure::new(Code::SessionNotFound, format!("There is no session `{session}`."));
        let holder = self.store.budget_holder(session).await?.ok_or_else(missing)?;
        let mut budgets = self.budgets.lock().await;
        if let Some(budget) = budgets.get(&holder).and_then(Weak::upgrade) {
            return Ok(budget);
        }
        let state = Mutex::new(self.store.budget(&holder).await?.ok_or_else(missing)?);
        let budget = Arc::new(SharedBudget { holder: holder.clone(), state });
        budgets.retain(|_, budget| budget.strong_count() > 0);
        budgets.insert(holder, Arc::downgrade(&budget));
        Ok(budget)
    }
}

impl Account {
    /// Learns what other replicas have spent, and the cap that they may have set.
    pub async fn refresh(&self) -> Result<(), Failure> {
        let Spending { store, keys, .. } = &self.spending;
        if !store.is_shared() {
            return Ok(());
        }
        let of_session = async {
            if let Some((_, budget)) = &self.session
                && let Some(stored) = store.budget(&budget.holder).await?
            {
                // The row lacks the calls that are being written.
                let mut known = budget.state.lock();
                *known = Budget { cap: stored.cap, spent: known.spent.max(stored.spent) };
            }
            Ok(())
        };
        Box::pin(futures::future::try_join(keys.refresh_usage(&self.key), of_session)).await.map(drop)
    }

    pub fn has_cap(&self) -> bool {
        self.key.budget().has_cap()
            || self.session.as_ref().is_some_and(|(_, budget)| budget.state.lock().cap.is_some())
    }

    /// Refuses a call if a budget is used up, or if there is a budget and the model has no price.
    pub fn admit(&self, provider: &Provider, model: &str) -> Result<Charge, Failure> {
        self.key.check_tokens()?;
        let budget = self.session.as_ref().map(|(_, budget)| *budget.state.lock()).unwrap_or_default();
        if let Some(cap) = budget.cap.filter(|_| budget.is_reached()) {
            let message = format!(
                "This session has spent {} of its budget of {cap}. Its work is kept. To go on, raise the budget with \
                 `moorage budget` or POST /sessions/ID/budget, and send another message.",
                budget.spent
            );
            return Err(Failure::new(Code::SessionBudgetExceeded, message));
        }
        let (price, model) = (provider.prices.of(model).cloned(), as_label(model));
        if price.is_none() && self.has_cap() {
            let message = format!(
                "The model `{model}` has no price, so it cannot be called under a budget. Choose another, or give it a \
                 price under [providers.{}.prices].",
                provider.name
            );
            return Err(Failure::new(Code::ModelNotPriced, message));
        }
        Ok(Charge { account: self.clone(), model, price })
    }
}

impl Charge {
    /// Returns an event for the session if the call has taken its budget past a threshold.
    pub fn count(self, Metered { usage, hour_writes }: Metered) -> Option<Event> {
        let Account { spending, key, session } = self.account;
        let (session, budget) = session.unzip();
        let (day, cost) = (Day::today(), self.price.map(|price| price.cost(usage, hour_writes)));
        key.count_call(day, usage.total(), cost.unwrap_or_default());
        let event = budget.as_ref().and_then(|budget| spend(&mut budget.state.lock(), cost?));
        let budget_holder = budget.as_ref().map(|budget| budget.holder.clone());
        let call = CallRecord { key: key.id().clone(), day, session, budget_holder, model: self.model, usage, cost };
        let Spending { store, tasks, .. } = spending;
        tasks.spawn(async move {
            // The store has logged a failure, and the counts in memory still hold.
            let _ = store.add_call(&call).await;
            drop(budget);
        });
        event
    }
}

fn spend(budget: &mut Budget, cost: Usd) -> Option<Event> {
    let before = budget.spent;
    budget.spent += cost;
    let cap = budget.cap?;
    let is_past =
        |spent: Usd, percent: u8| i128::from(spent.nanos()) * 100 >= i128::from(cap.nanos()) * i128::from(percent);
    let percent = THRESHOLDS.into_iter().find(|percent| is_past(budget.spent, *percent))?;
    (!is_past(before, percent)).then_some(Event::Budget { percent, cap })
}

/// A sandbox chooses the name, and it goes into tables and the labels of metrics.
fn as_label(model: &str) -> String {
    let is_plain = |c: char| c.is_ascii_graphic() && !"\"\\`".contains(c);
    model.chars().take(MAX_MODEL_CHARS).map(|c| if is_plain(c) { c } else { '?' }).collect()
}
