//! `/metrics` and `/health`. A client gets bounded time, memory and threads.

use super::board::Board;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

const MAX_CLIENTS: usize = 16;
const MAX_REQUEST: usize = 8 << 10;
const TIME_LIMIT: Duration = Duration::from_secs(2);
/// After a failed accept, as when file descriptors have run out.
const PAUSE: Duration = Duration::from_millis(100);

pub fn serve(listener: &TcpListener, board: &Arc<Board>) -> ! {
    let clients = Arc::new(());
    loop {
        if Arc::strong_count(&clients) <= MAX_CLIENTS
            && let Ok((stream, _)) = listener.accept()
        {
            let (board, seat) = (board.clone(), clients.clone());
            drop(std::thread::Builder::new().spawn(move || drop((answer(stream, &board), seat))));
        } else {
            std::thread::sleep(PAUSE);
        }
    }
}

/// The method and the path, or nothing if this is no HTTP request within the limit.
fn read_request(stream: &mut TcpStream) -> io::Result<Option<(String, String)>> {
    let (deadline, mut bytes, mut length) = (Instant::now() + TIME_LIMIT, vec![0; MAX_REQUEST], 0);
    loop {
        // A time limit of zero is an error, which ends the exchange.
        stream.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        let read = stream.read(&mut bytes[length..])?;
        length += read;
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&bytes[..length]) {
            Ok(httparse::Status::Complete(_)) => {
                let path = request.path.and_then(|target| target.split('?').next());
                return Ok(request.method.map(String::from).zip(path.map(String::from)));
            }
            Ok(httparse::Status::Partial) if read > 0 => {}
            _ => return Ok(None),
        }
    }
}

fn answer(mut stream: TcpStream, board: &Board) -> io::Result<()> {
    let request = read_request(&mut stream)?;
    let request = request.as_ref().map(|(method, path)| (method.as_str(), path.as_str()));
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
    stream.set_write_timeout(Some(TIME_LIMIT))?;
    stream.write_all((if let Some(("HEAD", _)) = request { head } else { head + &body }).as_bytes())
}
