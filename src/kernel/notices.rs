//! Whether the kernel has announced a change to links, addresses or nftables.

use super::netlink::Channel;
use super::{Result, Step, nft};
use netlink_sys::protocols::{NETLINK_NETFILTER, NETLINK_ROUTE};
use nix::libc;
use std::io;

#[derive(Debug)]
pub struct Notices([Channel; 2]);

impl Notices {
    pub fn subscribe() -> Result<Self> {
        let routing =
            (libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR).cast_unsigned();
        let subscribe = || -> io::Result<Self> {
            let nftables = Channel::subscribe(NETLINK_NETFILTER, nft::NOTICES)?;
            Ok(Self([Channel::subscribe(NETLINK_ROUTE, routing)?, nftables]))
        };
        subscribe().step(|| "subscribe to the kernel's notices".into())
    }

    /// Whether a notice has come since the subscription. Lost notices count too.
    pub fn any(&self) -> bool {
        let is_silent = |channel: &Channel| {
            let peeked = channel.receive(libc::MSG_DONTWAIT | libc::MSG_PEEK, |_| {});
            peeked.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
        };
        !self.0.iter().all(is_silent)
    }
}
