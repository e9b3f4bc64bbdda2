//! The daemon's socket, on which the plugin asks for what only the cluster can give. Each side
//! sends one line of JSON.

use crate::store::Store;
use nix::sys::socket::{getsockopt, sockopt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::fs;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

/// Nomad makes one CNI call at a time, so a longer wait would hold up the whole node.
const PATIENCE: Duration = Duration::from_secs(8);
const REQUEST_WAIT: Duration = Duration::from_secs(2);
const MAX_LINE: u64 = 256 << 10;
pub const UNKNOWN_REQUEST: &str =
    "the daemon does not know this request; restart it, so that it is of the plugin's release";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "ask", rename_all = "lowercase")]
pub enum Request {
    /// Join the pool, and have at least `count` blocks of it.
    /// If it turns out to be a LAN pool, the daemon saves its definition instead.
    Blocks { pool: String, count: usize },
    /// One of a LAN pool's own requests. The daemon has saved that pool's definition.
    Lan { pool: String, request: Value },
}

#[derive(Debug, Serialize, Deserialize)]
struct Answer {
    error: Option<String>,
    #[serde(default)]
    reply: Value,
}

fn send(mut stream: &UnixStream, value: &impl Serialize) -> io::Result<()> {
    stream.set_write_timeout(Some(REQUEST_WAIT))?;
    stream.write_all(format!("{}\n", serde_json::to_string(value)?).as_bytes())
}

fn receive<T: DeserializeOwned>(stream: &UnixStream, wait: Duration) -> io::Result<T> {
    stream.set_read_timeout(Some(wait))?;
    let mut line = Vec::new();
    BufReader::new(stream.take(MAX_LINE)).read_until(b'\n', &mut line)?;
    Ok(serde_json::from_slice(&line)?)
}

/// Sends `request` to the daemon and waits. `Err` gives the cause and the remedy.
pub fn ask(store: &Store, request: &Request) -> Result<(), String> {
    ask_within(store, request, PATIENCE)
}

/// Waits for no answer, and does not mind if there is no daemon.
pub fn tell(store: &Store, request: &Request) {
    drop(UnixStream::connect(store.daemon_socket()).and_then(|stream| send(&stream, request)));
}

/// As [`ask`], for a request that has a reply.
pub fn ask_within<T: DeserializeOwned>(
    store: &Store,
    request: &Request,
    patience: Duration,
) -> Result<T, String> {
    let exchange = || -> io::Result<Answer> {
        let stream = UnixStream::connect(store.daemon_socket())?;
        send(&stream, request)?;
        receive(&stream, patience)
    };
    let answer = exchange().map_err(|error| match error.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
            "the daemon is not running; start `allocnet daemon`".into()
        }
        ErrorKind::WouldBlock | ErrorKind::TimedOut => {
            format!(
                "the daemon gave no answer in {:.0} s; see that it reaches Nomad's servers",
                patience.as_secs_f64()
            )
        }
        _ => format!("the daemon gave no answer ({error}); see its log"),
    });
    let Answer { error, reply } = answer?;
    let garbled = |error| {
        format!("the daemon's answer is unknown ({error}); restart it, so that it is of the plugin's release")
    };
    error.map_or_else(|| serde_json::from_value(reply).map_err(garbled), Err)
}

/// The caller is the node's only daemon, so an existing socket was left by a daemon that died.
pub fn listen(store: &Store) -> io::Result<UnixListener> {
    let path = store.daemon_socket();
    drop(fs::remove_file(&path));
    let listener = UnixListener::bind(&path)?;
    fs::set_permissions(&path, fs::Permissions::from_mode(0o600))?;
    Ok(listener)
}

/// A plugin call that waits for its answer.
#[derive(Debug)]
pub struct Caller(UnixStream);

impl Caller {
    /// Returns `None`, after telling the caller why, if the caller is not root or its request is unknown.
    pub fn accept(listener: &UnixListener) -> io::Result<Option<(Self, Request)>> {
        let caller = Self(listener.accept()?.0);
        let is_root = getsockopt(&caller.0, sockopt::PeerCredentials)?.uid() == 0;
        let refusal = match is_root.then(|| receive(&caller.0, REQUEST_WAIT)) {
            Some(Ok(request)) => return Ok(Some((caller, request))),
            Some(Err(_)) => UNKNOWN_REQUEST,
            None => "the daemon answers only root",
        };
        caller.answer(Some(refusal.into()));
        Ok(None)
    }

    /// A failure to send is ignored, since the caller may have given up.
    pub fn answer(self, error: Option<String>) {
        drop(send(&self.0, &Answer { error, reply: Value::Null }));
    }

    pub fn reply(self, reply: crate::cluster::Result<impl Serialize>) {
        match reply {
            Ok(reply) => drop(send(&self.0, &Answer { error: None, reply: serde_json::json!(reply) })),
            Err(error) => self.answer(Some(error.to_string())),
        }
    }
}
