//! An OAuth issuer that stands in front of a mock. It rotates refresh tokens, and ends a login that reuses one.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::sync::{Arc, Mutex, MutexGuard};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use url::Url;

use super::Front;
use crate::http::{Request, Response};

type Form = BTreeMap<String, String>;

#[derive(Clone, Default)]
pub struct Issuer(Arc<Mutex<State>>);

#[derive(Default)]
pub struct State {
    /// Laid over the issuer's metadata, the server's metadata and each token response. Null removes a key.
    pub metadata: Value,
    pub resource: Value,
    pub token: Value,
    /// A status and body for the token endpoint to answer with.
    pub outage: Option<(u16, Value)>,
    /// A scope without which `tools/call` gets a 403.
    pub call_scope: Option<String>,
    pub access_token: Option<String>,
    pub refresh_token: Option<String>,
    pub scope: String,
    pub registrations: Vec<Value>,
    pub authorizations: Vec<Form>,
    pub grants: Vec<Form>,
}

impl Issuer {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub fn grants(&self, kind: &str) -> Vec<Form> {
        self.state().grants.iter().filter(|grant| grant["grant_type"] == kind).cloned().collect()
    }

    pub fn front(&self) -> impl Front + use<> {
        let issuer = self.clone();
        move |request: &mut Request, response: &mut Response| issuer.state().handle(request, response)
    }
}

impl State {
    fn handle(&mut self, request: &Request, response: &mut Response) -> bool {
        let origin = format!("http://{}", request.header("host").unwrap());
        let query = parse(request.target.split_once('?').unwrap_or_default().1.as_bytes());
        match request.path() {
            "/.well-known/oauth-protected-resource" => {
                response.json(
                    200,
                    &overlay(json!({ "resource": origin, "authorization_servers": [origin] }), &self.resource),
                );
            }
            "/.well-known/oauth-authorization-server" => {
                let metadata = json!({
                    "issuer": origin,
                    "authorization_endpoint": format!("{origin}/authorize"),
                    "token_endpoint": format!("{origin}/token"),
                    "registration_endpoint": format!("{origin}/register"),
                    "token_endpoint_auth_methods_supported": ["none", "client_secret_post"],
                });
                response.json(200, &overlay(metadata, &self.metadata));
            }
            path if path.contains("/.well-known/") => response.send(404, &[], ""),
            "/register" => {
                self.registrations.push(request.json());
                response.json(201, &json!({ "client_id": "registered-client" }));
            }
            "/authorize" => {
                let back =
                    format!("{}?code={}&state={}", query["redirect_uri"], self.authorizations.len(), query["state"]);
                self.authorizations.push(query);
                response.send(302, &[("location", &back)], "");
            }
            "/token" => {
                let (status, body) = self.grant(parse(&request.body));
                response.json(status, &body);
            }
            _ => return self.guard(request, response, &origin),
        }
        true
    }

    fn grant(&mut self, form: Form) -> (u16, Value) {
        self.grants.push(form.clone());
        if let Some(outage) = self.outage.clone() {
            return outage;
        }
        let is_valid = match form["grant_type"].as_str() {
            "authorization_code" => {
                let asked = &self.authorizations[form["code"].parse::<usize>().unwrap()];
                self.scope = asked.get("scope").cloned().unwrap_or_default();
                asked["code_challenge"] == BASE64_URL_SAFE_NO_PAD.encode(Sha256::digest(&form["code_verifier"]))
                    && asked["redirect_uri"] == form["redirect_uri"]
            }
            "refresh_token" => self.refresh_token.as_ref() == form.get("refresh_token"),
            _ => form.contains_key("client_secret") || form.contains_key("client_assertion"),
        };
        let fresh = |kind: &str| is_valid.then(|| format!("secret-{kind}-{}", self.grants.len()));
        (self.access_token, self.refresh_token) = (fresh("access"), fresh("refresh"));
        let token = json!({ "token_type": "Bearer", "access_token": self.access_token, "refresh_token": self.refresh_token, "expires_in": 3600 });
        if is_valid { (200, overlay(token, &self.token)) } else { (400, json!({ "error": "invalid_grant" })) }
    }

    fn guard(&self, request: &Request, response: &mut Response, origin: &str) -> bool {
        let lacking = self
            .call_scope
            .as_ref()
            .filter(|scope| request.json()["method"] == "tools/call" && !self.scope.contains(*scope));
        let bearer = request.header("authorization").and_then(|header| header.strip_prefix("Bearer "));
        let (status, challenge) = match lacking {
            _ if bearer.is_none() || bearer != self.access_token.as_deref() => {
                (401, format!("Bearer resource_metadata=\"{origin}/.well-known/oauth-protected-resource\""))
            }
            Some(scope) => (403, format!("Bearer error=\"insufficient_scope\", scope=\"{scope}\"")),
            None => return false,
        };
        // Careless servers repeat what they were sent.
        let body = bearer.map(|bearer| format!("refused {bearer}")).unwrap_or_default();
        response.send(status, &[("www-authenticate", &challenge)], body);
        true
    }
}

fn parse(form: &[u8]) -> Form {
    url::form_urlencoded::parse(form).into_owned().collect()
}

fn overlay(mut base: Value, over: &Value) -> Value {
    let fields = base.as_object_mut().unwrap();
    fields.extend(over.as_object().cloned().unwrap_or_default());
    fields.retain(|_, value| !value.is_null());
    base
}

/// Does what a browser does with a loopback `url`, for at most `hops` requests. Gives the next address, or the last page.
pub fn follow_redirects(url: &str, hops: usize) -> String {
    let parsed = Url::parse(url).unwrap();
    let (host, port) = (parsed.host_str().unwrap(), parsed.port().unwrap());
    assert!(["localhost", "127.0.0.1"].contains(&host), "{url} is not on loopback");
    let mut socket = std::net::TcpStream::connect(("127.0.0.1", port)).unwrap();
    let target = &parsed[url::Position::BeforePath..];
    write!(socket, "GET {target} HTTP/1.1\r\nhost: {host}:{port}\r\nconnection: close\r\n\r\n").unwrap();
    let mut reply = Vec::new();
    let mut byte = [0];
    while !reply.ends_with(b"\r\n\r\n") && socket.read(&mut byte).unwrap() == 1 {
        reply.extend(byte);
    }
    let head = String::from_utf8(reply).unwrap();
    let header = |name: &str| {
        head.lines().filter_map(|line| line.split_once(": ")).find(|(key, _)| key.eq_ignore_ascii_case(name))
    };
    match header("location").map(|(_, next)| parsed.join(next).unwrap()) {
        Some(next) if hops > 1 => follow_redirects(next.as_str(), hops - 1),
        Some(next) => next.into(),
        None => {
            let mut page = head.clone();
            let length = header("content-length").map_or(0, |(_, length)| length.parse().unwrap());
            socket.take(length).read_to_string(&mut page).unwrap();
            page
        }
    }
}

/// Makes the tests that need port 7777 take turns, in whichever process they run.
pub fn lock_default_callback_port() -> std::fs::File {
    let file = std::fs::File::create(std::env::temp_dir().join("qwen-rs-tests-port-7777.lock")).unwrap();
    file.lock().unwrap();
    file
}
