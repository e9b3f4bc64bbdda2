//! Who owns what, and what may be freed.

mod address_races;
mod adoption;
mod bystanders;
mod delegated;
mod evidence;
mod gc;
mod locks;
mod old_notes;
mod passed_on;
mod reclaim;
mod recovery;
mod reference_claims;
mod stored_state;
mod stranded;
mod verdict;
