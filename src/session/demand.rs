//! How many warm sandboxes the recent requests for one profile would have needed.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

/// Requests this close together cannot be served by replacing one sandbox each time.
const BURST: Duration = Duration::from_secs(3);
/// How long a burst counts.
const MEMORY: Duration = Duration::from_mins(5);

#[derive(Default)]
pub struct Demand {
    burst: VecDeque<Instant>,
    /// When there last was a burst of at least one request, of at least two, and so on.
    reached: Vec<Instant>,
}

impl Demand {
    /// Counts a request. A burst counts for `limit` at most.
    pub fn note(&mut self, now: Instant, limit: usize) {
        self.burst.retain(|&earlier| now - earlier < BURST);
        self.burst.push_back(now);
        if self.burst.len() > limit {
            self.burst.pop_front();
        }
        self.reached.resize(self.reached.len().max(self.burst.len()), now);
        self.reached[..self.burst.len()].fill(now);
    }

    /// The size of the largest burst that still counts.
    pub fn peak(&self, now: Instant) -> usize {
        self.reached.iter().take_while(|&&time| now - time < MEMORY).count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_peak_follows_bursts_up_to_the_limit_and_falls_as_they_age() {
        let (mut demand, start) = (Demand::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        [0, 10, 20].into_iter().for_each(|second| demand.note(at(second), 4));
        assert_eq!(demand.peak(at(20)), 1);
        (0..100).for_each(|_| demand.note(at(30), 4));
        [200, 201].into_iter().for_each(|second| demand.note(at(second), 4));
        assert_eq!([201, 329, 330, 501].map(|second| demand.peak(at(second))), [4, 4, 2, 0]);
    }
}
