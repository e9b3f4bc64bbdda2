//! `/metrics` and `/health`. One thread serves all clients and waits for none of them.

use super::board::Board;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

/// A further client replaces the oldest, so that idle connections cannot shut anybody out.
const MAX_CLIENTS: usize = 64;
const MAX_REQUEST: usize = 8 << 10;
const TIME_LIMIT: Duration = Duration::from_secs(30);
/// After a failed accept, as when file descriptors have run out.
const PAUSE: Duration = Duration::from_millis(100);

struct Client {
    stream: TcpStream,
    deadline: Instant,
    request: Vec<u8>,
    /// What is still to be sent, once the request is complete.
    response: Option<VecDeque<u8>>,
}

pub fn serve(listener: &TcpListener, board: &Board) -> ! {
    let mut clients = VecDeque::new();
    loop {
        if serve_next(listener, &mut clients, board).is_err_and(|error| error.kind() != ErrorKind::WouldBlock)
        {
            std::thread::sleep(PAUSE);
        }
    }
}

/// Waits until something can be done, and does it. `clients` are in the order of their arrival.
fn serve_next(listener: &TcpListener, clients: &mut VecDeque<Client>, board: &Board) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let mut waits: Vec<PollFd> = clients.iter().map(Client::wait).collect();
    waits.push(PollFd::new(listener.as_fd(), PollFlags::POLLIN));
    let left = clients.front().map(|oldest| oldest.deadline.saturating_duration_since(Instant::now()));
    poll(&mut waits, left.and_then(|left| left.try_into().ok()).unwrap_or(PollTimeout::NONE))?;

    let goes_on = |client: &mut Client| {
        client.deadline > Instant::now()
            && client.advance(board).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    };
    clients.retain_mut(goes_on);

    let (stream, _) = listener.accept()?;
    stream.set_nonblocking(true)?;
    if clients.len() == MAX_CLIENTS {
        clients.pop_front();
    }
    let deadline = Instant::now() + TIME_LIMIT;
    clients.push_back(Client { stream, deadline, request: Vec::new(), response: None });
    Ok(())
}

impl Client {
    fn wait(&self) -> PollFd<'_> {
        let events = if self.response.is_some() { PollFlags::POLLOUT } else { PollFlags::POLLIN };
        PollFd::new(self.stream.as_fd(), events)
    }

    /// Takes the exchange to its end, or fails with `WouldBlock` where it is to be resumed.
    fn advance(&mut self, board: &Board) -> io::Result<()> {
        if self.response.is_none() {
            let request = self.read_request()?;
            let request = request.as_ref().map(|(method, path)| (method.as_str(), path.as_str()));
            self.response = Some(respond(request, board).into_bytes().into());
        }
        while let Some(rest) = self.response.as_mut().filter(|rest| !rest.is_empty()) {
            let sent = self.stream.write(rest.make_contiguous())?;
            rest.drain(..sent);
        }
        Ok(())
    }

    /// The method and the path, or nothing if this is no HTTP request within the limit.
    fn read_request(&mut self) -> io::Result<Option<(String, String)>> {
        let mut buffer = [0; MAX_REQUEST];
        loop {
            let read = self.stream.read(&mut buffer[self.request.len()..])?;
            self.request.extend(&buffer[self.request.len()..][..read]);
            let mut headers = [httparse::EMPTY_HEADER; 64];
            let mut request = httparse::Request::new(&mut headers);
            match request.parse(&self.request) {
                Ok(httparse::Status::Complete(_)) => {
                    let path = request.path.and_then(|target| target.split('?').next());
                    return Ok(request.method.map(String::from).zip(path.map(String::from)));
                }
                Ok(httparse::Status::Partial) if read > 0 && self.request.len() < MAX_REQUEST => {}
                _ => return Ok(None),
            }
        }
    }
}

fn respond(request: Option<(&str, &str)>, board: &Board) -> String {
    let (status, body) = match request {
        Some(("GET" | "HEAD", "/metrics")) => ("200 OK", board.state().metrics.render()),
        Some(("GET" | "HEAD", "/health")) if board.is_healthy() => ("200 OK", "ok\n".into()),
        Some(("GET" | "HEAD", "/health")) => {
            ("503 Service Unavailable", "no recent pass without errors\n".into())
        }
        Some(_) => ("404 Not Found", "GET /metrics or /health\n".into()),
        None => ("400 Bad Request", "no HTTP request of at most 8 KiB\n".into()),
    };
    let (kind, length) = ("text/plain; version=0.0.4; charset=utf-8", body.len());
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n"
    );
    if let Some(("HEAD", _)) = request { head } else { head + &body }
}
