//! The loopback listener that the browser comes back to.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use futures::StreamExt;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use url::Url;

use crate::Failure;

const DEFAULT_URI: &str = "http://localhost:7777/oauth/callback";
const DEFAULT_PORT: u16 = 7777;

pub struct Callback {
    pub uri: String,
    /// Why nothing listens, if so.
    pub note: Option<String>,
    listeners: Vec<TcpListener>,
}

/// The query of an authorization response.
pub struct Parameters(Vec<(String, String)>);

/// The browser, waiting to be told how it went.
pub struct Page(TcpStream);

impl Callback {
    /// `may_move` says that the client is yet to be registered, so that any port will do if the default is taken.
    pub async fn bind(configured: Option<&str>, may_move: bool) -> Result<Self, Failure> {
        let uri = configured.unwrap_or(DEFAULT_URI);
        let mut parsed = Url::parse(uri).map_err(|_| Failure::new("`oauth.redirectUri` is not a URL"))?;
        let is_direct = parsed.scheme() == "http" && qwen_platform::http::is_loopback(&parsed);
        let wanted = parsed.port_or_known_default().filter(|_| is_direct).unwrap_or(DEFAULT_PORT);
        let mut bound = listen(wanted).await;
        if bound.is_err() && configured.is_none() && may_move {
            bound = listen(0).await;
        }
        Ok(match bound {
            Ok((port, listeners)) if port == wanted => Self { uri: uri.into(), note: None, listeners },
            Ok((port, listeners)) => {
                parsed.set_port(Some(port)).ok();
                Self { uri: parsed.into(), note: None, listeners }
            }
            Err(error) => {
                let why = if error.kind() == std::io::ErrorKind::AddrInUse {
                    "is taken".into()
                } else {
                    format!("cannot be used ({error})")
                };
                let note = format!(
                    "Port {wanted} {why}, so the browser cannot come back by itself. Paste the address that it ends on."
                );
                Self { uri: uri.into(), note: Some(note), listeners: Vec::new() }
            }
        })
    }

    /// Waits for the request that carries `state`. Any other is turned away, and ends nothing.
    pub async fn wait(&self, state: &str) -> (Parameters, Page) {
        let sockets = self.listeners.iter().map(|listener| {
            futures::stream::poll_fn(|waker| listener.poll_accept(waker).map(|accepted| Some(accepted.ok()?.0)))
        });
        // Browsers open spare connections and send nothing on them.
        let read = |socket| timeout(Duration::from_secs(30), read_request(socket));
        let mut requests = futures::stream::select_all(sockets).map(read).buffer_unordered(64);
        while let Some(request) = requests.next().await {
            match request.ok().flatten() {
                Some((parameters, page)) if parameters.get("state") == Some(state) => return (parameters, page),
                Some((_, page)) => {
                    page.send(
                        "400 Bad Request",
                        "Not this login",
                        "This address is not from the login that is under way.",
                    )
                    .await
                }
                None => {}
            }
        }
        std::future::pending().await
    }
}

/// On both families, because browsers differ in what `localhost` means.
async fn listen(port: u16) -> std::io::Result<(u16, Vec<TcpListener>)> {
    let v4 = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
    let bound = v4.local_addr()?.port();
    match TcpListener::bind((Ipv6Addr::LOCALHOST, bound)).await {
        Err(error) if error.kind() == std::io::ErrorKind::AddrInUse && port != 0 => Err(error),
        v6 => Ok((bound, std::iter::once(v4).chain(v6).collect())),
    }
}

async fn read_request(mut socket: TcpStream) -> Option<(Parameters, Page)> {
    let mut lines = BufReader::new((&mut socket).take(256 << 10)).lines();
    let first = lines.next_line().await.ok()??;
    // Closing with headers unread would reset the connection, and the page would not show.
    while !lines.next_line().await.ok()??.is_empty() {}
    Some((Parameters::of(first.split(' ').nth(1)?), Page(socket)))
}

impl Parameters {
    pub fn of(address: &str) -> Self {
        let address = address.split('#').next().unwrap_or_default();
        let query = address.split_once('?').map_or(address, |(_, query)| query);
        Self(url::form_urlencoded::parse(query.as_bytes()).into_owned().collect())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }
}

impl Page {
    pub async fn show(self, succeeded: bool) {
        match succeeded {
            true => {
                self.send("200 OK", "You are logged in", "You can close this tab and go back to the terminal.").await
            }
            false => self.send("200 OK", "The login failed", "The terminal says why.").await,
        }
    }

    /// The page holds only our own words, so nothing in it needs escaping.
    async fn send(mut self, status: &str, title: &'static str, text: &'static str) {
        let body = format!(
            "<!doctype html><html lang=en><meta charset=utf-8><meta name=color-scheme content=\"light dark\">\
             <link rel=icon href=data:,><title>{title}</title>\
             <body style=\"font:1.1rem system-ui;margin:20vh 2rem;text-align:center\"><h1>{title}</h1><p>{text}</p>"
        );
        let head = "content-type: text/html; charset=utf-8\r\ncache-control: no-store\r\nconnection: close";
        let response = format!("HTTP/1.1 {status}\r\n{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        self.0.write_all(response.as_bytes()).await.ok();
    }
}
