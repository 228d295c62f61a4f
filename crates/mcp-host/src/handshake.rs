//! Finding out which transport and which revision a server speaks.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use crate::connection::{Connection, Dialect, Owned};
use crate::context::Context;
use crate::error::Fault;
use crate::transport::Remote;
use crate::{Failure, Negotiation, Transport, decode, serve};

const MODERN: &str = "2026-07-28";
const LEGACY: [&str; 5] = ["2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05", "2024-10-07"];
const UNSUPPORTED_VERSION: i64 = -32022;
/// How long a guess may go unanswered, if that is less than 40% of the discovery timeout.
const MAX_PROBE: Duration = Duration::from_secs(2);

/// What a server says of itself.
pub struct Greeting {
    pub version: String,
    pub capabilities: Value,
    pub instructions: Option<String>,
}

impl Greeting {
    fn new(version: String, mut result: Value) -> Self {
        let instructions = decode::text(&mut result, "instructions").filter(|text| !text.trim().is_empty());
        Self { version, capabilities: decode::take(&mut result, "capabilities"), instructions }
    }

    pub fn declares(&self, capability: &str) -> bool {
        !matches!(self.capabilities[capability], Value::Null | Value::Bool(false))
    }
}

pub struct Dialer<'a> {
    pub context: &'a Arc<Context>,
    pub remote: Option<&'a Arc<Remote>>,
    /// The latest connection, kept here so that its stderr can explain a timeout.
    pub connection: Option<Owned>,
}

impl Dialer<'_> {
    pub async fn dial(&mut self) -> Result<(Arc<Connection>, Greeting), Fault> {
        let entry = &self.context.launch.entry;
        let Some(remote) = self.remote else { return self.greet(entry.transport(), false).await };
        let says_sse = entry.kind == Some(Transport::Sse)
            || (entry.transport() == Transport::Sse && remote.url.path().trim_end_matches('/').ends_with("/sse"));
        let guess = if says_sse { Transport::Sse } else { Transport::Http };
        let first = self.context.memory.facts().transport.unwrap_or(guess);
        let second = if first == Transport::Sse { Transport::Http } else { Transport::Sse };

        let greeted = match self.greet(first, true).await {
            Err(fault @ (Fault::Unsent(_) | Fault::Challenge(_))) => return Err(fault),
            Err(fault) => match self.greet(second, false).await {
                Ok(greeted) => greeted,
                Err(challenge @ Fault::Challenge(_)) => return Err(challenge),
                Err(other) if matches!(fault, Fault::Http(405, _)) => return Err(other),
                // It may only have been slow.
                Err(_) if first == Transport::Sse && matches!(fault, Fault::Lost(_)) => {
                    self.greet(first, false).await?
                }
                Err(_) => return Err(fault),
            },
            Ok(greeted) => greeted,
        };
        let found = greeted.0.transport;
        self.context.memory.learn(|facts| facts.transport = Some(found).filter(|&found| found != guess));
        if found != entry.transport() && (entry.kind.is_some() || entry.http_url.is_some()) {
            let named = entry.transport();
            self.context.warn(&format!("the entry says {named}, but it speaks {found}; set \"type\": \"{found}\""));
        }
        Ok(greeted)
    }

    async fn open(&mut self, transport: Transport) -> Result<Arc<Connection>, Fault> {
        self.connection = None;
        Ok(self.connection.insert(Connection::open(self.context, transport, self.remote).await?).0.clone())
    }

    async fn greet(&mut self, transport: Transport, is_guess: bool) -> Result<(Arc<Connection>, Greeting), Fault> {
        let context = self.context;
        let mut connection =
            if is_guess { probe(context, self.open(transport)).await? } else { self.open(transport).await? };
        let prefers_modern = match context.launch.entry.version_negotiation {
            Some(negotiation) => negotiation == Negotiation::Auto,
            None => transport == Transport::Http,
        };
        let tries_modern = context.memory.facts().is_modern.unwrap_or(prefers_modern);
        let mut greeting = None;
        if tries_modern {
            match probe(context, discover(&connection)).await {
                Ok(modern) => greeting = Some(modern),
                Err(fault @ Fault::Challenge(_)) => return Err(fault),
                Err(fault @ Fault::Unsent(_)) if self.remote.is_some() => return Err(fault),
                // Some servers of the older era exit on a method that they do not know.
                Err(_) if connection.is_closed() => connection = self.open(transport).await?,
                Err(_) => {}
            }
        }
        let greeting = match greeting {
            Some(greeting) => greeting,
            None => match initialize(&connection).await {
                Err(refusal @ (Fault::Rpc(_) | Fault::Http(400, _))) => {
                    let will_answer = self.remote.is_some() || refusal.code() == Some(UNSUPPORTED_VERSION);
                    let retry = discover(&connection);
                    let retried = if will_answer { retry.await } else { probe(context, retry).await };
                    retried.map_err(|fault| if matches!(fault, Fault::Challenge(_)) { fault } else { refusal })?
                }
                greeting => greeting?,
            },
        };
        let is_modern = connection.is_modern();
        context.memory.learn(|facts| facts.is_modern = Some(is_modern).filter(|&found| found != prefers_modern));
        Ok((connection, greeting))
    }
}

async fn probe<T>(context: &Context, guess: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
    let patience = MAX_PROBE.min(context.launch.entry.discovery_timeout().mul_f32(0.4));
    tokio::select! {
        biased;
        outcome = guess => outcome,
        () = context.paused.countdown(patience) => Err(Fault::lost("it did not answer")),
    }
}

fn client_info() -> Value {
    json!({ "name": "qwen-rs", "version": env!("CARGO_PKG_VERSION") })
}

async fn initialize(connection: &Arc<Connection>) -> Result<Greeting, Fault> {
    let context = connection.context();
    connection.speak(Dialect::default());
    let capabilities = serve::capabilities(context.options());
    let offer =
        |version| json!({ "protocolVersion": version, "capabilities": capabilities, "clientInfo": client_info() });
    let mut result = match connection.request("initialize", offer(LEGACY[0])).await {
        // It should have answered with its own version, but some servers list theirs in an error.
        Err(Fault::Rpc(error)) if let Some(older) = LEGACY[1..].iter().find(|v| lists(&error.data["supported"], v)) => {
            connection.request("initialize", offer(older)).await?
        }
        result => result?,
    };
    let version = decode::text(&mut result, "protocolVersion").unwrap_or_else(|| LEGACY[0].into());
    if !LEGACY.contains(&version.as_str()) {
        context.warn(&format!(
            "it speaks revision {}, which is treated as {}",
            context.log.excerpt(&version),
            LEGACY[0]
        ));
    }
    connection.speak(Dialect { version: Some(version.clone()), meta: None });
    match connection.tell(json!({ "method": "notifications/initialized" })).await {
        // If the server cannot do without it, the next request says so.
        Ok(()) | Err(Fault::Http(..) | Fault::Rpc(_)) => {}
        Err(fault) => return Err(fault),
    }
    connection.listen();
    Ok(Greeting::new(version, result))
}

fn lists(versions: &Value, version: &str) -> bool {
    versions.as_array().is_some_and(|versions| versions.iter().any(|listed| listed == version))
}

async fn discover(connection: &Arc<Connection>) -> Result<Greeting, Fault> {
    let options = connection.context().options();
    let mut capabilities = serve::capabilities(options);
    capabilities["extensions"] = json!({ "io.modelcontextprotocol/tasks": {} });
    let meta = json!({
        "io.modelcontextprotocol/protocolVersion": MODERN,
        "io.modelcontextprotocol/clientInfo": client_info(),
        "io.modelcontextprotocol/clientCapabilities": capabilities,
        "io.modelcontextprotocol/logLevel": if options.debug { "debug" } else { "info" },
    });
    connection.speak(Dialect { version: Some(MODERN.into()), meta: Some(meta) });
    let result = match connection.request("server/discover", json!({})).await {
        // Servers behind one address may differ while they are being upgraded.
        Err(Fault::Rpc(error)) if error.code == UNSUPPORTED_VERSION && lists(&error.data["supported"], MODERN) => {
            connection.request("server/discover", json!({})).await?
        }
        result => result?,
    };
    if !lists(&result["supportedVersions"], MODERN) {
        return Err(Fault::Lost(Failure::new(format!("it does not speak revision {MODERN}"))));
    }
    let greeting = Greeting::new(MODERN.into(), result);
    let changing = ["tools", "prompts", "resources"].into_iter();
    let changing = changing.filter(|list| decode::flag(&greeting.capabilities[list]["listChanged"]));
    let filter: Value = changing.map(|list| (format!("{list}ListChanged"), true)).collect();
    if filter != json!({}) {
        connection.spawn(subscribe(connection.clone(), filter));
    }
    Ok(greeting)
}

/// Keeps a subscription to list changes open.
async fn subscribe(connection: Arc<Connection>, filter: Value) {
    const FIRST_DELAY: Duration = Duration::from_millis(250);
    let mut delay = FIRST_DELAY;
    while delay < Duration::from_secs(10) {
        let opened = tokio::time::Instant::now();
        let end = connection.request("subscriptions/listen", json!({ "notifications": filter })).await;
        if !matches!(end, Ok(_) | Err(Fault::Lost(_) | Fault::Http(500.., _))) {
            break;
        }
        delay = if opened.elapsed() > Duration::from_secs(10) { FIRST_DELAY } else { 2 * delay };
        tokio::time::sleep(delay).await;
        // What changed meanwhile was announced to nobody.
        connection.context().mark_stale(&crate::listing::Kind::ALL);
    }
    connection.context().log.event("it will not announce changes to its lists");
}
