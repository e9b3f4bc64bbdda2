//! Who owns what, and what may be freed.

mod adoption;
mod bystanders;
mod evidence;
mod gc;
mod kept_leases;
mod locks;
mod old_notes;
mod passed_on;
mod reclaim;
mod recovery;
mod reference_claims;
mod stored_state;
mod stranded;
mod verdict;
