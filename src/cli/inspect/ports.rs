//! Host ports, short enough for a table's cell.

use crate::model::{Protocol, Socket};
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

const SHOWN: usize = 6;

/// Each socket comes with the text that follows it. Nomad maps every port as both TCP and UDP, and
/// such a pair is shown once, with no protocol.
pub fn summary(ports: impl IntoIterator<Item = (Socket, String)>, in_full: bool) -> String {
    let mut protocols: BTreeMap<_, BTreeSet<Protocol>> = BTreeMap::new();
    for (socket, suffix) in ports {
        let address = Some(socket.host_ip).filter(|address| !address.is_unspecified());
        protocols.entry((socket.host_port, address, suffix)).or_default().insert(socket.protocol);
    }
    let mut texts: Vec<String> = Vec::new();
    for ((port, address, suffix), protocols) in protocols {
        let host = address.map_or(port.to_string(), |address| SocketAddr::new(address, port).to_string());
        let names: String = match protocols.iter().eq(&[Protocol::Tcp, Protocol::Udp]) {
            true => String::new(),
            false => protocols.iter().map(|protocol| format!("/{}", protocol.name())).collect(),
        };
        texts.push(format!("{host}{names}{suffix}"));
    }
    if !in_full && texts.len() > SHOWN {
        let more = texts.drain(SHOWN..).count();
        texts.push(format!("+{more}"));
    }
    texts.join(",")
}
