//! Finding a server's issuer and its endpoints (RFC 9728, RFC 8414 and OpenID Connect Discovery).

use std::time::Duration;

use qwen_platform::http::{self, is_loopback, web_url};
use reqwest::header::{ACCEPT, LOCATION};
use reqwest::{Client, RequestBuilder, StatusCode};
use serde_json::Value;
use url::{Host, Url};

use super::{Auth, Challenge};
use crate::Failure;
use crate::transport::read_body;

const TIME_LIMIT: Duration = Duration::from_secs(30);
const MAX_DOCUMENT: usize = 1 << 20;

/// What is known of the authorization server.
#[derive(Default)]
pub struct Issuer {
    /// Its metadata, or null if it has none.
    pub metadata: Value,
    /// The server's own metadata, or null.
    pub resource: Value,
    pub authorization: Option<Url>,
    pub token: Option<Url>,
    pub registration: Option<Url>,
}

impl Issuer {
    pub fn name(&self) -> Option<&str> {
        self.metadata["issuer"].as_str()
    }

    /// Whether the list under `key` holds `item`, if there is such a list.
    pub fn supports(&self, key: &str, item: &str) -> Option<bool> {
        Some(self.metadata[key].as_array()?.iter().any(|listed| listed == item))
    }
}

pub struct Fetched {
    pub status: StatusCode,
    /// The body as JSON or as a form, or else null.
    pub body: Value,
    location: Option<Url>,
}

impl Auth {
    /// What the entry says, and what it leaves out as the server publishes it.
    pub(super) async fn issuer(&self, challenge: &Challenge) -> Result<Issuer, Failure> {
        let oauth = &self.context.launch.entry.oauth;
        let configured = |key: &str, url: &Option<String>| {
            let invalid = || Failure::new(format!("`oauth.{key}` is not an http(s) URL"));
            url.as_deref().map(|url| web_url(url).ok_or_else(invalid)).transpose()
        };
        let token = configured("tokenUrl", &oauth.token_url)?;
        let mut issuer = match (self.discover(challenge).await, &token) {
            (found, None) => found?,
            (Ok(found), Some(token)) if found.token.as_ref().is_some_and(|url| url.origin() == token.origin()) => found,
            // The entry names another issuer, of which the metadata says nothing.
            (Ok(found), Some(_)) => Issuer { resource: found.resource, ..Issuer::default() },
            (Err(_), Some(_)) => Issuer::default(),
        };
        issuer.token = token.or(issuer.token);
        issuer.authorization = configured("authorizationUrl", &oauth.authorization_url)?.or(issuer.authorization);
        issuer.registration = configured("registrationUrl", &oauth.registration_url)?.or(issuer.registration);
        Ok(issuer)
    }

    async fn discover(&self, challenge: &Challenge) -> Result<Issuer, Failure> {
        const RESOURCE: &str = "oauth-protected-resource";
        let origin = self.url.join("/").unwrap_or_else(|_| self.url.clone());
        let named = challenge.metadata_url.as_ref().and_then(|url| self.url.join(url).ok());
        let named = named.map(|url| self.vet(url.as_str())).transpose()?;
        let places = named.into_iter().chain([well_known(&self.url, RESOURCE), well_known(&origin, RESOURCE)]);
        let resource = self.first_document(places.collect(), "resource").await?;
        if let Some(published) = resource["resource"].as_str()
            && self.context.launch.entry.oauth.resource.is_none()
            && !web_url(published).is_some_and(|published| covers(&published, &self.url))
        {
            let failure =
                Failure::new(format!("its metadata is for another resource ({})", self.context.log.excerpt(published)));
            return Err(failure.hint("correct the entry's URL, or set `oauth.resource` if you trust it"));
        }

        // Before revision 2025-06-18, a server was its own issuer.
        let named = resource["authorization_servers"][0].as_str();
        let base = named.map_or(Ok(origin), |url| self.vet(url))?;
        let mut appended = base.clone();
        appended.set_path(&format!("{}/.well-known/openid-configuration", base.path().trim_end_matches('/')));
        let places =
            vec![well_known(&base, "oauth-authorization-server"), well_known(&base, "openid-configuration"), appended];
        let metadata = self.first_document(places, "token_endpoint").await?;
        let claimed = metadata["issuer"].as_str().unwrap_or_default();
        if let Some(named) = named {
            let trouble = match () {
                _ if metadata.is_null() => Some("publishes no metadata".into()),
                // Libraries add or drop a final slash as they parse.
                _ if claimed.trim_end_matches('/') == named.trim_end_matches('/') => None,
                _ => Some(format!("has the metadata of another issuer ({})", self.context.log.excerpt(claimed))),
            };
            if let Some(trouble) = trouble {
                let failure = Failure::new(format!("its issuer {base} {trouble}"));
                return Err(failure.hint("if you trust it, set `oauth.authorizationUrl` and `oauth.tokenUrl`"));
            }
        }
        let endpoint = |key: &str, default: &str| match metadata[key].as_str() {
            Some(url) => self.vet(url).map(Some),
            None => Ok(base.join(default).ok().filter(|_| metadata.is_null())),
        };
        Ok(Issuer {
            authorization: endpoint("authorization_endpoint", "/authorize")?,
            token: endpoint("token_endpoint", "/token")?,
            registration: endpoint("registration_endpoint", "/register")?,
            metadata,
            resource,
        })
    }

    /// A URL that the server named. It may not lead from TLS to plain HTTP, nor from outside to this machine.
    fn vet(&self, text: &str) -> Result<Url, Failure> {
        let refuse = |why| Failure::new(format!("it points the login to {}, {why}", self.context.log.excerpt(text)));
        let url = web_url(text).ok_or_else(|| refuse("which is no http(s) URL"))?;
        if is_local(&url) && !is_local(&self.url) {
            return Err(refuse("which is local though the server is not"));
        }
        let may_be_plain = is_local(&url) || (self.url.scheme() == "http" && !is_local(&self.url));
        if url.scheme() == "http" && !may_be_plain { Err(refuse("which is not encrypted")) } else { Ok(url) }
    }

    /// The first of the documents at `places` that has `key`, or else null.
    async fn first_document(&self, mut places: Vec<Url>, key: &str) -> Result<Value, Failure> {
        const MAX_REDIRECTS: usize = 3;
        places.dedup();
        let mut unreachable = None;
        for mut url in places {
            for _ in 0..=MAX_REDIRECTS {
                match self.fetch(&url, |client| client.get(url.clone())).await {
                    Ok(Fetched { status, body, .. }) if status.is_success() && body[key].is_string() => {
                        return Ok(body);
                    }
                    Ok(Fetched { location: Some(next), .. }) if let Ok(next) = self.vet(next.as_str()) => url = next,
                    other => {
                        unreachable = unreachable.or(other.err());
                        break;
                    }
                }
            }
        }
        unreachable.map_or(Ok(Value::Null), Err)
    }

    /// A request to the issuer, which gets none of the server's headers.
    pub(super) async fn fetch(
        &self,
        url: &Url,
        build: impl FnOnce(&Client) -> RequestBuilder,
    ) -> Result<Fetched, Failure> {
        let failed = |why: String| Failure::new(format!("cannot reach {}: {why}", url.origin().ascii_serialization()));
        let client = self.context.options().http.client(url).await.map_err(|error| failed(error.to_string()))?;
        let request = build(client).header(ACCEPT, "application/json").timeout(TIME_LIMIT);
        let response = request.send().await.map_err(|error| failed(http::explain(&error)))?;
        let status = response.status();
        let location = response.headers().get(LOCATION).and_then(|to| url.join(to.to_str().ok()?).ok());
        let body = read_body(response, MAX_DOCUMENT).await.map_err(|fault| failed(fault.failure().reason))?;
        // GitHub answers token requests with a form.
        let form = || {
            url::form_urlencoded::parse(&body).map(|(name, value)| (name.into_owned(), value.into_owned())).collect()
        };
        Ok(Fetched { status, body: serde_json::from_slice(&body).unwrap_or_else(|_| form()), location })
    }
}

/// This machine, or the link that it is on, where clouds serve their credentials.
fn is_local(url: &Url) -> bool {
    let is_local_v4 = |ip: std::net::Ipv4Addr| ip.is_loopback() || ip.is_link_local() || ip.is_unspecified();
    match url.host() {
        Some(Host::Ipv4(ip)) => is_local_v4(ip),
        Some(Host::Ipv6(ip)) => {
            ip.is_loopback()
                || ip.is_unicast_link_local()
                || ip.is_unspecified()
                || ip.to_ipv4_mapped().is_some_and(is_local_v4)
        }
        _ => is_loopback(url),
    }
}

fn well_known(base: &Url, name: &str) -> Url {
    let mut url = bare(base);
    url.set_path(&format!("/.well-known/{name}{}", base.path().trim_end_matches('/')));
    url
}

/// `url` without the parts that may hold a secret.
pub fn bare(url: &Url) -> Url {
    let mut url = url.clone();
    url.set_query(None);
    url.set_fragment(None);
    url.set_password(None).and(url.set_username("")).ok();
    url
}

/// Whether `resource` is `server`, or a parent of it.
fn covers(resource: &Url, server: &Url) -> bool {
    let folder = |url: &Url| format!("{}/", url.path().trim_end_matches('/'));
    resource.origin() == server.origin() && folder(server).starts_with(&folder(resource))
}
