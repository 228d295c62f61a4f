//! One entry of `mcpServers`, as people and other hosts write it.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use schemars::JsonSchema;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

/// An MCP server: a `command` to run, or an `httpUrl` or `url` to reach.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ServerEntry {
    /// The transport, where the other keys do not settle it.
    #[serde(rename = "type")]
    pub kind: Option<Transport>,
    /// The program of a stdio server.
    pub command: Option<String>,
    /// The program's arguments.
    #[serde(deserialize_with = "texts")]
    pub args: Vec<String>,
    /// Variables for the program, on top of those that it inherits.
    #[serde(deserialize_with = "named_texts")]
    pub env: BTreeMap<String, String>,
    /// The folder to run the program in, from the project's root.
    pub cwd: Option<String>,
    /// The address of a streamable HTTP server.
    pub http_url: Option<String>,
    /// The address of a remote server, on streamable HTTP or SSE.
    #[serde(alias = "serverUrl")]
    pub url: Option<String>,
    /// Headers for each request to a remote server.
    #[serde(deserialize_with = "named_texts")]
    pub headers: BTreeMap<String, String>,
    /// A shell command that prints more headers, as a JSON object or as `Name: value` lines. It runs again on a 401.
    #[serde(alias = "headersHelper")]
    pub headers_command: Option<String>,
    /// Milliseconds that each call may take. The default is 10 minutes.
    #[serde(deserialize_with = "milliseconds")]
    pub timeout: Option<u64>,
    /// Milliseconds that connecting and listing may take. The default is 30 s for stdio and 5 s for remote servers.
    #[serde(deserialize_with = "milliseconds")]
    pub discovery_timeout_ms: Option<u64>,
    /// Run the server's tools without asking.
    pub trust: bool,
    /// Keep the entry, but do not start the server.
    pub disabled: bool,
    /// A note for people.
    pub description: Option<String>,
    /// The only tools to offer.
    pub include_tools: Option<Vec<String>>,
    /// Tools never to offer. This wins over `includeTools`.
    pub exclude_tools: Vec<String>,
    /// Declare the server's tools to the model even when other tools are deferred.
    pub always_load_tools: bool,
    /// Which protocol era to try first. The default is `legacy` for stdio and `auto` for HTTP.
    pub version_negotiation: Option<Negotiation>,
    /// List from a cache, start on first use and stop when idle.
    pub lazy: Option<bool>,
    /// Milliseconds without a call after which a lazy server stops. The default is 10 minutes.
    #[serde(deserialize_with = "milliseconds")]
    pub idle_timeout_ms: Option<u64>,
    /// How to log in. What is left out is discovered.
    pub oauth: OAuthEntry,
    /// Get a Google token from `gcloud` instead of logging in.
    pub auth_provider_type: Option<AuthProvider>,
    /// The audience of the token, for `service_account_impersonation`.
    pub target_audience: Option<String>,
    /// The account to act as, for `service_account_impersonation`.
    pub target_service_account: Option<String>,
}

/// How to log in to a server.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct OAuthEntry {
    /// `false` never logs in, and sends no stored token.
    pub enabled: Option<bool>,
    /// The id of a client that is already registered.
    pub client_id: Option<String>,
    /// That client's secret.
    pub client_secret: Option<String>,
    /// The URL of a client metadata document, used as the client id where the issuer takes those.
    pub client_metadata_url: Option<String>,
    /// `client_credentials` logs in with no person.
    pub grant_type: Grant,
    /// A PEM file whose P-256 or RSA key (PKCS#8) proves who the client is, in place of a secret.
    pub private_key_file: Option<String>,
    /// Where the browser goes to log in.
    pub authorization_url: Option<String>,
    /// Where tokens are issued.
    pub token_url: Option<String>,
    /// Where clients are registered.
    pub registration_url: Option<String>,
    /// The scopes to ask for.
    pub scopes: Vec<String>,
    /// Where the browser comes back to. The default is `http://localhost:7777/oauth/callback`.
    pub redirect_uri: Option<String>,
    /// A query parameter that carries the token, for SSE servers that read no header.
    pub token_param_name: Option<String>,
    /// Sent as the `audience` parameter.
    pub audiences: Vec<String>,
    /// Sent as the `resource` parameter in place of the discovered one. The empty string sends none.
    pub resource: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(extend("enum" = ["stdio", "http", "sse", "sdk", "streamable-http", "streamableHttp", "streamable_http"]))]
pub enum Transport {
    #[serde(alias = "local")]
    Stdio,
    #[serde(alias = "streamable-http", alias = "streamableHttp", alias = "streamable_http", alias = "remote")]
    Http,
    Sse,
    #[serde(rename = "sdk")]
    InProcess,
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Stdio => "stdio",
            Self::Http => "http",
            Self::Sse => "sse",
            Self::InProcess => "sdk",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Negotiation {
    Legacy,
    Auto,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Grant {
    #[default]
    AuthorizationCode,
    ClientCredentials,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum AuthProvider {
    DynamicDiscovery,
    GoogleCredentials,
    ServiceAccountImpersonation,
}

/// Why an entry cannot be used. It names keys, and never values, which may be secrets.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct EntryError(String);

impl ServerEntry {
    /// The entry, and a warning for each key that means nothing here.
    pub fn parse(entry: &Value) -> Result<(Self, Vec<String>), EntryError> {
        let Value::Object(keys) = entry else {
            return Err(EntryError("the entry must be an object with `command`, `httpUrl` or `url`".into()));
        };
        let mut keys = without_nulls(keys);
        let mut warnings = unknown_keys::<Self>(&keys, "");
        match keys.get_mut("oauth") {
            Some(Value::Object(oauth)) => {
                *oauth = without_nulls(oauth);
                warnings.extend(unknown_keys::<OAuthEntry>(oauth, "oauth."));
            }
            Some(oauth @ Value::Bool(_)) => *oauth = serde_json::json!({ "enabled": oauth.clone() }),
            _ => {}
        }
        let entry: Self = serde_path_to_error::deserialize(Value::Object(keys)).map_err(|error| {
            // What comes before the last "expected" quotes the value.
            let message = error.inner().to_string();
            EntryError(match message.rsplit_once("expected ") {
                Some((_, wanted)) => format!("`{}` must be {}", error.path(), in_json_words(wanted)),
                None => message,
            })
        })?;
        match entry.missing() {
            None => Ok((entry, warnings)),
            Some(missing) => Err(EntryError([vec![missing.to_owned()], warnings].concat().join("; "))),
        }
    }

    fn missing(&self) -> Option<&'static str> {
        let no_command = self.command.as_deref().is_none_or(|command| command.trim().is_empty());
        let impersonates = self.auth_provider_type == Some(AuthProvider::ServiceAccountImpersonation);
        Some(match self.transport() {
            Transport::Stdio if no_command && self.kind.is_none() => "the entry needs `command`, `httpUrl` or `url`",
            Transport::Stdio if no_command => "a stdio server needs `command`",
            Transport::Http | Transport::Sse if self.address().is_none() => "a remote server needs `url`",
            _ if impersonates && (self.target_audience.is_none() || self.target_service_account.is_none()) => {
                "`service_account_impersonation` needs `targetAudience` and `targetServiceAccount`"
            }
            _ if self.oauth.grant_type == Grant::ClientCredentials && self.oauth.client_id.is_none() => {
                "the `client_credentials` grant needs `oauth.clientId`"
            }
            _ => return None,
        })
    }

    /// The transport that the entry names. A remote server may turn out to speak the other one.
    pub fn transport(&self) -> Transport {
        self.kind.unwrap_or(match (&self.http_url, &self.url) {
            (Some(_), _) => Transport::Http,
            (None, Some(_)) => Transport::Sse,
            (None, None) => Transport::Stdio,
        })
    }

    pub fn is_remote(&self) -> bool {
        matches!(self.transport(), Transport::Http | Transport::Sse)
    }

    /// `httpUrl`, or else `url`.
    pub fn address(&self) -> Option<&str> {
        self.http_url.as_deref().or(self.url.as_deref())
    }

    /// The command line or the URL.
    pub fn target(&self) -> String {
        match self.address() {
            Some(address) if self.is_remote() => address.to_owned(),
            _ => self.command.iter().chain(&self.args).map(String::as_str).collect::<Vec<_>>().join(" "),
        }
    }

    /// Whether `includeTools` and `excludeTools` let this tool through.
    pub fn offers(&self, tool: &str) -> bool {
        let names = |filter: &[String]| filter.iter().flat_map(|item| filter_names(item)).any(|name| name == tool);
        self.include_tools.as_deref().is_none_or(names) && !names(&self.exclude_tools)
    }

    pub(crate) fn call_timeout(&self) -> Duration {
        Duration::from_millis(self.timeout.unwrap_or(600_000))
    }

    pub(crate) fn discovery_timeout(&self) -> Duration {
        Duration::from_millis(self.discovery_timeout_ms.unwrap_or(if self.is_remote() { 5_000 } else { 30_000 }))
    }
}

/// The tools that one item of a filter names. Qwen Code takes `name(...)`, and stores `a,b` as one item.
pub(crate) fn filter_names(item: &str) -> impl Iterator<Item = &str> {
    item.split('(').next().unwrap_or_default().split(',').map(str::trim)
}

/// Shows no values, because they may be secrets.
impl fmt::Debug for ServerEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerEntry").field("transport", &self.transport()).finish_non_exhaustive()
    }
}

fn without_nulls(keys: &Map<String, Value>) -> Map<String, Value> {
    keys.iter().filter(|(_, value)| !value.is_null()).map(|(key, value)| (key.clone(), value.clone())).collect()
}

fn unknown_keys<T: Default + Serialize>(keys: &Map<String, Value>, prefix: &str) -> Vec<String> {
    const ALSO_KNOWN: [&str; 4] = ["serverUrl", "headersHelper", "scope", "extensionName"];
    let Ok(Value::Object(known)) = serde_json::to_value(T::default()) else { return Vec::new() };
    let is_comment = |key: &str| key.starts_with(['_', '$', '/', '#']);
    let unknown = keys.keys().filter(|key| !known.contains_key(*key) && !ALSO_KNOWN.contains(&key.as_str()));
    let warn = |key: &String| {
        let typed = key.to_lowercase();
        let likeness = known.keys().map(|known| (strsim::jaro_winkler(&known.to_lowercase(), &typed), known));
        match likeness.max_by(|a, b| a.0.total_cmp(&b.0)) {
            Some((0.83.., meant)) => format!("the key `{prefix}{key}` is ignored; did you mean `{prefix}{meant}`?"),
            _ => format!("the key `{prefix}{key}` is ignored"),
        }
    };
    unknown.filter(|key| !is_comment(key)).map(warn).collect()
}

fn in_json_words(wanted: &str) -> &str {
    match wanted {
        "a sequence" => "a list, in square brackets",
        "a map" | "struct OAuthEntry" => "an object",
        "a boolean" => "true or false, with no quotes",
        "string or map" => "a string",
        other => other,
    }
}

/// A string, or a number or boolean that someone left unquoted, as in `["--port", 8080]`.
struct Text(String);

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        match Value::deserialize(from)? {
            Value::String(text) => Ok(Self(text)),
            scalar @ (Value::Number(_) | Value::Bool(_)) => Ok(Self(scalar.to_string())),
            _ => Err(D::Error::custom("expected a string")),
        }
    }
}

fn texts<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    Ok(Vec::<Text>::deserialize(from)?.into_iter().map(|text| text.0).collect())
}

fn named_texts<'de, D: Deserializer<'de>>(from: D) -> Result<BTreeMap<String, String>, D::Error> {
    let named = BTreeMap::<String, Option<Text>>::deserialize(from)?;
    Ok(named.into_iter().filter_map(|(name, text)| Some((name, text?.0))).collect())
}

/// A number, or a string that holds one, as a variable leaves it. Zero means the default.
fn milliseconds<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    const YEAR: f64 = 365.0 * 24.0 * 3_600_000.0;
    match Text::deserialize(from).ok().and_then(|text| text.0.trim().parse::<f64>().ok()) {
        Some(number @ 0.0..) => Ok(Some(number.min(YEAR).ceil() as u64).filter(|&number| number > 0)),
        _ => Err(D::Error::custom("expected a number of milliseconds")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn errors_name_the_key_and_never_the_value() {
        for (entry, message) in [
            (json!({"command": "x", "args": "hunter2, expected"}), "`args` must be a list, in square brackets"),
            (json!({"command": "x", "env": {"A": ["hunter2"]}}), "`env.A` must be a string"),
            (json!({"command": "x", "timeout": "hunter2"}), "`timeout` must be a number of milliseconds"),
            (json!({"command": "x", "trust": "hunter2"}), "`trust` must be true or false, with no quotes"),
            (json!({"type": "sse", "command": "x"}), "a remote server needs `url`"),
            (
                json!({"comand": "x"}),
                "the entry needs `command`, `httpUrl` or `url`; the key `comand` is ignored; did you mean `command`?",
            ),
        ] {
            assert_eq!(ServerEntry::parse(&entry).unwrap_err().to_string(), message);
        }
    }

    #[test]
    fn takes_what_other_hosts_and_people_write() {
        let entry = json!({"type": "streamableHttp", "url": "http://h", "args": [8080], "timeout": null, "_note": 1});
        let (entry, warnings) = ServerEntry::parse(&entry).unwrap();
        assert_eq!(
            (entry.transport(), entry.args, entry.timeout, warnings),
            (Transport::Http, vec!["8080".into()], None, vec![])
        );
    }

    #[test]
    fn the_default_timeouts_are_those_of_the_manual() {
        let seconds = |entry: Value| {
            let entry = ServerEntry::parse(&entry).unwrap().0;
            [entry.discovery_timeout(), entry.call_timeout()].map(|limit| limit.as_secs())
        };
        assert_eq!(
            [seconds(json!({"command": "x"})), seconds(json!({"url": "http://localhost"}))],
            [[30, 600], [5, 600]]
        );
    }
}
