//! The grace period: a finding counts once it has been made in every round for that long.

use std::collections::HashMap;
use std::hash::Hash;
use std::time::{Duration, Instant};

#[derive(Debug)]
struct Watch {
    finding: String,
    due: Instant,
    settled: bool,
}

#[derive(Debug)]
pub struct Grace<Subject> {
    period: Duration,
    last_round: HashMap<Subject, Watch>,
    this_round: HashMap<Subject, Watch>,
}

impl<Subject: Eq + Hash> Grace<Subject> {
    pub fn new(period: Duration) -> Self {
        Self { period, last_round: HashMap::new(), this_round: HashMap::new() }
    }

    /// Whether the finding has lasted. It was true at some moment between `asked` and `answered`,
    /// so the period runs from the first answer to a later question. One look is never enough.
    pub fn has_lasted(&mut self, subject: Subject, finding: &str, asked: Instant, answered: Instant) -> bool {
        let watch = match self.last_round.remove(&subject).filter(|watch| watch.finding == finding) {
            Some(watch) => Watch { settled: asked >= watch.due, ..watch },
            None => Watch { finding: finding.into(), due: answered + self.period, settled: false },
        };
        let settled = watch.settled;
        self.this_round.insert(subject, watch);
        settled
    }

    /// Whatever this round did not find starts over.
    pub fn end_round(&mut self) {
        self.last_round = std::mem::take(&mut self.this_round);
    }

    /// The end of each grace period that is still running.
    pub fn deadlines(&self) -> impl Iterator<Item = Instant> {
        self.last_round.values().filter(|watch| !watch.settled).map(|watch| watch.due)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each round is its second and its finding. Returns the seconds at which the finding had lasted.
    fn settled_at(period: u64, rounds: &[(u64, Option<&str>)]) -> Vec<u64> {
        let (start, mut grace) = (Instant::now(), Grace::new(Duration::from_secs(period)));
        let mut round = |&&(second, finding): &&(u64, Option<&str>)| {
            let now = start + Duration::from_secs(second);
            let lasted = finding.is_some_and(|finding| grace.has_lasted("alloc", finding, now, now));
            grace.end_round();
            lasted
        };
        rounds.iter().filter(|each| round(each)).map(|(second, _)| *second).collect()
    }

    #[test]
    fn a_finding_counts_after_an_unbroken_period() {
        let (lost, failed) = (Some("lost"), Some("failed"));
        assert_eq!(settled_at(60, &[(0, lost), (59, lost), (60, lost), (90, lost)]), [60, 90]);
        assert_eq!(settled_at(60, &[(0, lost), (30, None), (60, lost), (119, lost), (120, lost)]), [120]);
        assert_eq!(settled_at(60, &[(0, lost), (60, failed), (90, failed), (120, failed)]), [120]);
        assert_eq!(settled_at(0, &[(0, lost), (1, lost)]), [1]);
    }

    #[test]
    fn slow_answers_do_not_shorten_the_period() {
        let (start, mut grace) = (Instant::now(), Grace::new(Duration::from_secs(10)));
        let at = |second| start + Duration::from_secs(second);
        for (asked, answered, lasted, deadline) in
            [(0, 5, false, Some(15)), (14, 19, false, Some(15)), (19, 19, true, None)]
        {
            assert_eq!(grace.has_lasted("alloc", "lost", at(asked), at(answered)), lasted);
            grace.end_round();
            assert_eq!(grace.deadlines().next(), deadline.map(at));
        }
    }
}
