//! In which network namespaces the tasks of Nomad's allocs run, and which process is a pause container.

use super::{environments, processes};
use crate::kernel::Sandbox;
use crate::model::is_uuid;
use crate::plan::stranded::Task;
use crate::plan::verdict::Process;
use nix::libc;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::{self, File};
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// The program in Nomad's default `infra_image`.
const PAUSE: &str = "pause";

/// The tasks of the `wanted` allocs, one for each namespace. What cannot be read is left out, so a
/// missing task proves nothing. The namespace with the inode `host` is left out too: Nomad's executors,
/// containerd's shims and tasks on the host's network rightly run there.
pub fn by_alloc(host: u64, wanted: impl Fn(&str) -> bool) -> BTreeMap<String, Vec<Task>> {
    let (mut owners, mut paused) = (Owners::default(), HashSet::new());
    let mut found: BTreeMap<String, Vec<Task>> = BTreeMap::new();
    for pid in processes::numbered("/proc").unwrap_or_default() {
        let Some(namespace) = inode(pid, "net").filter(|namespace| *namespace != host) else { continue };
        let Some(alloc) = owners.of(pid) else {
            paused.extend(looks_like_pause(pid).then_some(namespace));
            continue;
        };
        let is_known = found.get(&alloc).is_some_and(|tasks| tasks.iter().any(|t| t.namespace == namespace));
        if wanted(&alloc)
            && !is_known
            && owners.was_started_for(pid, &alloc)
            && let Some(task) = describe(pid, namespace)
        {
            found.entry(alloc).or_default().push(task);
        }
    }
    found.values_mut().flatten().for_each(|task| task.shares_with_pause = paused.contains(&task.namespace));
    found
}

/// Whether the process is a pause container's: the first in its container, named [`PAUSE`],
/// and for certain no task.
pub fn is_pause(&Process { pid, ref name }: &Process) -> bool {
    name == PAUSE
        && looks_like_pause(pid)
        && environment(pid).is_some()
        && Owners::default().of(pid).is_none()
}

fn looks_like_pause(pid: u32) -> bool {
    // `NSpid` has the process's ID in each PID namespace, the innermost last.
    processes::name(pid).as_deref() == Some(PAUSE)
        && status(pid, "NSpid:").is_some_and(|ids| ids.ends_with("\t1"))
}

/// Tells which alloc a process belongs to.
#[derive(Default)]
struct Owners {
    by_mount_namespace: HashMap<u64, Option<String>>,
}

impl Owners {
    fn of(&mut self, pid: u32) -> Option<String> {
        let named = environments::allocs_in(&environment(pid).unwrap_or_default()).next().map(String::from);
        // Servers such as nginx and PostgreSQL overwrite their environment with a process title.
        named.or_else(|| {
            self.by_mount_namespace.entry(inode(pid, "mnt")?).or_insert_with(|| mounted_alloc(pid)).clone()
        })
    }

    /// Whether Nomad may have put the process where it is. A namespace that a task made for its child,
    /// as browsers do, or that an unprivileged user made, is no alloc's sandbox.
    fn was_started_for(&mut self, pid: u32, alloc: &str) -> bool {
        let parent = status(pid, "PPid:").and_then(|parent| parent.parse().ok());
        parent.and_then(|parent| self.of(parent)).as_deref() != Some(alloc) && has_roots_user_namespace(pid)
    }
}

/// The alloc whose shared folder, `.../ID/alloc`, the process has at /alloc.
fn mounted_alloc(pid: u32) -> Option<String> {
    alloc_in_mounts(&fs::read(format!("/proc/{pid}/mountinfo")).ok()?)
}

/// The same, by the content of the process's `mountinfo`.
pub fn alloc_in_mounts(mounts: &[u8]) -> Option<String> {
    String::from_utf8_lossy(mounts).lines().find_map(|line| {
        let mut fields = line.split(' ').skip(3);
        let (source, target) = (fields.next()?, fields.next()?);
        let (_, id) = source.strip_suffix("/alloc")?.rsplit_once('/')?;
        (target == "/alloc" && is_uuid(id)).then(|| id.to_owned())
    })
}

/// Whether the process is in our user namespace, or in one that root made, as for Docker's `userns-remap`.
fn has_roots_user_namespace(pid: u32) -> bool {
    let made_by_root = |namespace: File| {
        let mut owner = libc::uid_t::MAX;
        // SAFETY: the request writes one `uid_t` through the pointer, which leads to a live local.
        unsafe { libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_OWNER_UID, &raw mut owner) };
        owner == 0
    };
    inode(pid, "user") == inode(std::process::id(), "user")
        || File::open(format!("/proc/{pid}/ns/user")).is_ok_and(made_by_root)
}

fn describe(pid: u32, namespace: u64) -> Option<Task> {
    let sandbox = Sandbox::open(Path::new(&format!("/proc/{pid}/ns/net"))).ok()??;
    let addresses = sandbox.net.addresses(None).ok()?.into_iter().filter(|address| !address.is_link_local);
    let addresses: Vec<IpAddr> =
        addresses.map(|address| address.ip()).filter(|ip| !ip.is_loopback()).collect();
    let process = Process { pid, name: processes::name(pid)? };
    (sandbox.id.inode == namespace).then_some(Task {
        process,
        namespace,
        cookie: sandbox.id.cookie,
        addresses,
        shares_with_pause: false,
    })
}

fn inode(pid: u32, kind: &str) -> Option<u64> {
    Some(fs::metadata(format!("/proc/{pid}/ns/{kind}")).ok()?.ino())
}

fn environment(pid: u32) -> Option<Vec<u8>> {
    fs::read(format!("/proc/{pid}/environ")).ok()
}

fn status(pid: u32, field: &str) -> Option<String> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    String::from_utf8_lossy(&status).lines().find_map(|line| Some(line.strip_prefix(field)?.trim().into()))
}
