//! The observations that a verdict rests on. An observer looks at each costly thing once, so it
//! must be made after the leases that it judges were read. What it cannot see is never "gone".

use super::namespaces::Namespaces;
use crate::kernel::procfs::host::{self, INITIAL_PID_NAMESPACE, Mounts};
use crate::kernel::procfs::processes::{self, Thread, Threads};
use crate::kernel::procfs::tasks;
use crate::kernel::{Device, Sandbox, VISITOR};
use crate::model::{HostId, Key, Link, Record, SandboxId};
use crate::ops::{Error, Node, Result};
use crate::plan::stranded::has_pause_container;
use crate::plan::verdict::{ClaimFacts, Facts, NomadSays, Process, SandboxFacts, judge};
use crate::store;
use crate::store::cni::claims::Claim;
use crate::store::cni::libcni;
use ipnetwork::IpNetwork;
use std::cell::{Cell, OnceCell};
use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// A namespace outlives its last user by an RCU grace period or two. One observer waits this
/// many steps in all, so that a gc right after the loss of a namespace finds it gone.
const FADE_STEPS: u32 = 30;
const FADE_STEP: Duration = Duration::from_millis(10);

/// If threads keep ending in a sandbox for this many scans, something runs there.
const MAX_SCANS: usize = 4;

/// The precision of a file's time and of a process's.
const CLOCK_TICK: Duration = Duration::from_millis(10);

pub struct Observer<'a> {
    node: &'a Node,
    task_pids: OnceCell<BTreeMap<u64, u32>>,
    threads: OnceCell<Threads>,
    mounts: OnceCell<std::result::Result<Mounts, String>>,
    namespaces: OnceCell<Namespaces>,
    cache: OnceCell<std::result::Result<Vec<libcni::Entry>, String>>,
    began_later: OnceCell<bool>,
    fade_steps: Cell<u32>,
    devices: HashMap<&'a str, &'a Device>,
}

/// Where a path to a namespace leads.
enum Lead {
    There,
    Gone,
    Hidden,
}

pub fn named_path(id: &str) -> PathBuf {
    Path::new("/run/netns").join(id)
}

/// The attachment's host veth, if it exists.
pub fn host_end(node: &Node, record: &Record) -> Result<Option<Device>> {
    match &record.link {
        Some(Link { veth, veth_index: Some(index), .. }) if node.is_current(record) => {
            Ok(node.net.device_at(*index)?.filter(|device| device.name == *veth))
        }
        _ => Ok(node.net.device(&record.key.veth())?),
    }
}

fn is_at(path: &Path, sandbox: &SandboxId) -> Result<bool> {
    Ok(Sandbox::open(path)?.is_some_and(|found| found.id.cookie == sandbox.cookie))
}

impl<'a> Observer<'a> {
    pub fn new(node: &'a Node) -> Self {
        Self {
            node,
            task_pids: OnceCell::new(),
            threads: OnceCell::new(),
            mounts: OnceCell::new(),
            namespaces: OnceCell::new(),
            cache: OnceCell::new(),
            began_later: OnceCell::new(),
            fade_steps: Cell::new(FADE_STEPS),
            devices: HashMap::new(),
        }
    }

    /// Spares a look-up for each of `devices`. Any other interface is still looked up.
    pub fn knowing(self, devices: &'a [Device]) -> Self {
        Self { devices: devices.iter().map(|device| (device.name.as_str(), device)).collect(), ..self }
    }

    pub fn node(&self) -> &'a Node {
        self.node
    }

    pub fn threads(&self) -> &Threads {
        self.threads.get_or_init(processes::scan)
    }

    fn mounts(&self) -> &std::result::Result<Mounts, String> {
        self.mounts.get_or_init(|| host::mounts().map_err(|error| error.to_string()))
    }

    pub fn namespaces(&self) -> &Namespaces {
        self.namespaces.get_or_init(|| {
            let mut namespaces = Namespaces::scan(
                self.node,
                self.threads(),
                self.mounts().as_ref().unwrap_or(&Mounts::default()),
            );
            namespaces.blind = namespaces.blind.or_else(|| self.hidden_processes());
            namespaces
        })
    }

    /// Whether no sandbox holds `address`, for certain.
    pub fn is_unheld(&self, address: IpAddr) -> bool {
        self.namespaces().blind.is_none() && !self.namespaces().in_sandboxes.contains_key(&address)
    }

    pub fn hidden_processes(&self) -> Option<String> {
        match self.mounts() {
            Ok(mounts) if mounts.hides_processes => Some("/proc is mounted with hidepid".into()),
            Ok(mounts) if self.is_in_a_later_pid_namespace(mounts) => {
                Some("allocnet runs in a PID namespace that is not the runtime's".into())
            }
            Ok(_) => self.threads().blind.clone(),
            Err(why) => Some(why.clone()),
        }
    }

    /// A record that was imported or rebuilt does not know the runtime's PID namespace. But a PID
    /// namespace that began with allocnet, or after a sandbox had been made, cannot be the runtime's.
    fn is_in_a_later_pid_namespace(&self, mounts: &Mounts) -> bool {
        let sandbox_age = |(inode, path): &(u64, PathBuf)| {
            let found =
                path.metadata().ok().filter(|found| path.starts_with("/run") && found.ino() == *inode)?;
            found.modified().ok()?.elapsed().ok()
        };
        let began_later = || {
            let oldest = mounts.namespaces.iter().find_map(sandbox_age);
            let ages = oldest.zip(processes::status(1));
            std::process::id() == 1 || ages.is_some_and(|(sandbox, init)| sandbox > init.age + CLOCK_TICK)
        };
        self.node.host.pid_inode != INITIAL_PID_NAMESPACE && *self.began_later.get_or_init(began_later)
    }

    fn mounted_at(&self, inode: u64) -> impl Iterator<Item = &Path> {
        let namespaces = self.mounts().iter().flat_map(|mounts| &mounts.namespaces);
        namespaces.filter(move |(found, _)| *found == inode).map(|(_, path)| path.as_path())
    }

    /// Why a process in `recorded` may have seen what this process cannot.
    pub fn differs_from(&self, recorded: &HostId) -> Option<String> {
        let own = &self.node.host;
        if own.pid_inode != recorded.pid_inode && own.pid_inode != INITIAL_PID_NAMESPACE {
            return Some("it was attached from another PID namespace".into());
        }
        let host_is_gone = || {
            own.mount_inode == recorded.mount_inode
                && self.hidden_processes().is_none()
                && (own.net_inode == recorded.net_inode
                    || (!self.threads().by_namespace.contains_key(&recorded.net_inode)
                        && self.mounted_at(recorded.net_inode).next().is_none()))
        };
        (own.net_cookie != recorded.net_cookie && !host_is_gone())
            .then(|| "it was attached from another network namespace".into())
    }

    /// A process in `sandbox`, `except` one PID. Unless the namespace is known to be `alive`, its inode may be
    /// another's by now, and the cookie is compared too.
    pub fn process_in(
        &self,
        sandbox: &SandboxId,
        alive: bool,
        except: Option<u32>,
    ) -> Result<Option<Process>> {
        // Only proof that there is no process takes a scan of /proc, or a task that no pass has seen.
        if alive
            && let Some(pid) = self.task_pids.get_or_init(|| self.node.store.task_pids()).get(&sandbox.inode)
            && let Some(process) = Thread::first_of(*pid).process_in(sandbox.inode)
            && process.name != VISITOR
            && Some(process.pid) != except
        {
            return Ok(Some(process));
        }
        let (mut rescanned, mut ended) = (None, None);
        for _ in 0..MAX_SCANS {
            ended = None;
            let threads = rescanned.as_ref().unwrap_or(self.threads());
            for thread in threads.by_namespace.get(&sandbox.inode).into_iter().flatten() {
                let cookie = match alive {
                    true => Some(sandbox.cookie),
                    false => Sandbox::open(&thread.namespace_path())?.map(|found| found.id.cookie),
                };
                match (cookie, thread.process_in(sandbox.inode)) {
                    (Some(cookie), _) if cookie != sandbox.cookie => {}
                    (_, Some(process)) if process.name == VISITOR || Some(process.pid) == except => {}
                    (Some(_), Some(process)) => return Ok(Some(process)),
                    _ => ended = Some(thread.unnamed()),
                }
            }
            if ended.is_none() {
                break;
            }
            // A thread that has ended or left since the scan may have left a child behind.
            rescanned = Some(processes::scan());
        }
        match (ended, rescanned.and_then(|threads| threads.blind)) {
            (None, Some(why)) => Err(Error::Unavailable(why)),
            (ended, _) => Ok(ended),
        }
    }

    /// The sandbox itself, if a path or a thread leads to it.
    pub fn open(&self, sandbox: &SandboxId) -> Result<Option<Sandbox>> {
        let threads = self.threads().by_namespace.get(&sandbox.inode).into_iter().flatten();
        let paths = self
            .mounted_at(sandbox.inode)
            .map(PathBuf::from)
            .chain(threads.map(|thread| thread.namespace_path()));
        for path in [sandbox.path.clone()].into_iter().chain(paths) {
            if let Some(found) = Sandbox::open(&path)?.filter(|found| found.id.cookie == sandbox.cookie) {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    fn follow(&self, sandbox: &SandboxId, recorded: &HostId, has_link: bool) -> Result<Lead> {
        if is_at(&sandbox.path, sandbox)? {
            return Ok(Lead::There);
        }
        let mut covered = self.mounts().is_err();
        for path in self.mounted_at(sandbox.inode) {
            match Sandbox::open(path)? {
                Some(found) if found.id.cookie == sandbox.cookie => return Ok(Lead::There),
                found => covered |= found.is_none_or(|found| found.id.inode != sandbox.inode),
            }
        }
        if covered {
            return Ok(Lead::Hidden);
        }
        if sandbox.path.starts_with("/proc") || self.node.host.mount_inode == recorded.mount_inode {
            return Ok(Lead::Gone);
        }
        // In another mount namespace, only the recorded folder can show that the path is gone:
        // removing a file removes the mounts on it everywhere.
        let mut folders = sandbox.path.ancestors().skip(1).enumerate();
        let same_folder = match (
            folders.find_map(|(depth, folder)| Some((depth, folder.metadata().ok()?))),
            sandbox.folder,
        ) {
            (Some((0, found)), Some(folder)) => (found.dev(), found.ino()) == folder,
            (Some((_, found)), Some((device, _))) => found.dev() == device,
            _ => false,
        };
        let gone = matches!(sandbox.path.try_exists(), Ok(false))
            || (has_link && Sandbox::open(&sandbox.path)?.is_some());
        Ok(if same_folder && gone { Lead::Gone } else { Lead::Hidden })
    }

    /// Whether the veth's namespace still has a user, such as an open file or socket.
    fn outlasts_fading(&self, veth: &Device) -> Result<bool> {
        while !self.node.net.peer_is_dying(veth) && self.node.net.device_at(veth.index)?.is_some() {
            let Some(left) = self.fade_steps.get().checked_sub(1) else { return Ok(true) };
            self.fade_steps.set(left);
            std::thread::sleep(FADE_STEP);
        }
        Ok(false)
    }

    fn look(&self, record: &Record) -> Result<SandboxFacts> {
        let mut facts = SandboxFacts { blind: self.differs_from(&record.host), ..SandboxFacts::default() };
        let own = record.link.as_ref().filter(|link| link.veth_index.is_none());
        let veth = match own.and_then(|link| self.devices.get(link.veth.as_str())) {
            Some(known) => Some((*known).clone()),
            None => host_end(self.node, record)?,
        };
        let Some(sandbox) = &record.sandbox else {
            facts.reachable = veth.map(|veth| self.outlasts_fading(&veth)).transpose()?.unwrap_or(false);
            if record.link.is_none() || facts.reachable {
                facts.blind = facts.blind.or(Some("its record names no network namespace".into()));
            }
            return Ok(facts);
        };
        facts.process = self.process_in(sandbox, veth.is_some(), None)?;
        // Docker's pause process only holds the namespace, and can outlive its alloc for good.
        let pause = facts.process.take_if(|process| has_pause_container(record) && tasks::is_pause(process));
        if let Some(pause) = &pause {
            facts.process = self.process_in(sandbox, veth.is_some(), Some(pause.pid))?;
        }
        if facts.process.is_some() {
            return Ok(facts);
        }
        facts.blind = facts.blind.or_else(|| self.hidden_processes());
        let at_path = || sandbox.path.metadata().is_ok_and(|found| found.ino() == sandbox.inode);
        facts.reachable = pause.is_some() || (veth.is_some() && at_path());
        if !facts.reachable {
            // Another plugin's veth, such as ptp's, may be all that leads to the sandbox.
            let is_behind_a_link = |address: &IpNetwork| {
                self.namespaces().in_sandboxes.get(&address.ip()).is_some_and(Vec::is_empty)
            };
            let lead = self.follow(sandbox, &record.host, record.link.is_some())?;
            facts.reachable = matches!(lead, Lead::There)
                || veth.map(|veth| self.outlasts_fading(&veth)).transpose()? == Some(true)
                || (record.link.is_none() && record.addresses().iter().any(is_behind_a_link));
            if !facts.reachable && matches!(lead, Lead::Hidden) {
                facts.blind =
                    facts.blind.or(Some(format!("the mounts here may hide its sandbox {:?}", sandbox.path)));
            }
        }
        Ok(facts)
    }

    /// What can be seen of the sandbox of a record of this boot.
    pub fn sandbox(&self, record: &Record) -> SandboxFacts {
        let failed = |error: Error| SandboxFacts {
            blind: Some(error.to_string()),
            reachable: true,
            ..SandboxFacts::default()
        };
        SandboxFacts { nomad_alloc: record.key.is_nomad_alloc(), ..self.look(record).unwrap_or_else(failed) }
    }

    /// `ask` is called only where Nomad's answer can change the verdict.
    pub fn record(&self, record: &Record, ask: impl FnOnce(&Record) -> NomadSays) -> Facts {
        if record.boot != self.node.boot {
            // No veth survives a boot, so beside a veth the record is an old copy, as from a backup.
            let is_old_copy = !matches!(self.node.net.device(&record.key.veth()), Ok(None));
            return if is_old_copy { Facts::Torn { sandbox_exists: true } } else { Facts::EarlierBoot };
        }
        let mut facts = self.sandbox(record);
        if facts.is_idle() && facts.nomad_alloc {
            facts.nomad = ask(record);
        }
        Facts::Sandbox(facts)
    }

    pub fn is_dead(&self, record: &Record) -> bool {
        judge(&self.record(record, |_| NomadSays::NotAsked)).is_dead()
    }

    /// Whether the record's sandbox may still have its addresses. A veth, where there was one, settles that.
    pub fn may_be_attached(&self, record: &Record) -> Result<bool> {
        Ok(match record.link {
            Some(_) => host_end(self.node, record)?.is_some(),
            None => !self.is_dead(record),
        })
    }

    /// Of two records that name one address, the greater gets the address's rules. A record that is neither
    /// attached nor dead may be of an ADD that has yet to make its veth.
    pub fn precedence(&self, record: &Record) -> Result<(bool, bool, u64)> {
        let may_be_attached = self.may_be_attached(record)?;
        Ok((may_be_attached, may_be_attached || !self.is_dead(record), record.created))
    }

    /// Whether a sandbox exists that libcni's cache or /run/netns names for the container `id`.
    /// `is_its` picks the container's entries in the cache.
    pub fn has_named_sandbox(&self, id: &str, is_its: impl Fn(&Key) -> bool) -> bool {
        let cache = self.cache.get_or_init(|| {
            libcni::entries(self.node.boot_time, |_| true).map_err(|error| error.to_string())
        });
        let Ok(cache) = cache else { return true };
        let cached = cache.iter().filter(|entry| is_its(&entry.key));
        let mut paths = cached.filter_map(|entry| entry.netns.clone()).chain([named_path(id)]);
        paths.any(|path| !matches!(Sandbox::open(&path), Ok(None)))
    }

    fn is_named(&self, network: &str, id: &str) -> bool {
        self.has_named_sandbox(id, |key| (key.network(), key.id()) == (network, id))
    }

    pub fn torn(&self, key: &Key) -> Facts {
        let veth = !matches!(self.node.net.device(&key.veth()), Ok(None));
        Facts::Torn { sandbox_exists: veth || self.is_named(key.network(), key.id()) }
    }

    /// `elsewhere` says why the claim's network may have been attached out of our sight.
    pub fn claim(&self, network: &str, claim: &Claim, elsewhere: Option<String>) -> Facts {
        let namespaces = self.namespaces();
        // A sandbox that has its lease on record has no use for a second claim in its name.
        let record = claim.key(network).and_then(|key| self.node.store.load(&key).ok()?.record());
        let superseded = record
            .filter(|record| self.node.is_current(record))
            .and_then(|record| record.lease)
            .is_some_and(|lease| !lease.passive && !lease.stamps.contains_key(&claim.address));
        Facts::Claim(ClaimFacts {
            held: namespaces.holds(claim.address),
            named: !superseded && claim.id.as_ref().is_some_and(|id| self.is_named(network, id)),
            before_boot: claim.modified < self.node.boot_time,
            distance: Duration::from_millis(claim.modified.abs_diff(store::now())),
            blind: namespaces.blind.clone().or(elsewhere),
        })
    }
}
