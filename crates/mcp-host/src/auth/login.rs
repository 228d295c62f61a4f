//! Logging in through the browser: the authorization code grant with PKCE.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::json;
use sha2::{Digest, Sha256};
use url::Url;

use super::callback::{Callback, Parameters};
use super::discovery::Issuer;
use super::store::{Record, Store};
use super::token::METHODS;
use super::{Auth, Challenge, random_bytes};
use crate::error::Fault;
use crate::handshake::Dialer;
use crate::listing::Kind;
use crate::transport::Remote;
use crate::{Answer, Failure, Grant, Question};

const TIME_LIMIT: Duration = Duration::from_secs(15 * 60);

impl Auth {
    /// Logs in even if there is a good token. Only the challenge to a real request tells the scopes, so it draws one.
    pub async fn login_afresh(&self) -> Result<(), Failure> {
        let context = &self.context;
        let masked = |failure| context.log.mask_failure(failure);
        let serial = self.current().serial;
        let auth = Arc::new(Self { is_anonymous: true, ..Self::new(context.clone(), self.url.clone()) });
        auth.reload().await.map_err(|fault| masked(fault.failure()))?;
        if !auth.uses_oauth() {
            let failure = Failure::new("its entry has credentials of its own, or turns OAuth off");
            return Err(failure.hint("set `oauth.enabled` to true to log in anyway"));
        }
        // That grant is made whenever a connection needs it.
        if context.launch.entry.oauth.grant_type == Grant::ClientCredentials {
            return Ok(());
        }
        let remote = Arc::new(Remote { url: self.url.clone(), auth, context: context.clone() });
        let mut dialer = Dialer { context, remote: Some(&remote), connection: None };
        let request = async { Kind::Tools.fetch(&dialer.dial().await?.0).await };
        let challenge = match tokio::time::timeout(context.launch.entry.discovery_timeout(), request).await {
            Ok(Err(Fault::Challenge(challenge))) => *challenge,
            Ok(Err(Fault::Unsent(failure))) => return Err(masked(failure)),
            _ => Challenge::default(),
        };
        drop(dialer);
        self.login(&Challenge { serial, ..challenge }).await
    }

    pub async fn login(&self, challenge: &Challenge) -> Result<(), Failure> {
        let context = &self.context;
        let _paused = context.paused.enter();
        let _turn = context.shared.login_turn.lock().await;
        if self.login_serial.load(Ordering::Relaxed) > challenge.serial {
            return Ok(());
        }
        let record = self.authorize(challenge).await.map_err(|failure| {
            context.log.mask_failure(Failure { reason: format!("the login failed: {}", failure.reason), ..failure })
        })?;
        context.log.event("logged in");
        self.store.set_declined(false);
        context.memory.learn(|facts| facts.wanted_scopes.clear());
        self.login_serial.store(self.install_record(Some(record)).serial, Ordering::Relaxed);
        Ok(())
    }

    async fn authorize(&self, challenge: &Challenge) -> Result<Record, Failure> {
        let oauth = &self.context.launch.entry.oauth;
        let old = self.store.run(Store::load).await?;
        let issuer = self.issuer(challenge).await?;
        self.check_same_issuer(&issuer, old.as_ref())?;
        let unknown =
            || Failure::new("its issuer names no authorization endpoint").hint("set `oauth.authorizationUrl`");
        let mut url = issuer.authorization.clone().ok_or_else(unknown)?;
        if issuer.supports("code_challenge_methods_supported", "S256") == Some(false) {
            return Err(Failure::new("its issuer does not support PKCE with S256, without which a login is not safe"));
        }
        let mut scopes = self.scopes(&issuer, challenge, old.as_ref());
        let offline = "offline_access".to_owned();
        if !scopes.is_empty()
            && !scopes.contains(&offline)
            && issuer.supports("scopes_supported", &offline) == Some(true)
        {
            scopes.push(offline);
        }
        let scope = Some(scopes.join(" ")).filter(|scope| !scope.is_empty());

        let takes_documents = issuer.metadata["client_id_metadata_document_supported"] == true;
        let client_id = oauth.client_id.as_ref().or(oauth.client_metadata_url.as_ref().filter(|_| takes_documents));
        let callback = Callback::bind(oauth.redirect_uri.as_deref(), client_id.is_none()).await?;
        let mut record = match client_id {
            Some(client_id) => issuer.record(client_id)?,
            None => self.register(&issuer, &callback.uri, scope.as_deref()).await?,
        };

        let [state, verifier] =
            [random_bytes::<32>()?, random_bytes()?].map(|bytes| BASE64_URL_SAFE_NO_PAD.encode(bytes));
        url.query_pairs_mut()
            .append_pair("response_type", "code")
            .append_pair("client_id", record.client_id.as_deref().unwrap_or_default())
            .append_pair("redirect_uri", &callback.uri)
            .append_pair("state", &state)
            .append_pair("code_challenge", &BASE64_URL_SAFE_NO_PAD.encode(Sha256::digest(&verifier)))
            .append_pair("code_challenge_method", "S256")
            .extend_pairs(scope.iter().map(|scope| ("scope", scope)))
            .extend_pairs(self.audience(&record));
        qwen_platform::process::open_browser(&url, &self.context.options().env);
        let (response, page) = tokio::select! {
            // The address is shown even if the browser is back at once.
            biased;
            pasted = self.ask_for_paste(&url, &state, callback.note.clone()) => (pasted?, None),
            (response, page) = callback.wait(&state) => (response, Some(page)),
            () = tokio::time::sleep(TIME_LIMIT) => return Err(Failure::new("nobody finished it within 15 minutes")),
        };

        record.token.scope = scope;
        let redeemed = async {
            let code = self.code(&issuer, response)?;
            let grant = ("grant_type", "authorization_code".to_owned());
            let form = vec![grant, ("code", code), ("code_verifier", verifier), ("redirect_uri", callback.uri.clone())];
            let record = self.grant(record, form).await?;
            let (_lock, saved) = (self.store.run(Store::lock_login).await?, record.clone());
            self.store.run(|store| store.save(saved)).await.map(|()| record)
        };
        let redeemed = redeemed.await;
        if let Some(page) = page {
            page.show(redeemed.is_ok()).await;
        }
        redeemed
    }

    async fn ask_for_paste(&self, url: &Url, state: &str, mut note: Option<String>) -> Result<Parameters, Failure> {
        loop {
            match self.context.ask(Question::Login { url: url.to_string(), note }).await {
                Answer::Redirect(pasted) => match Parameters::of(pasted.trim().trim_matches(['"', '\'', '<', '>'])) {
                    response if response.get("state") == Some(state) => return Ok(response),
                    _ => note = Some(
                        "That address is not from this login. Paste all of the last address, with its code and state."
                            .into(),
                    ),
                },
                _ => {
                    // Declining wider scopes leaves the login as it was.
                    self.store.set_declined(self.current().record.is_none());
                    return Err(self.context.advise_login(Failure::new("it was cancelled")));
                }
            }
        }
    }

    /// The code of an authorization response, once it is known to come from the right issuer (RFC 9207).
    fn code(&self, issuer: &Issuer, response: Parameters) -> Result<String, Failure> {
        match (response.get("iss"), issuer.name()) {
            (Some(sender), Some(expected)) if sender != expected => {
                let sender = self.context.log.excerpt(sender);
                return Err(Failure::new(format!("the response names the issuer {sender}, not {expected}")));
            }
            (None, _) if issuer.metadata["authorization_response_iss_parameter_supported"] == true => {
                return Err(Failure::new("the response does not name its issuer, though the issuer says that it does"));
            }
            _ => {}
        }
        let said: Vec<_> = ["error", "error_description"].iter().filter_map(|key| response.get(key)).collect();
        let refused =
            || Failure::new(format!("the issuer gave no code ({})", self.context.log.excerpt(&said.join(": "))));
        response.get("code").map(str::to_owned).ok_or_else(refused)
    }

    /// The configured scopes, or else the challenge's, or else the server's. A step up keeps those granted before.
    pub(super) fn scopes(&self, issuer: &Issuer, challenge: &Challenge, old: Option<&Record>) -> Vec<String> {
        let published = issuer.resource["scopes_supported"].as_array().into_iter().flatten();
        let published = published.filter_map(|scope| scope.as_str().map(str::to_owned)).collect();
        let choices = [self.context.launch.entry.oauth.scopes.clone(), challenge.scopes.clone(), published];
        let mut scopes = choices.into_iter().find(|scopes| !scopes.is_empty()).unwrap_or_default();
        let wanted = if challenge.lacks_scope {
            challenge.scopes.clone()
        } else {
            self.context.memory.facts().wanted_scopes.clone()
        };
        let granted = old.filter(|_| !wanted.is_empty()).and_then(|old| old.token.scope.as_deref()).unwrap_or_default();
        for scope in granted.split_whitespace().map(str::to_owned).chain(wanted) {
            if !scopes.contains(&scope) {
                scopes.push(scope);
            }
        }
        scopes
    }

    /// Registers anew for each login, since an issuer that has forgotten a client says so only to the browser.
    async fn register(&self, issuer: &Issuer, redirect_uri: &str, scope: Option<&str>) -> Result<Record, Failure> {
        let hint = match issuer.metadata.is_null() && issuer.resource.is_null() {
            true => {
                "it publishes no OAuth metadata, so it may want an API key in `headers`; else pass --oauth-client-id to `qwen mcp add`"
            }
            false => {
                "register a client there, and pass its id to `qwen mcp add` as --oauth-client-id (`oauth.clientId`)"
            }
        };
        let url = issuer
            .registration
            .as_ref()
            .ok_or_else(|| Failure::new("its issuer does not register clients").hint(hint))?;
        let method = if issuer.supports(METHODS, "none") == Some(false) { issuer.secret_method() } else { "none" };
        let is_native = Url::parse(redirect_uri).is_ok_and(|uri| qwen_platform::http::is_loopback(&uri));
        let mut client = json!({
            "client_name": "qwen-rs",
            "application_type": if is_native { "native" } else { "web" },
            "redirect_uris": [redirect_uri],
            "grant_types": ["authorization_code", "refresh_token"],
            "response_types": ["code"],
            "token_endpoint_auth_method": method,
        });
        if let Some(scope) = scope {
            client["scope"] = scope.into();
        }
        let fetched = self.fetch(url, |http| http.post(url.clone()).json(&client)).await?;
        let text = |key: &str| fetched.body[key].as_str().map(str::to_owned);
        let client_id =
            text("client_id").ok_or_else(|| self.refused("to register a client", url, &fetched).hint(hint))?;
        let record = issuer.record(&client_id)?;
        let auth_method = text("token_endpoint_auth_method").or(record.auth_method.clone());
        Ok(Record { client_secret: text("client_secret"), auth_method, ..record })
    }
}
