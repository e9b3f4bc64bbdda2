//! The host as one operation sees it.

use super::Result;
use crate::guard;
use crate::kernel::conntrack::Flows;
use crate::kernel::nft::Netfilter;
use crate::kernel::procfs::host;
use crate::kernel::{self, Net};
use crate::model::{Event, EventKind, FORMAT, HostId, Key, Labels, Record, SandboxId};
use crate::store::cni::claims::{Pool, USUAL_DATA_DIRS};
use crate::store::{self, Store, Stored};
use std::cell::{OnceCell, RefCell};
use std::collections::BTreeSet;
use std::path::PathBuf;

#[derive(Debug)]
pub struct Node {
    pub store: Store,
    pub net: Net,
    pub boot: String,
    /// Milliseconds since 1970.
    pub boot_time: u64,
    pub host: HostId,
    netfilter: OnceCell<Netfilter>,
    events: RefCell<Vec<Event>>,
}

impl guard::Host for Node {
    fn store(&self) -> &Store {
        &self.store
    }

    fn net(&self) -> &Net {
        &self.net
    }

    fn netfilter(&self) -> kernel::Result<&Netfilter> {
        if let Some(netfilter) = self.netfilter.get() {
            return Ok(netfilter);
        }
        let netfilter = Netfilter::open()?;
        Ok(self.netfilter.get_or_init(|| netfilter))
    }

    fn boot(&self) -> &str {
        &self.boot
    }

    fn is_current(&self, record: &Record) -> bool {
        self.is_current(record)
    }

    fn log(&self, event: Event) {
        self.log(event);
    }
}

impl Node {
    /// Changes nothing, on disk or in the kernel.
    pub fn open() -> Result<Self> {
        store::renew_patience();
        let net = Net::open()?;
        Ok(Self {
            store: Store::from_environment(),
            boot: host::boot_id()?,
            boot_time: store::millis(host::boot_time()?),
            host: host::identity(&net)?,
            net,
            netfilter: OnceCell::new(),
            events: RefCell::default(),
        })
    }

    pub fn netfilter(&self) -> Result<&Netfilter> {
        Ok(guard::Host::netfilter(self)?)
    }

    /// Whether the record's kernel state belongs in this boot and this network namespace.
    pub fn is_current(&self, record: &Record) -> bool {
        record.boot == self.boot && record.host.net_cookie == self.host.net_cookie
    }

    pub fn current_records(&self) -> Result<Vec<Record>> {
        Ok(self.store.records()?.into_iter().filter(|record| self.is_current(record)).collect())
    }

    /// Every readable record but that of `key`, and whether none was unreadable.
    pub fn records_except(&self, key: Option<&Key>) -> Result<(Vec<Record>, bool)> {
        let (mut records, mut all_known) = (Vec::new(), true);
        for other in self.store.keys()?.iter().filter(|other| Some(*other) != key) {
            match self.store.load(other) {
                Ok(Stored::Record(record)) => records.push(*record),
                Ok(Stored::Missing) => {}
                _ => all_known = false,
            }
        }
        Ok((records, all_known))
    }

    /// A record of this boot with no sections yet.
    pub fn new_record(&self, key: &Key, sandbox: Option<SandboxId>) -> Record {
        Record {
            format: FORMAT,
            key: key.clone(),
            boot: self.boot.clone(),
            created: store::now(),
            host: self.host,
            sandbox,
            labels: Labels::default(),
            from_reference: false,
            recovered: false,
            lease: None,
            link: None,
            ports: None,
            forwarding: None,
        }
    }

    /// Every network's folder of claims in the usual places, the known ones, and `more`.
    pub fn pools(&self, more: impl IntoIterator<Item = PathBuf>) -> Result<Vec<Pool>> {
        let known =
            self.store.networks()?.into_iter().map(|network| Pool::new(&network.data_dir, &network.name));
        let mut pools: BTreeSet<Pool> = known.map(Pool::resolved).collect();
        for folder in USUAL_DATA_DIRS.map(PathBuf::from).into_iter().chain(more) {
            pools.extend(Pool::all_in(&folder)?.into_iter().map(Pool::resolved));
        }
        Ok(pools.into_iter().collect())
    }

    /// Forgets tracked flows. Failing to is no reason to fail a call: they run out by themselves.
    pub fn forget(&self, flows: Flows) {
        if !flows.is_empty() {
            self.warn_of(self.netfilter().and_then(|netfilter| Ok(netfilter.forget(&self.net, flows)?)));
        }
    }

    /// Runs `work` while a second thread forgets the flows, which walks the kernel's whole table.
    pub fn forget_during<T>(&self, flows: Flows, work: impl FnOnce() -> T) -> T {
        if flows.is_empty() {
            return work();
        }
        // Closing a netfilter socket may wait for RCU, so the thread hands its own back.
        let forget = || {
            Netfilter::open()
                .and_then(|netfilter| netfilter.forget(&Net::open()?, flows.clone()).map(|()| netfilter))
        };
        std::thread::scope(|scope| {
            let helper = std::thread::Builder::new().spawn_scoped(scope, forget);
            let outcome = work();
            match helper.ok().and_then(|helper| helper.join().ok()) {
                Some(forgotten) => self.warn_of(forgotten.map(drop).map_err(Into::into)),
                None => self.forget(flows.clone()),
            }
            outcome
        })
    }

    fn warn_of(&self, result: Result<()>) {
        if let Err(error) = result {
            self.log(Event::new(EventKind::Warned, error.to_string()));
        }
    }

    pub fn log(&self, event: Event) {
        let event = Event { time: store::now(), boot: self.boot.clone(), ..event };
        self.store.log(&event);
        self.events.borrow_mut().push(event);
    }

    pub fn warn(&self, record: &Record, reason: impl Into<String>) {
        self.log(Event::for_record(EventKind::Warned, record, reason));
    }

    pub fn repaired(&self, record: &Record, reason: impl Into<String>) {
        self.log(Event::for_record(EventKind::Repaired, record, reason));
    }

    pub fn has_logged(&self, kinds: &[EventKind]) -> bool {
        self.events.borrow().iter().any(|event| kinds.contains(&event.kind))
    }

    /// Counts what a helper thread has logged among this operation's events.
    pub fn adopt_events(&self, events: Vec<Event>) {
        self.events.borrow_mut().extend(events);
    }

    /// What was logged since the events were last taken.
    pub fn take_events(&self) -> Vec<Event> {
        self.events.take()
    }
}
