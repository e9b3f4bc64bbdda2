//! What only the virtual machine's kernel is sure to have. `tests/vm/run` runs this inside it.

#[path = "../support/mod.rs"]
mod support;

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, OwnedFd};

use nix::sys::socket::{
    AddressFamily, Backlog, SockFlag, SockProtocol, SockType, SockaddrStorage, bind, connect, listen, socket,
};
use support::{HOST_V4, HOST_V6, Netns, Network, Node, PATIENCE, Role, mapping};

/// A one-to-one SCTP socket, which reads and writes as a TCP socket does.
fn sctp_socket(netns: &Netns, like: SocketAddr) -> OwnedFd {
    let family = match like {
        SocketAddr::V4(_) => AddressFamily::Inet,
        SocketAddr::V6(_) => AddressFamily::Inet6,
    };
    let flags = SockFlag::SOCK_CLOEXEC;
    netns.enter(|| socket(family, SockType::Stream, flags, SockProtocol::Sctp)).expect("the kernel has SCTP")
}

#[test]
fn an_sctp_association_reaches_a_mapped_port() {
    let node = Node::boot();
    let network = Network::nomad(Role::Native).dual_stack();
    let sandbox = node.sandbox().with_ports([mapping("sctp", 8080, 80)]);
    let added = node.add(&network, &sandbox);

    for (host, inner) in [(HOST_V4, added.ipv4()), (HOST_V6, added.ipv6())] {
        let (public, private) = (SocketAddr::new(host, 8080), SocketAddr::new(inner, 80));
        let server = sctp_socket(&node.inside(&sandbox), private);
        bind(server.as_raw_fd(), &SockaddrStorage::from(private)).unwrap();
        listen(&server, Backlog::MAXCONN).unwrap();
        let client = sctp_socket(&node.outside(), public);
        connect(client.as_raw_fd(), &SockaddrStorage::from(public)).unwrap();

        let (mut accepted, _) = TcpListener::from(server).accept().unwrap();
        accepted.write_all(b"hello").unwrap();
        let (mut client, mut greeting) = (TcpStream::from(client), [0; 5]);
        client.set_read_timeout(Some(PATIENCE)).unwrap();
        client.read_exact(&mut greeting).unwrap();
        assert_eq!(&greeting, b"hello");
    }
}
