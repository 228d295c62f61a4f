//! A loopback HTTP server that gives its handler the raw socket, so that it can also misbehave.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use serde_json::Value;

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    /// The path with its query.
    pub target: String,
    /// Names are in lower case.
    pub headers: BTreeMap<String, String>,
    pub body: Vec<u8>,
}

impl Request {
    pub fn path(&self) -> &str {
        self.target.split('?').next().unwrap_or_default()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }
}

/// The answer to one request. Writes to a client that has left are ignored.
pub struct Response(pub TcpStream);

impl Response {
    pub fn send(&mut self, status: u16, headers: &[(&str, &str)], body: impl AsRef<[u8]>) {
        let body = body.as_ref();
        let head = head(status, headers, &format!("content-length: {}", body.len()));
        self.0.write_all(&[head.as_bytes(), body].concat()).ok();
    }

    pub fn json(&mut self, status: u16, body: &Value) {
        self.send(status, &[("content-type", "application/json")], body.to_string());
    }

    /// Begins an event stream, to be followed by [`Self::chunk`]s and [`Self::end`].
    pub fn begin_events(&mut self, headers: &[(&str, &str)]) {
        let head = head(200, headers, "content-type: text/event-stream\r\ntransfer-encoding: chunked");
        self.0.write_all(head.as_bytes()).ok();
    }

    /// Returns whether the client is still there.
    pub fn chunk(&mut self, data: &str) -> bool {
        self.0.write_all(format!("{:x}\r\n{data}\r\n", data.len()).as_bytes()).is_ok()
    }

    pub fn end(&mut self) {
        self.chunk("");
    }

    /// Drops the connection, as a crash would.
    pub fn cut(&mut self) {
        self.0.shutdown(Shutdown::Both).ok();
    }

    /// Blocks until the client closes the connection.
    pub fn hang(&mut self) {
        std::io::copy(&mut self.0, &mut std::io::sink()).ok();
    }
}

fn head(status: u16, headers: &[(&str, &str)], framing: &str) -> String {
    let headers: String = headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    format!("HTTP/1.1 {status} Status\r\n{headers}{framing}\r\n\r\n")
}

/// Serves on a free port until the process ends, a thread for each connection. Returns `http://127.0.0.1:PORT`.
pub fn serve(handler: impl Fn(Request, &mut Response) + Send + Sync + 'static) -> String {
    serve_on(TcpListener::bind("127.0.0.1:0").unwrap(), handler)
}

pub fn serve_on(listener: TcpListener, handler: impl Fn(Request, &mut Response) + Send + Sync + 'static) -> String {
    let origin = format!("http://{}", listener.local_addr().unwrap());
    let handler = Arc::new(handler);
    thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let handler = handler.clone();
            thread::spawn(move || {
                socket.set_nodelay(true).ok();
                let mut reader = BufReader::new(socket.try_clone().unwrap());
                let mut response = Response(socket);
                while let Some(request) = read_request(&mut reader) {
                    handler(request, &mut response);
                }
            });
        }
    });
    origin
}

fn read_request(reader: &mut BufReader<TcpStream>) -> Option<Request> {
    let mut lines = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let first = lines.next()?;
    let mut words = first.split(' ').map(str::to_owned);
    let headers: BTreeMap<_, _> = lines
        .filter_map(|line| line.split_once(':').map(|(name, value)| (name.to_lowercase(), value.trim().to_owned())))
        .collect();
    let mut body = vec![0; headers.get("content-length").and_then(|length| length.parse().ok()).unwrap_or(0)];
    reader.read_exact(&mut body).ok()?;
    Some(Request { method: words.next()?, target: words.next()?, headers, body })
}
