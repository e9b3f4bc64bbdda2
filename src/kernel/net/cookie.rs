//! A number that tells a network namespace from every other of this boot. The namespace's inode
//! number does not: a new namespace gets the number of the last namespace to die.

use crate::kernel::{Net, Result, Step, release};
use crate::plan::doctor::host::old_kernel;
use nix::errno::Errno;
use nix::libc;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

/// The kernel's list can skip a socket while others are closed.
const MAX_READS: usize = 10;

impl Net {
    /// The namespace's cookie. The calling thread must be in the namespace.
    pub(in crate::kernel) fn own_cookie(&self) -> Result<u64> {
        let cookie = match self.socket_option() {
            Err(Errno::ENOPROTOOPT) => match old_kernel(&release()?) {
                Some(why) => Err(io::Error::other(why)),
                None => stand_in(),
            },
            answer => answer.map_err(Into::into),
        };
        cookie.step(|| "read the network namespace's cookie".into())
    }

    fn socket_option(&self) -> nix::Result<u64> {
        let (mut cookie, mut length) = (0u64, size_of::<u64>() as libc::socklen_t);
        let socket = self.channel.socket().as_raw_fd();
        // SAFETY: both pointers lead to live locals, and `length` is the size of `cookie`.
        let status = unsafe {
            libc::getsockopt(
                socket,
                libc::SOL_SOCKET,
                libc::SO_NETNS_COOKIE,
                (&raw mut cookie).cast(),
                &raw mut length,
            )
        };
        Errno::result(status).map(|_| cookie)
    }
}

/// The cookie before Linux 5.14: the namespace's inode number, which no other live namespace has,
/// and the inode number of the kernel's own routing socket in it. The socket is born and dies with the
/// namespace, and its number comes from a counter of 32 bits. So a live namespace's cookie never changes,
/// and a dead namespace's cookie is seen again only if both numbers are reused together.
fn stand_in() -> io::Result<u64> {
    let namespace = fs::metadata("/proc/thread-self/ns/net")?.ino();
    for _ in 0..MAX_READS {
        // The routing sockets come first, and a short read spares the kernel the rest of its list.
        let sockets = BufReader::with_capacity(256, File::open("/proc/thread-self/net/netlink")?);
        for line in sockets.lines() {
            if let Some(socket) = kernels_routing_socket(&line?) {
                return Ok(namespace << 32 | u64::from(socket));
            }
        }
    }
    Err(io::Error::other("/proc/net/netlink does not list the kernel's routing socket"))
}

/// The inode number in a line of /proc/net/netlink whose protocol is `NETLINK_ROUTE` and whose port
/// is 0, which only the kernel can bind.
fn kernels_routing_socket(line: &str) -> Option<u32> {
    match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, "0", "0", _, _, _, _, _, _, inode, ..] => inode.parse().ok(),
        _ => None,
    }
}
