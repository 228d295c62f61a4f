//! Requests to the token endpoint, and how the client proves who it is.

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, RSA_PKCS1_SHA256, RsaKeyPair};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use qwen_platform::file;
use qwen_platform::http::web_url;
use serde_json::{Value, json};
use url::Url;

use super::discovery::{Fetched, Issuer, bare};
use super::store::{Record, Token};
use super::{Auth, Challenge, now, random_bytes};
use crate::Failure;

pub const BASIC: &str = "client_secret_basic";
pub const POST: &str = "client_secret_post";
pub const METHODS: &str = "token_endpoint_auth_methods_supported";

pub enum Refusal {
    /// The issuer will never take this grant or client again.
    Final(Failure),
    Passing(Failure),
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        let (Refusal::Final(failure) | Refusal::Passing(failure)) = refusal;
        failure
    }
}

impl Issuer {
    /// How a secret is to be sent. The body is preferred, since servers disagree on how the header is escaped.
    pub fn secret_method(&self) -> &'static str {
        if self.metadata.is_null() || self.supports(METHODS, POST) == Some(true) { POST } else { BASIC }
    }

    /// A record for `client_id`, still without a token.
    pub fn record(&self, client_id: &str) -> Result<Record, Failure> {
        let unknown = || Failure::new("its issuer names no token endpoint").hint("set `oauth.tokenUrl`");
        Ok(Record {
            client_id: Some(client_id.to_owned()),
            token_url: Some(self.token.as_ref().ok_or_else(unknown)?.to_string()),
            issuer: self.name().map(str::to_owned),
            resource: self.resource["resource"].as_str().map(str::to_owned),
            auth_method: Some(self.secret_method().into()),
            ..Record::default()
        })
    }
}

impl Auth {
    /// The new record, or `None` if the issuer has ended the login.
    pub(super) async fn refresh(&self, record: Record) -> Result<Option<Record>, Failure> {
        self.hide(&record);
        let refresh_token = record.token.refresh_token.clone().unwrap_or_default();
        match self.grant(record, vec![("grant_type", "refresh_token".into()), ("refresh_token", refresh_token)]).await {
            Ok(record) => {
                self.context.log.event("refreshed the login");
                Ok(Some(record))
            }
            Err(Refusal::Final(failure)) => {
                self.context.log.event(&format!("the login has ended: {failure}"));
                Ok(None)
            }
            Err(Refusal::Passing(failure)) => {
                Err(Failure::new(format!("the login could not be refreshed: {}", failure.reason))
                    .hint("try again later"))
            }
        }
    }

    pub(super) async fn client_credentials(
        &self,
        challenge: &Challenge,
        old: Option<&Record>,
    ) -> Result<Record, Failure> {
        let issuer = self.issuer(challenge).await?;
        self.check_same_issuer(&issuer, old)?;
        let mut record = issuer.record(self.context.launch.entry.oauth.client_id.as_deref().unwrap_or_default())?;
        let mut form = vec![("grant_type", "client_credentials".to_owned())];
        record.token.scope = Some(self.scopes(&issuer, challenge, old).join(" ")).filter(|scope| !scope.is_empty());
        form.extend(record.token.scope.clone().map(|scope| ("scope", scope)));
        let hint = "check `oauth.clientId`, and the client's secret or key";
        self.grant(record, form).await.map_err(|refusal| Failure::from(refusal).hint(hint))
    }

    /// A configured client belongs to one issuer, so a server cannot send its secret to another.
    pub(super) fn check_same_issuer(&self, issuer: &Issuer, old: Option<&Record>) -> Result<(), Failure> {
        let configured = self.context.launch.entry.oauth.client_id.as_ref();
        let known = old.filter(|old| configured.is_some() && old.client_id.as_ref() == configured);
        match (known.and_then(|old| old.issuer.as_deref()), issuer.name()) {
            (Some(before), Some(now)) if before != now => {
                let failure = Failure::new(format!("its issuer has changed from {before} to {now}"));
                Err(failure
                    .hint("if `oauth.clientId` is good there too, run `qwen mcp logout` for it, and log in again"))
            }
            _ => Ok(()),
        }
    }

    /// The parameters that say whom a token is for.
    pub(super) fn audience(&self, record: &Record) -> Vec<(&'static str, String)> {
        let oauth = &self.context.launch.entry.oauth;
        let own = bare(&self.url);
        let own = if own.path() == "/" { own.origin().ascii_serialization() } else { own.into() };
        let resource = oauth.resource.clone().or_else(|| record.resource.clone()).unwrap_or(own);
        let parameters = [("resource", resource), ("audience", oauth.audiences.join(" "))];
        parameters.into_iter().filter(|(_, value)| !value.is_empty()).collect()
    }

    /// `record` with the token that `form` earns.
    pub(super) async fn grant(&self, mut record: Record, mut form: Vec<(&str, String)>) -> Result<Record, Refusal> {
        let oauth = &self.context.launch.entry.oauth;
        let url = record.token_url.as_deref().or(oauth.token_url.as_deref()).and_then(web_url);
        let url = url.ok_or_else(|| Refusal::Final(Failure::new("its token endpoint is not known")))?;
        let client_id = record.client_id.clone().or_else(|| oauth.client_id.clone()).unwrap_or_default();
        let is_configured = oauth.client_id.as_ref() == Some(&client_id);
        let secret = if is_configured { oauth.client_secret.as_ref() } else { record.client_secret.as_ref() };
        let mut basic = None;
        match (oauth.private_key_file.as_ref().filter(|_| is_configured), secret, record.auth_method.as_deref()) {
            (Some(key_file), ..) => {
                let audience = record.issuer.as_deref().unwrap_or(url.as_str());
                form.push(("client_assertion_type", "urn:ietf:params:oauth:client-assertion-type:jwt-bearer".into()));
                form.push((
                    "client_assertion",
                    self.assertion(key_file, &client_id, audience).map_err(Refusal::Passing)?,
                ));
            }
            (_, Some(secret), Some(BASIC)) => basic = Some([&client_id, secret].map(|part| form_escape(part))),
            (_, Some(secret), Some(POST) | None) => form.push(("client_secret", secret.clone())),
            _ => {}
        }
        form.extend(basic.is_none().then_some(("client_id", client_id)));
        form.extend(self.audience(&record));
        let post = |client: &reqwest::Client| match basic {
            Some([id, secret]) => client.post(url.clone()).basic_auth(id, Some(secret)).form(&form),
            None => client.post(url.clone()).form(&form),
        };
        let fetched = self.fetch(&url, post).await.map_err(Refusal::Passing)?;
        let text = |key: &str| fetched.body[key].as_str().filter(|text| !text.is_empty()).map(str::to_owned);
        let Some(access_token) = text("access_token") else {
            let is_final =
                matches!(text("error").as_deref(), Some("invalid_grant" | "invalid_client" | "unauthorized_client"));
            let failure = self.refused("a token", &url, &fetched);
            return Err(if is_final { Refusal::Final(failure) } else { Refusal::Passing(failure) });
        };
        let lifetime = fetched.body["expires_in"].as_f64().or_else(|| text("expires_in")?.parse().ok());
        record.updated_at = now();
        record.token = Token {
            access_token,
            token_type: "Bearer".into(),
            refresh_token: text("refresh_token").or(record.token.refresh_token),
            scope: text("scope").or(record.token.scope),
            expires_at: lifetime
                .filter(|&seconds| seconds > 0.0)
                .map(|seconds| now() + (seconds.min(1e9) * 1e3) as i64),
        };
        self.hide(&record);
        Ok(record)
    }

    pub(super) fn refused(&self, what: &str, url: &Url, Fetched { status, body, .. }: &Fetched) -> Failure {
        let said: Vec<_> = ["error", "error_description"].iter().filter_map(|key| body[key].as_str()).collect();
        let said = if said.is_empty() { format!("HTTP {status}") } else { self.context.log.excerpt(&said.join(": ")) };
        Failure::new(format!("{} refused {what} ({said})", url.origin().ascii_serialization()))
    }

    /// A signed JWT, as in RFC 7523.
    fn assertion(&self, key_file: &str, client_id: &str, audience: &str) -> Result<String, Failure> {
        let launch = &self.context.launch;
        let home = launch.env.first(&["HOME", "USERPROFILE"]).unwrap_or("~");
        let path = launch.cwd.join(file::expand_home(key_file, home.as_ref()));
        let unusable = |why: &str| Failure::new(format!("`oauth.privateKeyFile` ({}) {why}", path.display()));
        let pem = file::read_bounded(&path, 1 << 20).map_err(|error| unusable(&format!("cannot be read: {error}")))?;
        let body: String =
            qwen_platform::text::decode(&pem).lines().map(str::trim).filter(|line| !line.starts_with('-')).collect();
        let der = BASE64_STANDARD.decode(body).unwrap_or_default();

        let seconds = now() / 1000;
        let id = hex::encode(random_bytes::<16>()?);
        let claims = json!({ "iss": client_id, "sub": client_id, "aud": audience, "iat": seconds, "exp": seconds + 300, "jti": id });
        let encode = |part: &Value| BASE64_URL_SAFE_NO_PAD.encode(part.to_string());
        let unsigned =
            |algorithm: &str| format!("{}.{}", encode(&json!({ "alg": algorithm, "typ": "JWT" })), encode(&claims));
        let by_ec = || {
            let key = EcdsaKeyPair::from_private_key_der(&ECDSA_P256_SHA256_FIXED_SIGNING, &der).ok()?;
            let text = unsigned("ES256");
            Some((key.sign(&SystemRandom::new(), text.as_bytes()).ok()?.as_ref().to_vec(), text))
        };
        let by_rsa = || {
            let key = RsaKeyPair::from_pkcs8(&der).or_else(|_| RsaKeyPair::from_der(&der)).ok()?;
            let (text, mut signature) = (unsigned("RS256"), vec![0; key.public_modulus_len()]);
            key.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), text.as_bytes(), &mut signature).ok()?;
            Some((signature, text))
        };
        let (signature, text) =
            by_ec().or_else(by_rsa).ok_or_else(|| unusable("holds no unencrypted P-256 or RSA key"))?;
        Ok(format!("{text}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature)))
    }
}

fn form_escape(text: &str) -> String {
    url::form_urlencoded::byte_serialize(text.as_bytes()).collect()
}
