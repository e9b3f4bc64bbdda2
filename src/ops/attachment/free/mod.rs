//! This module is the only way to free anything without a DEL. It reads the lease under its
//! lock, observes it anew, and asks `plan::freeing` whether the authority suffices.

mod batch;
pub mod reclaim;
pub mod teardown;

use crate::kernel::conntrack::Flows;
use crate::model::{Assigned, Event, EventKind, Key, Record, Sections};
use crate::ops::attachment::load::{Evidence, load};
use crate::ops::host::address::lease;
use crate::ops::host::firewall::dead_rules;
use crate::ops::liveness::observe::{Observer, host_end};
use crate::ops::liveness::survey::{self, Entry, Subject};
use crate::ops::{Node, Result};
use crate::plan::freeing;
use crate::plan::verdict::{Facts, NomadSays, judge};
use crate::store::cni::claims::{Claim, Pool};
use crate::store::{self, AttachmentLock, Stored};
use batch::Batch;
use std::time::Duration;
use teardown::{Cause, strip_addresses, teardown, unplug};

/// Long enough for another call that is freeing the same lease on a busy node. It is bounded well
/// below a lock's usual wait, because the caller may hold the lock of its own attachment.
const PATIENCE: Duration = Duration::from_secs(10);

/// On whose word a lease is freed.
#[derive(Clone, Copy, Debug)]
pub enum Authority<'a> {
    /// A survey found it dead, with this answer of Nomad's.
    Verdict(&'a NomadSays),
    /// `allocnet release`.
    Operator { force: bool },
    /// The GC verb of a plugin that has these sections does not list it.
    RuntimeList(Sections),
    /// Its address of a LAN pool is another holder's by now, as the text says.
    Moved(&'a str),
    /// An ADD, which holds the lock, attaches the container in another sandbox. With `keeps_lease`,
    /// the old sandbox is only cut off.
    NewSandbox { lock: &'a AttachmentLock, keeps_lease: bool },
}

/// `Err` says why the lease was kept.
pub type Freed = std::result::Result<(), String>;

/// Frees the entries that a survey found dead, unless that is no longer so. Returns for each whether it did.
pub fn if_still_dead<'a>(
    observer: &Observer,
    entries: impl IntoIterator<Item = &'a Entry>,
) -> Vec<Result<bool>> {
    let mut batch = Batch::default();
    for entry in entries {
        let nomad =
            if let Facts::Sandbox(facts) = &entry.facts { &facts.nomad } else { &NomadSays::NotAsked };
        let freed = entry.verdict.is_dead().then(|| {
            batch.make_room(observer.node(), entry.subject.key());
            free_in(Some(&mut batch), observer, &entry.subject, Authority::Verdict(nomad))
        });
        batch.outcomes.push(freed.transpose().map(|freed| freed == Some(Ok(()))));
    }
    batch.finish(observer.node());
    batch.outcomes
}

/// `observer` must be newer than the reading of `subject`.
pub fn free(observer: &Observer, subject: &Subject, authority: Authority) -> Result<Freed> {
    free_in(None, observer, subject, authority)
}

/// Frees the record of `key` if it is of an earlier boot, and returns what it freed. Unlike [`free`],
/// it needs no earlier load of the record to compare with.
pub fn if_of_earlier_boot(observer: &Observer, key: &Key) -> Result<Option<Subject>> {
    let node = observer.node();
    let Some(lock) = node.store.lock_attachment_within(key, PATIENCE)? else { return Ok(None) };
    let record = node.store.load(key)?.record().filter(|record| record.boot != node.boot);
    let Some(subject) = record.map(|record| Subject::Record(record.into())) else { return Ok(None) };
    let freed = free_locked(None, observer, &subject, Authority::Verdict(&NomadSays::NotAsked), Some(lock))?;
    Ok(freed.is_ok().then_some(subject))
}

fn free_in(
    batch: Option<&mut Batch>,
    observer: &Observer,
    subject: &Subject,
    authority: Authority,
) -> Result<Freed> {
    let node = observer.node();
    let patience = match (authority, subject) {
        (_, Subject::Claim(..)) | (Authority::RuntimeList(_), _) => Duration::ZERO,
        (Authority::Operator { .. }, _) => store::PATIENCE,
        _ => PATIENCE,
    };
    let mut taken = None;
    let lock = match (authority, subject.key()) {
        (Authority::NewSandbox { lock, .. }, _) => Some(lock),
        (_, None) => None,
        (_, Some(key)) => {
            taken = node.store.lock_attachment_within(&key, patience)?;
            let Some(lock) = &taken else { return Ok(Err("a call is at work on it; try again".into())) };
            Some(lock)
        }
    };
    let Some(subject) = read_again(node, lock, subject, authority)? else { return Ok(Err(CHANGED.into())) };
    free_locked(batch, observer, &subject, authority, taken)
}

/// Judges and frees a subject that no call can change meanwhile. A claim is checked again under its pool's lock.
/// `taken` is the attachment's lock, unless the authority brings it.
fn free_locked(
    batch: Option<&mut Batch>,
    observer: &Observer,
    subject: &Subject,
    authority: Authority,
    taken: Option<AttachmentLock>,
) -> Result<Freed> {
    let node = observer.node();
    let lock = if let Authority::NewSandbox { lock, .. } = authority { Some(lock) } else { taken.as_ref() };
    // What is gone stays gone, but a process may enter a sandbox that exists at any moment.
    let fresh = Observer::new(node);
    let (observer, nomad) = match authority {
        Authority::Verdict(NomadSays::NotAsked) => (observer, NomadSays::NotAsked),
        Authority::Verdict(says) => (&fresh, says.clone()),
        _ => (&fresh, NomadSays::NotAsked),
    };
    let facts = match subject {
        Subject::Record(record) => observer.record(record, |_| nomad),
        Subject::Unreadable(key) => observer.torn(key),
        Subject::Claim(pool, claim) => {
            observer.claim(&pool.network, claim, survey::attached_elsewhere(node, observer, &pool.network))
        }
    };
    let permission = match authority {
        Authority::Verdict(_) => freeing::by_verdict(&facts),
        Authority::Operator { force } => freeing::by_operator(&facts, force),
        Authority::Moved(reason) => Ok(reason.into()),
        Authority::RuntimeList(_) => freeing::by_runtime_list(&facts, is_detached(observer, subject)?),
        Authority::NewSandbox { lock, .. } => {
            freeing::for_new_sandbox(lock.key().id(), &facts, is_detached(observer, subject)?)
        }
    };
    if let Some(lock) = taken.as_ref().filter(|_| permission.is_ok() && facts != Facts::EarlierBoot)
        && !matches!(subject, Subject::Record(record) if !record.may_have_leftovers())
    {
        // The lease goes either way, on a full disk too.
        drop(dead_rules::await_sweep(node, lock));
    }
    match (permission, subject, lock) {
        (Err(why), ..) => Ok(Err(why)),
        (Ok(reason), Subject::Claim(pool, claim), _) => {
            let may_return = matches!(authority, Authority::Verdict(_)) && claim.modified < node.boot_time;
            remove_claim(node, pool, claim, &reason, may_return)
        }
        (Ok(reason), Subject::Record(record), Some(lock)) => {
            let Some((sections, cause)) = prepare_teardown(node, record, &facts, authority)? else {
                return Ok(Ok(()));
            };
            let Some(batch) = batch else {
                return teardown(node, lock, record, sections, cause, &reason).map(Ok);
            };
            let Some(lock) = taken else { return Ok(Err(CHANGED.into())) };
            let so_far = unplug(node, record, sections, cause, Some(&mut batch.flows));
            batch.defer(lock, Record::clone(record), so_far, reason);
            Ok(Ok(()))
        }
        (Ok(reason), Subject::Unreadable(key), Some(_)) => {
            node.store.remove(key)?;
            node.log(Event::for_key(EventKind::Freed, key, reason));
            Ok(Ok(()))
        }
        (.., None) => Ok(Err(CHANGED.into())),
    }
}

const CHANGED: &str = "it changed meanwhile; try again";

/// The subject as it is now, if it is still what the authority spoke of.
fn read_again(
    node: &Node,
    lock: Option<&AttachmentLock>,
    seen: &Subject,
    authority: Authority,
) -> Result<Option<Subject>> {
    let Some(lock) = lock.filter(|_| !matches!(seen, Subject::Claim(..))) else {
        return Ok(Some(seen.clone()));
    };
    Ok(match (authority, seen, node.store.load(lock.key())?) {
        (Authority::NewSandbox { .. }, ..) => Some(seen.clone()),
        (Authority::Operator { .. }, _, stored) => match load(node, lock, Evidence::Name)? {
            Some(record) => Some(Subject::Record(record.into())),
            None => (stored == Stored::Torn).then(|| Subject::Unreadable(lock.key().clone())),
        },
        (_, Subject::Record(record), Stored::Record(now)) if now == *record => Some(Subject::Record(now)),
        (_, Subject::Unreadable(_), Stored::Torn) => Some(seen.clone()),
        _ => None,
    })
}

/// Whether the kernel shows that no interface has the addresses of a record, without a look into its sandbox.
fn is_detached(observer: &Observer, subject: &Subject) -> Result<bool> {
    let Subject::Record(record) = subject else { return Ok(false) };
    let mut owned = record.owned().into_iter().flat_map(|(_, owned)| owned).map(Assigned::ip);
    Ok(observer.node().is_current(record)
        && match (&record.link, &record.sandbox) {
            (Some(_), _) => host_end(observer.node(), record)?.is_none(),
            (None, None) => owned.all(|address| observer.is_unheld(address)),
            (None, Some(_)) => false,
        })
}

/// What to tear down, and why. Nothing if the old sandbox only had to be cut off.
fn prepare_teardown(
    node: &Node,
    record: &Record,
    facts: &Facts,
    authority: Authority,
) -> Result<Option<(Sections, Cause)>> {
    let is_gone = judge(facts).is_dead() && !matches!(facts, Facts::Sandbox(sandbox) if sandbox.reachable);
    Ok(Some(match authority {
        Authority::NewSandbox { keeps_lease, .. } => {
            match host_end(node, record)? {
                _ if *facts == Facts::EarlierBoot => {}
                Some(veth) => node.net.delete(&veth)?,
                None if record.lease.is_some() && record.link.is_none() => strip_addresses(node, record)?,
                None => {}
            }
            if keeps_lease {
                return Ok(None);
            }
            (Sections::ALL, Cause::Returning)
        }
        Authority::Verdict(_) if *facts == Facts::EarlierBoot => (Sections::ALL, Cause::Returning),
        _ if is_gone => (Sections::ALL, Cause::Gone),
        Authority::RuntimeList(sections) => (sections, Cause::Abandoned),
        _ => (Sections::ALL, Cause::Abandoned),
    }))
}

/// Removes a claim without a record, unless it has changed since it was read.
fn remove_claim(node: &Node, pool: &Pool, claim: &Claim, reason: &str, may_return: bool) -> Result<Freed> {
    let lock = pool.lock()?;
    if pool.claim(claim.address)?.as_ref() != Some(claim) {
        return Ok(Err(CHANGED.into()));
    }
    if claim.modified >= node.boot_time {
        // While the claim stands, the address can have no new owner whose flows this would hit.
        node.forget(Flows { of: [claim.address].into(), ..Flows::default() });
    }
    let mut event = Event { network: pool.network.clone(), ..Event::new(EventKind::Freed, reason) };
    if let Some(key) = claim.key(&pool.network) {
        event = Event::for_key(EventKind::Freed, &key, reason);
        if may_return {
            // A hint is a courtesy, and the claim goes either way.
            drop(lease::hint_claimed(node, &lock, &key, claim.address));
        }
    }
    pool.remove(lock, claim.address)?;
    node.log(Event { addresses: vec![claim.address], ..event });
    Ok(Ok(()))
}
