//! One policy on proxies, certificates and redirects for model, MCP, OAuth and web traffic.

use std::error::Error as _;
use std::path::PathBuf;
use std::sync::Arc;

use reqwest::{Certificate, Client, NoProxy, Proxy, redirect};
use tokio::sync::OnceCell;
use url::{Host, Url};

use crate::Env;

const MAX_REDIRECTS: usize = 5;

#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error("cannot load the certificates in {}: {reason}; it must be a PEM file", .path.display())]
    Certificates { path: PathBuf, reason: String },
    #[error("the proxy address is not valid; write it as http://host:port or socks5://host:port")]
    Proxy,
    #[error("cannot set up HTTP: {}", explain(.0))]
    Client(#[from] reqwest::Error),
}

/// HTTP clients, built on first use and shared by all clones.
///
/// They set no timeout, and follow only 307 and 308 within one origin, so that headers never leave it.
/// Any other redirect comes back as the response.
#[derive(Clone, Default)]
pub struct Http(Arc<Shared>);

#[derive(Default)]
struct Shared {
    http_proxy: Option<String>,
    https_proxy: Option<String>,
    no_proxy: String,
    extra_ca_files: Vec<PathBuf>,
    /// For plain HTTP on loopback, which spares loading the system's certificates.
    local: OnceCell<Client>,
    general: OnceCell<Client>,
}

impl Http {
    /// `proxy` stands above the proxy variables in `env`; `extra_ca_file` adds to `NODE_EXTRA_CA_CERTS`.
    pub fn new(env: &Env, proxy: Option<&str>, extra_ca_file: Option<PathBuf>) -> Self {
        let proxy = |names: [&str; 2]| {
            proxy.or_else(|| env.first(&names)).or_else(|| env.first(&["all_proxy", "ALL_PROXY"])).map(str::to_owned)
        };
        let node_ca_file = env.first(&["NODE_EXTRA_CA_CERTS"]).map(PathBuf::from);
        Self(Arc::new(Shared {
            http_proxy: proxy(["http_proxy", "HTTP_PROXY"]),
            https_proxy: proxy(["https_proxy", "HTTPS_PROXY"]),
            no_proxy: env.first(&["no_proxy", "NO_PROXY"]).unwrap_or_default().to_owned(),
            extra_ca_files: extra_ca_file.into_iter().chain(node_ca_file).collect(),
            ..Shared::default()
        }))
    }

    /// The client to reach `url` with.
    pub async fn client(&self, url: &Url) -> Result<&Client, SetupError> {
        if url.scheme() == "http" && is_loopback(url) {
            return self.0.local.get_or_try_init(async || Ok(builder().tls_certs_only([]).build()?)).await;
        }
        let shared = self.0.clone();
        let build = async || {
            let built = tokio::task::spawn_blocking(move || shared.build_general()).await;
            built.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
        };
        self.0.general.get_or_try_init(build).await
    }

    /// Whether a proxy is set for the scheme of `url`, for explaining a failure.
    pub fn may_use_proxy(&self, url: &Url) -> bool {
        let proxy = if url.scheme() == "http" { &self.0.http_proxy } else { &self.0.https_proxy };
        proxy.is_some() && !is_loopback(url)
    }
}

impl Shared {
    fn build_general(&self) -> Result<Client, SetupError> {
        let mut builder = builder();
        let direct = NoProxy::from_string(&format!("localhost,127.0.0.0/8,::1,{}", self.no_proxy));
        let proxies = [self.http_proxy.as_deref().map(Proxy::http), self.https_proxy.as_deref().map(Proxy::https)];
        for proxy in proxies.into_iter().flatten() {
            builder = builder.proxy(proxy.map_err(|_| SetupError::Proxy)?.no_proxy(direct.clone()));
        }
        for path in &self.extra_ca_files {
            let failed = |reason: String| SetupError::Certificates { path: path.clone(), reason };
            let pem = std::fs::read(path).map_err(|error| failed(error.to_string()))?;
            let certificates = Certificate::from_pem_bundle(&pem).map_err(|error| failed(explain(&error)))?;
            if certificates.is_empty() {
                return Err(failed("it holds none".into()));
            }
            builder = builder.tls_certs_merge(certificates);
        }
        Ok(builder.build()?)
    }
}

fn builder() -> reqwest::ClientBuilder {
    let same_origin_only = redirect::Policy::custom(|attempt| {
        let keeps_request = matches!(attempt.status().as_u16(), 307 | 308);
        if !keeps_request || attempt.previous().iter().any(|from| from.origin() != attempt.url().origin()) {
            attempt.stop()
        } else if attempt.previous().len() > MAX_REDIRECTS {
            attempt.error("too many redirects")
        } else {
            attempt.follow()
        }
    });
    Client::builder().user_agent(concat!("qwen-rs/", env!("CARGO_PKG_VERSION"))).redirect(same_origin_only).no_proxy()
}

/// `text` if it is a whole http or https URL.
pub fn web_url(text: &str) -> Option<Url> {
    Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"))
}

pub fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost" || name.ends_with(".localhost"),
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}

/// The root cause of a failed request. It leaves out the URL, which may hold a secret.
pub fn explain(error: &reqwest::Error) -> String {
    let Some(cause) = std::iter::successors(error.source(), |&cause| cause.source()).last() else {
        return error.status().map_or_else(|| "the request failed".into(), |status| format!("HTTP {status}"));
    };
    let cause = cause.to_string();
    if cause.contains("UnknownIssuer") || cause.contains("CaUsedAsEndEntity") {
        return format!(
            "the server's TLS certificate is not trusted ({cause}); for a private CA, name its PEM file in the \
             `extraCaCerts` setting or in NODE_EXTRA_CA_CERTS"
        );
    }
    cause
}
