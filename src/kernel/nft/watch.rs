//! The kernel's notices of nftables transactions.

use super::HEADER;
use super::uapi::{NFTA_GEN_PROC_NAME, NFTA_TABLE_NAME};
use crate::kernel::netlink::{Attributes, Channel};
use crate::kernel::{Result, Step, unless};
use netlink_sys::protocols::NETLINK_NETFILTER;
use nix::errno::Errno;
use nix::libc;
use std::io;

/// The multicast group of these notices.
pub const NOTICES: u32 = 1 << (libc::NFNLGRP_NFTABLES - 1);
/// The notice that closes each transaction.
const NEW_GENERATION: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_NEWGEN) as u16;

#[derive(Debug)]
pub struct Watch {
    channel: Channel,
    tables: &'static [&'static str],
    own_names: Vec<String>,
    /// The transaction whose notices are arriving has touched one of the tables.
    touched: bool,
}

impl Watch {
    /// Watches the tables of these names, in any family, for changes by any process whose name is not
    /// among `own_names`.
    pub fn open(tables: &'static [&'static str], own_names: Vec<String>) -> Result<Self> {
        Ok(Self {
            channel: Channel::subscribe(NETLINK_NETFILTER, NOTICES)
                .step(|| "subscribe to nftables events".into())?,
            tables,
            own_names,
            touched: false,
        })
    }

    /// Blocks until there has been such a change, or notices were lost.
    pub fn wait(&mut self) -> Result<()> {
        while !self.read(0).step(|| "read nftables events".into())? {}
        Ok(())
    }

    /// Drops the notices so far. After an overflow the kernel sends no more until they are read.
    pub fn skip_waiting(&mut self) {
        while self.read(libc::MSG_DONTWAIT).is_ok() {}
    }

    fn read(&mut self, flags: i32) -> io::Result<bool> {
        let mut changed = false;
        let received = self.channel.receive(flags, |notice| {
            let attributes = Attributes::after(HEADER, notice.payload());
            if notice.message_type() == NEW_GENERATION {
                let own =
                    attributes.text(NFTA_GEN_PROC_NAME).is_some_and(|name| self.own_names.contains(&name));
                changed |= std::mem::take(&mut self.touched) && !own;
            } else {
                // The notices of chains, rules, sets and elements name their table under the same number.
                self.touched |=
                    attributes.text(NFTA_TABLE_NAME).is_some_and(|name| self.tables.contains(&name.as_str()));
            }
        });
        Ok(unless(&[Errno::ENOBUFS], received)?.is_none() || changed)
    }
}
