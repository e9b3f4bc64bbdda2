//! The choice of an address. Nothing here does I/O, and no cost depends on the size of a range.

use crate::model::{Assigned, Family, Range, RangeSet, from_number, to_number};
use std::net::IpAddr;

/// Every address that `set` may hand out, once, round-robin from just after `cursor`.
pub fn candidates(set: &RangeSet, cursor: Option<IpAddr>) -> impl Iterator<Item = Assigned> + '_ {
    let whole = |range: &Range| (Family::of(range.start), to_number(range.start), to_number(range.end));
    let mut spans: Vec<(Family, u128, u128)> = set.0.iter().map(whole).collect();
    if let Some(cursor) = cursor
        && let Some(position) = set.0.iter().position(|range| range.contains(cursor))
    {
        spans.rotate_left(position);
        let (family, start, end) = spans.remove(0);
        let cursor = to_number(cursor);
        if cursor < end {
            spans.insert(0, (family, cursor + 1, end));
        }
        spans.push((family, start, cursor));
    }
    spans
        .into_iter()
        .flat_map(|(family, start, end)| (start..=end).map(move |n| from_number(family, n)))
        .filter_map(|address| set.assign(address))
}

/// The first of `addresses` that `set` may hand out.
pub fn first_within(set: &RangeSet, addresses: &[IpAddr]) -> Option<Assigned> {
    addresses.iter().find_map(|address| set.assign(*address))
}

#[cfg(test)]
mod tests;
