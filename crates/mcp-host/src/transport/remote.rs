//! What both HTTP transports share: requests with credentials, and reading what comes back.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::BoxStream;
use qwen_platform::{http, text};
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderValue, LOCATION};
use reqwest::{Method, Response, StatusCode};
use sse_stream::{Sse, SseByteStream};
use url::Url;

use crate::auth::{Auth, Challenge};
use crate::context::Context;
use crate::error::{Fault, INTERNAL_ERROR, INVALID_PARAMS, METHOD_NOT_FOUND, RpcError};
use crate::inbox::{Inbox, MAX_MESSAGE, too_large};
use crate::{Failure, Transport};

pub struct Remote {
    pub url: Url,
    pub auth: Arc<Auth>,
    pub context: Arc<Context>,
}

impl Remote {
    pub fn new(context: &Arc<Context>) -> Result<Self, Failure> {
        let url = http::web_url(context.launch.entry.address().unwrap_or_default().trim());
        let url = url.ok_or_else(|| Failure::new("its URL is not valid").hint("write it as https://host/path"))?;
        context.log.hide(|secrets| {
            secrets.add(url.password().unwrap_or_default(), "[password]");
            let secret = url.query_pairs().filter(|(name, _)| text::looks_secret(name));
            secret.for_each(|(name, value)| secrets.add(&value, &format!("[{name}]")));
        });
        Ok(Self { auth: Arc::new(Auth::new(context.clone(), url.clone())), url, context: context.clone() })
    }

    /// Renews the credentials once if they are refused. `url` must be of the server's origin.
    pub async fn send(
        &self,
        transport: Transport,
        (method, url): (Method, &Url),
        headers: HeaderMap,
        body: Option<Bytes>,
    ) -> Result<Response, Fault> {
        let options = self.context.options();
        let client = options.http.client(url).await.map_err(|error| Fault::unsent(error.to_string()))?;
        // Ending a session is not worth a wait for new credentials.
        let mut may_renew = method != Method::DELETE;
        loop {
            let credentials = if may_renew { Box::pin(self.auth.credentials()).await } else { self.auth.current() };
            let mut url = url.clone();
            if let (Transport::Sse, Some(name), Some(token)) =
                (transport, &self.context.launch.entry.oauth.token_param_name, credentials.access_token())
            {
                url.query_pairs_mut().append_pair(name, token);
            }
            let mut all_headers = credentials.headers.clone();
            all_headers.extend(headers.clone());
            let mut request = client.request(method.clone(), url);
            if let Some(body) = &body {
                all_headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
                request = request.body(body.clone());
            }
            let response = request.headers(all_headers).send().await.map_err(|error| self.explain(&error))?;
            let Some(challenge) = Challenge::of(&response, credentials.serial) else { return Ok(response) };
            if !std::mem::take(&mut may_renew) || !Box::pin(self.auth.renew(&challenge)).await? {
                let said = self.body_text(response).await;
                return Err(self.auth.refusal(challenge, &self.context.log.excerpt(&said)));
            }
        }
    }

    fn explain(&self, error: &reqwest::Error) -> Fault {
        let cause = http::explain(error);
        if !error.is_connect() && !error.is_builder() && !error.is_redirect() {
            return Fault::lost(format!("the connection broke: {cause}"));
        }
        let failure = Failure::new(format!("cannot connect: {cause}"));
        Fault::Unsent(if cause.contains("certificate") {
            failure
        } else if self.context.options().http.may_use_proxy(&self.url) {
            failure.hint("a proxy is set; check it, or name this host in NO_PROXY")
        } else if cause.contains("corrupt message") {
            failure.hint("it does not speak TLS; try http:// in place of https://")
        } else {
            failure.hint("check the URL, and that the server is running")
        })
    }

    async fn body_text(&self, response: Response) -> String {
        let is_page = has_type(&response, "text/html");
        let body = tokio::time::timeout(std::time::Duration::from_secs(2), read_body(response, 1 << 20)).await;
        let body = body.ok().and_then(Result::ok).filter(|_| !is_page).unwrap_or_default();
        text::decode(&body).into_owned()
    }

    /// What a response that is no success means.
    pub async fn rejection(&self, response: Response) -> Fault {
        let status = response.status();
        let moved = response.headers().get(LOCATION).and_then(|to| response.url().join(to.to_str().ok()?).ok());
        let body = self.body_text(response).await;
        let mut json = serde_json::from_str::<serde_json::Value>(&body).unwrap_or_default();
        if json.get("jsonrpc").is_some() && json["error"].is_object() && !status.is_redirection() {
            return Fault::Rpc(RpcError::decode(json["error"].take()));
        }
        let said =
            if body.trim().is_empty() { String::new() } else { format!(": {}", self.context.log.excerpt(&body)) };
        let failure = Failure::new(format!("it answered HTTP {status}{said}"));
        let failure = match (status, moved) {
            // Behind a TLS proxy, Python servers add the slash and lose the https.
            (_, Some(to)) if to.host() == self.url.host() && to.path().strip_suffix('/') == Some(self.url.path()) => {
                failure.hint("add a final slash to the URL's path")
            }
            (_, Some(to)) => {
                let to = format!("{}{}", to.origin().ascii_serialization(), to.path());
                failure.hint(format!("it points to {to}; if you trust that address, put it in the entry"))
            }
            (StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED, _) => {
                failure.hint("check the URL's path, which is often /mcp or /sse")
            }
            (StatusCode::PROXY_AUTHENTICATION_REQUIRED, _) => {
                failure.hint("put a user and password in the proxy's URL")
            }
            _ => failure,
        };
        Fault::Http(status.as_u16(), failure)
    }

    /// As [`Self::rejection`], for a request within a session. The protocol says 404 for one that has expired, but
    /// servers built on the TypeScript SDK's example say 400.
    pub async fn session_rejection(&self, response: Response) -> Fault {
        let status = response.status();
        let fault = self.rejection(response).await;
        let is_about_request = matches!(fault.code(), Some(METHOD_NOT_FOUND | INVALID_PARAMS | INTERNAL_ERROR));
        let names_session = || fault.clone().failure().reason.to_lowercase().contains("session");
        let is_expired = status == StatusCode::NOT_FOUND || (status.is_client_error() && names_session());
        if is_expired && !is_about_request { Fault::SessionExpired } else { fault }
    }
}

pub fn has_type(response: &Response, mime: &str) -> bool {
    let given = response.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
    given.is_some_and(|given| given.to_ascii_lowercase().starts_with(mime))
}

pub async fn read_body(mut response: Response, limit: usize) -> Result<Vec<u8>, Fault> {
    let too_large = || Fault::BadReply(format!("it is larger than the limit of {} MiB", limit >> 20));
    let declared = response.content_length().unwrap_or_default();
    if declared > limit as u64 {
        return Err(too_large());
    }
    let mut body = Vec::with_capacity(declared as usize);
    let broke = |error| Fault::lost(format!("the connection broke: {}", http::explain(&error)));
    while let Some(chunk) = response.chunk().await.map_err(broke)? {
        if body.len() + chunk.len() > limit {
            return Err(too_large());
        }
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

pub type Events = BoxStream<'static, Result<Sse, Fault>>;

/// The events of a stream, none larger than the limit.
pub fn events(response: Response) -> Events {
    // Leaves room for field names, and for the events that share a chunk with the end of a large one.
    const LIMIT: usize = MAX_MESSAGE + (1 << 20);
    let unparsed = Arc::new(AtomicUsize::new(0));
    let counter = unparsed.clone();
    let bytes = response.bytes_stream().map(move |chunk| {
        let chunk = chunk.map_err(|error| std::io::Error::other(http::explain(&error)))?;
        let is_too_large = counter.fetch_add(chunk.len(), Ordering::Relaxed) + chunk.len() > LIMIT;
        if is_too_large { Err(std::io::Error::other("too large")) } else { Ok(chunk) }
    });
    let judge = move |event| match (event, unparsed.swap(0, Ordering::Relaxed)) {
        (Ok(event), _) => Ok(event),
        (Err(_), size) if size > LIMIT => Err(Fault::BadReply(too_large())),
        (Err(sse_stream::Error::Body(cause)), _) => Err(Fault::lost(format!("the connection broke: {cause}"))),
        (Err(error), _) => Err(Fault::BadReply(error.to_string())),
    };
    SseByteStream::new(bytes).map(judge).boxed()
}

/// Returns whether the event held a message.
pub async fn deliver(event: &Sse, inbox: &Inbox) -> bool {
    tokio::task::consume_budget().await;
    matches!(event.event.as_deref(), None | Some("" | "message"))
        && event.data.as_ref().is_some_and(|data| inbox.receive(data))
}
