//! One attempt at a request: the HTTP exchange, its time limits, and the words for its failure.

use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt};
use qwen_platform::http::{Http, explain, web_url};
use qwen_platform::text::{Secrets, decode, looks_secret, mend_surrogates, printable, summary};
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue, SERVER};
use reqwest::{Client, Response};
use serde_json::Value;
use sse_stream::SseByteStream;
use tokio::time::timeout;
use url::Url;

use crate::api::list;
use crate::draft::Draft;
use crate::failure::{Cause, Failure, Refusal};
use crate::{Api, Error, Event, ModelConfig, family};

/// For a reply, and for one event of it.
const MAX_REPLY_BYTES: usize = 64 << 20;
const MAX_ERROR_BYTES: usize = 64 << 10;
/// How long to wait for the token counts once the reply itself is complete.
const EPILOGUE: Duration = Duration::from_secs(3);

pub type Sink<'a, 'b> = &'a mut (dyn FnMut(Event) -> BoxFuture<'b, ()> + Send + 'b);

/// Servers that will tell their real context window.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Server {
    LlamaCpp,
    Vllm,
    Ollama,
}

#[derive(Clone)]
pub struct Endpoint {
    api: Api,
    pub url: Url,
    client: Client,
    headers: HeaderMap,
    secrets: Secrets,
    first_token: Duration,
    idle: Duration,
    through_proxy: bool,
}

impl Endpoint {
    pub async fn new(config: &ModelConfig, http: &Http) -> Result<Self, Error> {
        let mut url = web_url(config.base_url.trim()).ok_or_else(|| {
            Error::Config("the model's base URL is not valid; write it whole, as in http://localhost:8000/v1".into())
        })?;
        url.set_path(&config.api.path(url.path()));

        let mut wanted = vec![("content-type", "application/json".to_owned())];
        let mut secrets = Secrets::default();
        if config.api == Api::Anthropic {
            wanted.push(("anthropic-version", "2023-06-01".into()));
        }
        if let Some(key) = config.api_key.as_deref().map(str::trim).filter(|key| !key.is_empty()) {
            secrets.add(key, "[API key]");
            if config.api == Api::Anthropic {
                wanted.push(("x-api-key", key.into()));
            }
            // Gateways that imitate Anthropic often read only this one.
            if url.host_str() != Some("api.anthropic.com") {
                wanted.push(("authorization", format!("Bearer {key}")));
            }
        }
        for (name, value) in &config.generation.custom_headers {
            wanted.push((name, value.clone()));
            if looks_secret(name) {
                secrets.add(value.rsplit(' ').next().unwrap_or(value), "[secret]");
            }
        }
        url.query_pairs().filter(|(name, _)| looks_secret(name)).for_each(|(_, value)| secrets.add(&value, "[secret]"));
        let mut headers = HeaderMap::new();
        for (name, value) in wanted {
            let (Ok(name), Ok(value)) = (HeaderName::try_from(name), HeaderValue::try_from(value)) else {
                let cause = format!("the header `{}` holds a character that HTTP does not allow", printable(name));
                return Err(Error::Config(format!("{cause}; check the API key and `generationConfig.customHeaders`")));
            };
            headers.insert(name, value);
        }

        let limit = |set: Option<u64>, local_minutes| match set {
            Some(0) => Duration::MAX,
            Some(milliseconds) => Duration::from_millis(milliseconds),
            None => Duration::from_mins(if family::is_local(&url) { local_minutes } else { 5 }),
        };
        Ok(Self {
            api: config.api,
            client: http.client(&url).await.map_err(|error| Error::Config(error.to_string()))?.clone(),
            headers,
            secrets,
            first_token: limit(config.generation.timeout, 30),
            idle: limit(config.generation.stream_idle_timeout_ms, 15),
            through_proxy: http.may_use_proxy(&url),
            url,
        })
    }

    /// Streams the answer to `body` into `draft`, and returns what kind of server it came from.
    pub async fn stream(
        &self,
        body: Vec<u8>,
        draft: &mut Draft<'_>,
        sink: Sink<'_, '_>,
    ) -> Result<Option<Server>, Failure> {
        let began = std::time::Instant::now();
        let no_first_token = |_| Failure::Silent { started: false, limit: self.first_token };
        let response = timeout(self.first_token, self.send(body)).await.map_err(no_first_token)??;
        let mut server = match response.headers().get(SERVER).map(HeaderValue::as_bytes) {
            Some(b"llama.cpp") => Some(Server::LlamaCpp),
            Some(b"uvicorn") => Some(Server::Vllm),
            _ => (self.url.port() == Some(11434)).then_some(Server::Ollama),
        };
        let kind = response.headers().get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default();
        if kind.starts_with("application/json") || kind.starts_with("text/html") {
            let body = timeout(self.first_token, read_text(response, MAX_REPLY_BYTES)).await.map_err(no_first_token)?;
            self.read(&body, draft, &mut server)?;
            return if draft.complete {
                Ok(server)
            } else {
                Err(Failure::Nonsense(format!("it sent no stream, but: {body}")))
            };
        }

        let unparsed = AtomicUsize::new(0);
        let bytes = response.bytes_stream().map_err(|error| explain(&error)).and_then(|chunk| {
            let fits = unparsed.fetch_add(chunk.len(), Ordering::Relaxed) <= MAX_REPLY_BYTES;
            std::future::ready(if fits { Ok(chunk) } else { Err("an event is larger than 64 MiB".into()) })
        });
        let mut events = pin!(SseByteStream::new(bytes.map_err(std::io::Error::other)));
        loop {
            let started = draft.size > 0;
            let limit = if started { self.idle } else { self.first_token };
            let left = if started { limit } else { limit.saturating_sub(began.elapsed()) };
            let data = match timeout(if draft.complete { EPILOGUE } else { left }, events.next()).await {
                Ok(Some(Ok(event))) => event.data.unwrap_or_default(),
                _ if draft.complete => return Ok(server),
                Ok(Some(Err(sse_stream::Error::Body(error)))) => return Err(Failure::Broken(error.to_string())),
                Ok(Some(Err(error))) => return Err(Failure::Broken(error.to_string())),
                Ok(None) => return Err(Failure::Broken("the stream ended before the reply did".into())),
                Err(_) => return Err(Failure::Silent { started, limit }),
            };
            unparsed.store(0, Ordering::Relaxed);
            if data.trim() == "[DONE]" {
                // Reading on to the end of the body lets the connection be used again.
                draft.complete = true;
                continue;
            }
            self.read(&data, draft, &mut server)?;
            if draft.size > MAX_REPLY_BYTES {
                return Err(Failure::Nonsense("its reply is larger than 64 MiB".into()));
            }
            for event in draft.events.drain(..) {
                sink(event).await;
            }
        }
    }

    async fn send(&self, body: Vec<u8>) -> Result<Response, Failure> {
        let sent = self.client.post(self.url.clone()).headers(self.headers.clone()).body(body).send().await;
        let response = sent.map_err(|error| {
            if error.is_connect() { Failure::Unreachable(explain(&error)) } else { Failure::Broken(explain(&error)) }
        })?;
        if response.status().is_success() {
            return Ok(response);
        }
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        Err(Failure::Refused(Refusal::new(Some(status), &headers, &read_text(response, MAX_ERROR_BYTES).await)))
    }

    fn read(&self, data: &str, draft: &mut Draft, server: &mut Option<Server>) -> Result<(), Failure> {
        let mended = |_| serde_json::from_str(&mend_surrogates(data, Some(&mut draft.half_character)));
        let event: Value = match serde_json::from_str(data).or_else(mended) {
            Ok(event) => event,
            // Skipping it could leave a hole in the middle of a file that the model is writing.
            Err(_) if data.starts_with('{') => return Err(Failure::Broken("an event is not valid JSON".into())),
            Err(_) => return Ok(()),
        };
        if Refusal::is_in(&event) {
            return Err(Failure::Refused(Refusal::new(None, &HeaderMap::new(), data)));
        }
        if event["system_fingerprint"] == "fp_ollama" {
            *server = Some(Server::Ollama);
        }
        self.api.read(&event, draft);
        Ok(())
    }

    /// Asks a server that runs its own models how large a window it gave `model`.
    pub async fn ask_window(&self, server: Server, model: &str) -> Option<u64> {
        let path = match server {
            Server::LlamaCpp => "props",
            Server::Vllm => "v1/models",
            Server::Ollama => "api/ps",
        };
        let mut url = self.url.clone();
        url.set_path(&format!("{}/{path}", self.url.path().rsplit_once("/v1/").map_or("", |(root, _)| root)));
        let request = self.client.get(url).headers(self.headers.clone()).timeout(Duration::from_secs(10));
        let facts: Value = serde_json::from_str(&read_text(request.send().await.ok()?, 1 << 20).await).ok()?;
        let of_model = |models: &Value, name: &str, field: &str| {
            let tagged = format!("{model}:latest");
            list(models).iter().find(|entry| entry[name] == model || entry[name] == tagged)?[field].as_u64()
        };
        let window = match server {
            Server::LlamaCpp => facts["default_generation_settings"]["n_ctx"].as_u64(),
            Server::Vllm => of_model(&facts["data"], "id", "max_model_len"),
            Server::Ollama => of_model(&facts["models"], "name", "context_length"),
        };
        window.filter(|&window| window > 0)
    }

    /// A server's words, fit to show.
    pub fn quote(&self, text: &str) -> String {
        printable(&summary(&self.secrets.mask(text), 500)).trim_end_matches('.').to_owned()
    }

    /// What happened, without advice.
    pub fn describe(&self, failure: &Failure) -> String {
        let origin = self.url.origin().ascii_serialization();
        match failure {
            Failure::Refused(refusal) => {
                let status = refusal.status.map_or("an error".into(), |status| format!("HTTP {status}"));
                let words = self.quote(&refusal.message);
                format!("the model at {origin} answered {status}{}{words}", if words.is_empty() { "" } else { ": " })
            }
            Failure::Unreachable(cause) => format!("cannot reach the model at {origin}: {}", self.quote(cause)),
            Failure::Broken(cause) => format!("the connection to the model at {origin} broke: {}", self.quote(cause)),
            Failure::Silent { started, limit } => {
                format!("the model at {origin} {} for {limit:?}", if *started { "stalled" } else { "sent nothing" })
            }
            Failure::Nonsense(cause) => format!("cannot use the model at {origin}: {}", self.quote(cause)),
        }
    }

    pub fn error(&self, failure: &Failure) -> Error {
        let with = |advice: &str| format!("{}; {advice}", self.describe(failure));
        let refusal = match failure {
            Failure::Refused(refusal) => refusal,
            Failure::Unreachable(_) if self.through_proxy => {
                return Error::Network(with("check the proxy and the base URL"));
            }
            Failure::Unreachable(_) => {
                return Error::Network(with("check the base URL, and that the server is running"));
            }
            Failure::Broken(_) => {
                return Error::Network(with("check the network and the server's log, then try again"));
            }
            Failure::Silent { started, .. } => {
                let setting = if *started { "streamIdleTimeoutMs" } else { "timeout" };
                return Error::Timeout(with(&format!("if it is only slow, raise `generationConfig.{setting}`")));
            }
            Failure::Nonsense(_) => {
                return Error::Api { status: None, message: with("check the base URL and the kind of API") };
            }
        };
        let api = |advice| Error::Api { status: refusal.status, message: with(advice) };
        match (refusal.cause(), refusal.status) {
            (Cause::Overflow, _) | (_, Some(413)) => Error::ContextOverflow {
                window: refusal.window().filter(|_| refusal.status != Some(413)),
                message: with("shorten the input, or give the model a larger context window"),
            },
            (Cause::Auth, _) => Error::Auth(with("check the API key, and that it is for this address and model")),
            (Cause::Quota, _) => {
                Error::Quota(with("the quota is spent, so add credit, wait for it to renew or change the model"))
            }
            (Cause::RateLimit, _) => match refusal.retry_after {
                Some(wait) => api(&format!("this is a rate limit, so try again in {} s", wait.as_secs())),
                None => api("this is a rate limit, so try again later"),
            },
            (Cause::Passing, _) => api("try again later, or see the server's log"),
            (_, Some(300..400 | 404 | 405)) => api("check the model's name and the base URL, which often ends in /v1"),
            (Cause::BadRequest, _) => api("check the model's name and `generationConfig`"),
        }
    }
}

/// What arrives of the body, up to about `limit` bytes.
async fn read_text(mut response: Response, limit: usize) -> String {
    let mut body = Vec::new();
    while body.len() < limit
        && let Ok(Some(chunk)) = response.chunk().await
    {
        body.extend_from_slice(&chunk);
    }
    decode(&body).into_owned()
}
