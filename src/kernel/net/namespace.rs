//! Network namespaces: a routing socket in one, and a sandbox held open by its path.

use crate::kernel::netlink::{Attributes, Channel};
use crate::kernel::{Result, Step, unless};
use crate::model::SandboxId;
use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::nsid::{NsidAttribute, NsidMessage};
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::errno::Errno;
use nix::sched::{CloneFlags, setns};
use nix::sys::prctl;
use nix::sys::statfs::{NSFS_MAGIC, statfs};
use std::ffi::CString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// A thread's name while it is in a sandbox, by which a search for processes there skips it.
pub const VISITOR: &str = "allocnet-visit";

/// The links, addresses and routes of one namespace.
#[derive(Debug)]
pub struct Net {
    pub(super) channel: Channel,
}

impl Net {
    /// The namespace of the calling thread.
    pub fn open() -> Result<Self> {
        let channel = Channel::open(NETLINK_ROUTE).and_then(|channel| {
            // Makes dumps honour their filters.
            channel.socket().set_netlink_get_strict_chk(true).map(|()| channel)
        });
        Ok(Self { channel: channel.step(|| "open a netlink socket".into())? })
    }

    /// The number by which this namespace knows `sandbox`, if a link joins them.
    pub fn id_of(&self, sandbox: &Sandbox) -> Result<Option<i32>> {
        const NETNSA_NSID: u16 = 1;
        /// The length of `struct rtgenmsg`, with its padding.
        const HEADER: usize = 4;
        let mut request = NsidMessage::default();
        request.attributes.push(NsidAttribute::Fd(sandbox.file.as_raw_fd().cast_unsigned()));
        let reply =
            self.channel.get(RouteNetlinkMessage::GetNsId(request)).step(|| "look up a namespace".into())?;
        Ok(Attributes::after(HEADER, &reply).array(NETNSA_NSID).map(i32::from_ne_bytes).filter(|id| *id >= 0))
    }
}

/// An open network namespace. It stays alive for as long as this value does.
#[derive(Debug)]
pub struct Sandbox {
    pub(super) file: File,
    pub net: Net,
    pub id: SandboxId,
}

impl Sandbox {
    /// Whether some namespace is mounted at `path`, whose file can outlast the mount.
    /// It costs one system call.
    pub fn is_mounted_at(path: &Path) -> bool {
        statfs(path).is_ok_and(|filesystem| filesystem.filesystem_type() == NSFS_MAGIC)
    }

    /// Nothing if `path` leads to no network namespace.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        match Self::open_at(path) {
            // The path of a thread that is reaped in the middle of the call gives "permission denied".
            Err(error)
                if error.is(Errno::EACCES) && matches!(path.with_file_name("").try_exists(), Ok(false)) =>
            {
                Ok(None)
            }
            opened => opened,
        }
    }

    fn open_at(path: &Path) -> Result<Option<Self>> {
        let describe = || format!("open the network namespace {path:?}");
        let absent = [Errno::ENOENT, Errno::ENOTDIR, Errno::ESRCH, Errno::ENAMETOOLONG];
        // Checked before opening, which could block on a pipe or wake a device.
        let filesystem = unless(&absent, statfs(path).map_err(io::Error::from)).step(describe)?;
        if filesystem.is_none_or(|filesystem| filesystem.filesystem_type() != NSFS_MAGIC) {
            return Ok(None);
        }
        let Some(file) = unless(&absent, File::open(path)).step(describe)? else { return Ok(None) };
        let connect = || Net::open().and_then(|net| Ok((net.own_cookie()?, net)));
        let visited = unless(&[Errno::EINVAL], visit(&file, connect)).step(describe)?;
        let Some((cookie, net)) = visited.transpose()? else { return Ok(None) };
        let path = std::path::absolute(path).step(describe)?;
        let folder = path.parent().and_then(|folder| folder.metadata().ok());
        let id = SandboxId {
            cookie,
            inode: file.metadata().step(describe)?.ino(),
            folder: folder.map(|folder| (folder.dev(), folder.ino())),
            path,
        };
        Ok(Some(Self { file, net, id }))
    }

    /// Runs `work` inside the namespace, which is the only way to reach its sysctls.
    pub fn run<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        visit(&self.file, work).step(|| format!("enter the network namespace {:?}", self.id.path))?
    }
}

/// Takes the calling thread into `namespace` for `work`, and out again. Starting a thread for the
/// visit would make each call of the plugin a tenth slower.
fn visit<T>(namespace: &File, work: impl FnOnce() -> T) -> io::Result<T> {
    let (home, name) = (File::open("/proc/thread-self/ns/net")?, prctl::get_name()?);
    prctl::set_name(&CString::new(VISITOR)?)?;
    let outcome = setns(namespace, CloneFlags::CLONE_NEWNET).map(|()| work());
    if outcome.is_ok()
        && let Err(error) = setns(&home, CloneFlags::CLONE_NEWNET)
    {
        // Going on would take the sandbox for the host. Every operation survives a kill.
        drop(writeln!(io::stderr(), "allocnet: cannot return to the host's network namespace: {error}"));
        std::process::exit(1);
    }
    prctl::set_name(&name)?;
    Ok(outcome?)
}
