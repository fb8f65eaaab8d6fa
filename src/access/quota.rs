//! What a key has used in the present day and month, against what it may.

use std::num::NonZeroU64;

use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::money::Usd;

use crate::day::Day;
use crate::store::{KeyBudget, KeyUsage};

#[derive(Debug, Default)]
pub(super) struct Quota {
    pub budget: KeyBudget,
    /// The day that the counts are of.
    day: Day,
    tokens: u64,
    of_day: Usd,
    of_month: Usd,
}

impl Quota {
    /// Takes the database's counts. They lack the calls that are being written, so they never lower these.
    pub fn raise_to(&mut self, today: Day, stored: KeyUsage) {
        self.move_to(today);
        if self.day == today {
            self.tokens = self.tokens.max(stored.tokens_today.unsigned_abs());
            self.of_day = self.of_day.max(stored.cost_today);
            self.of_month = self.of_month.max(stored.cost_this_month);
        }
    }

    pub fn add(&mut self, today: Day, tokens: u64, cost: Usd) {
        self.move_to(today);
        self.tokens = self.tokens.saturating_add(tokens);
        self.of_day += cost;
        self.of_month += cost;
    }

    pub fn check(&mut self, today: Day, tokens_per_day: Option<NonZeroU64>) -> Result<(), Failure> {
        self.move_to(today);
        let periods = [
            (self.budget.month, self.of_month, "this month", "on the first of the next month (UTC)"),
            (self.budget.day, self.of_day, "today", "at 00:00 UTC"),
        ];
        for (cap, spent, period, restart) in periods {
            if let Some(cap) = cap.filter(|cap| spent >= *cap) {
                let message = format!(
                    "This key has spent {spent} of its budget of {cap} for {period}. The count starts again {restart}, \
                     and the admin can raise the budget with `moorage keys budget`."
                );
                return Err(Failure::new(Code::KeyBudgetExceeded, message));
            }
        }
        if let Some(limit) = tokens_per_day.filter(|limit| self.tokens >= limit.get()) {
            let message = format!(
                "This key has used its {limit} tokens for today. The count starts again at 00:00 UTC, and the admin can \
                 raise the limit with `moorage keys update --tokens-per-day`."
            );
            return Err(Failure::new(Code::KeyQuotaExceeded, message).retry_after(today.time_left().as_secs() + 1));
        }
        Ok(())
    }

    fn move_to(&mut self, today: Day) {
        if today > self.day {
            if today.first_of_month() > self.day {
                self.of_month = Usd::default();
            }
            (self.day, self.tokens, self.of_day) = (today, 0, Usd::default());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_days_count_ends_at_midnight_and_a_months_on_the_first() {
        let day = |date| Day::parse(date).unwrap();
        let budget = KeyBudget { day: Some(Usd::from_cents(100)), month: Some(Usd::from_cents(150)) };
        let mut quota = Quota { budget, ..Quota::default() };
        quota.add(day("2028-02-01"), 0, Usd::from_cents(100));
        assert!(quota.check(day("2028-02-01"), None).unwrap_err().message.contains("$1.00 for today"));
        quota.check(day("2028-02-02"), None).unwrap();
        quota.add(day("2028-02-02"), 0, Usd::from_cents(50));
        assert!(quota.check(day("2028-02-29"), None).unwrap_err().message.contains("$1.50 for this month"));
        quota.check(day("2028-03-01"), None).unwrap();
    }
}
