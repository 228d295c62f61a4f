//! Server entries with the secrets that were typed into them hidden.

use qwen_platform::text::looks_secret;
use serde_json::Value;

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
        Value::String(text) => *text = redact_text(key, text, secrets),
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
        let login = address.split('/').next().and_then(|authority| authority.rsplit_once('@')).map(|(login, _)| login);
        let address = match login.and_then(|login| Some((login.split_once(':')?, &address[login.len()..]))) {
            Some(((user, password), host)) => format!("{user}:{}{host}", hide(password)),
            None => address.to_owned(),
        };
        let pairs = query.into_iter().flat_map(|query| query.split('&')).map(|pair| match pair.split_once('=') {
            Some((name, value)) if looks_secret(name) => format!("{name}={}", hide(value)),
            _ => pair.to_owned(),
        });
        let query = pairs.collect::<Vec<_>>().join("&");
        return format!("{scheme}://{address}{}{query}", if rest.contains('?') { "?" } else { "" });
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
