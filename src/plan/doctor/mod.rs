//! What `allocnet doctor` makes of its observations.

/// Nine tenths or more.
pub fn is_nearly_full(used: u128, capacity: u128) -> bool {
    used >= capacity - capacity / 10
}
