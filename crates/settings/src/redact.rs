//! Server entries with the secrets that were typed into them hidden.

use qwen_platform::text::looks_secret;
use serde_json::Value;

use crate::json_spelling;

const HIDDEN: &str = "***";

/// `entry` fit to be shown, and the secrets that were taken out of it.
pub fn redact(entry: &Value) -> (Value, Vec<String>) {
    let mut shown = entry.clone();
    let mut secrets = Vec::new();
    visit("", &mut shown, &mut secrets);
    (shown, secrets)
}

fn visit(key: &str, value: &mut Value, secrets: &mut Vec<String>) {
    match value {
        Value::String(text) => *text = redact_json(redact_text(key, text, secrets), secrets),
        // A header of any name may be how a server takes its key.
        Value::Object(fields) if key == "headers" => {
            fields.values_mut().for_each(|field| visit("authorization", field, secrets))
        }
        Value::Object(fields) => fields.iter_mut().for_each(|(key, field)| visit(key, field, secrets)),
        Value::Array(items) => {
            let mut option = String::new();
            for item in items {
                let next = item.as_str().filter(|word| word.starts_with('-') && !word.contains('=')).map(str::to_owned);
                visit(if next.is_some() { "" } else { &option }, item, secrets);
                option = next.unwrap_or_default();
            }
        }
        _ => {}
    }
}

/// Some servers take all their settings or headers as one JSON text. Only its secrets change, since it may be code too.
fn redact_json(mut text: String, secrets: &mut Vec<String>) -> String {
    let inner = text.find('{').and_then(|start| serde_json::from_str(&text[start..]).ok());
    // A short one would also match parts of other words.
    for secret in redact(&inner.unwrap_or_default()).1.into_iter().filter(|secret| secret.len() >= 6) {
        text = text.replace(&json_spelling(&secret), HIDDEN);
        secrets.push(secret);
    }
    text
}

fn redact_text(key: &str, text: &str, secrets: &mut Vec<String>) -> String {
    let mut hide = |secret: &str| {
        // What could be code is never hidden from a person who is asked to approve it, and a variable is no secret.
        if secret.is_empty() || secret.starts_with('$') || secret.contains([' ', ';', '|', '(', '`', '\n']) {
            return secret.to_owned();
        }
        secrets.push(secret.to_owned());
        HIDDEN.to_owned()
    };
    if let Some((scheme, rest)) = text.split_once("://") {
        let (address, query) = rest.split_once('?').map_or((rest, None), |(address, query)| (address, Some(query)));
        let (authority, path) = address.split_at(address.find('/').unwrap_or(address.len()));
        let authority = match authority.rsplit_once('@') {
            Some((login, host)) if let Some((user, password)) = login.split_once(':') => {
                format!("{user}:{}@{host}", hide(password))
            }
            // On the web a login with no password is a token, as in Sentry's addresses.
            Some((token, host)) if scheme.ends_with("https") => format!("{}@{host}", hide(token)),
            _ => authority.to_owned(),
        };
        // Whoever knows a webhook's path can post to it.
        let is_webhook = format!("{key} {scheme}").to_ascii_uppercase().contains("WEBHOOK");
        let path = path.strip_prefix('/').filter(|_| is_webhook).map_or(path.into(), |path| format!("/{}", hide(path)));
        let pairs = query.into_iter().flat_map(|query| query.split('&')).map(|pair| match pair.split_once('=') {
            Some((name, value)) if looks_secret(name) => format!("{name}={}", hide(value)),
            _ => pair.to_owned(),
        });
        let query = pairs.collect::<Vec<_>>().join("&");
        return format!("{scheme}://{authority}{path}{}{query}", if rest.contains('?') { "?" } else { "" });
    }
    // `NAME=value`, `--name=value` and `Name: value` carry their own key.
    let own_key = text.find(['=', ':']).filter(|&end| !looks_secret(key) && looks_secret(&text[..end]));
    if own_key.is_none() && (!looks_secret(key) || key == "authProviderType") {
        return text.to_owned();
    }
    let value = text[own_key.map_or(0, |end| end + 1)..].trim_start();
    let value =
        ["Bearer ", "Basic ", "Token ", "token "].iter().find_map(|scheme| value.strip_prefix(scheme)).unwrap_or(value);
    format!("{}{}", &text[..text.len() - value.len()], hide(value))
}
