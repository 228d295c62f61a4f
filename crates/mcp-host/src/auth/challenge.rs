//! A server's demand for credentials.

use reqwest::header::WWW_AUTHENTICATE;
use reqwest::{Response, StatusCode};

use crate::Failure;

#[derive(Clone, Debug, Default)]
pub struct Challenge {
    pub metadata_url: Option<String>,
    pub scopes: Vec<String>,
    /// The token is good, but not for this.
    pub lacks_scope: bool,
    /// The serial of the credentials that were refused.
    pub serial: u64,
    /// The person, if there is one, has already been asked.
    pub is_spent: bool,
    pub failure: Failure,
}

impl Challenge {
    pub fn of(response: &Response, serial: u64) -> Option<Self> {
        let headers = response.headers().get_all(WWW_AUTHENTICATE).iter().filter_map(|value| value.to_str().ok());
        let parameters: Vec<_> = headers.flat_map(parameters).collect();
        let get = |name: &str| {
            parameters.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.clone())
        };
        let lacks_scope = match response.status() {
            StatusCode::UNAUTHORIZED => false,
            StatusCode::FORBIDDEN if get("error").as_deref() == Some("insufficient_scope") => true,
            _ => return None,
        };
        let scopes = get("scope").unwrap_or_default().split_whitespace().map(str::to_owned).collect();
        Some(Self { metadata_url: get("resource_metadata"), scopes, lacks_scope, serial, ..Self::default() })
    }
}

/// Each `name=value` and `name="value"` of a header.
fn parameters(mut header: &str) -> Vec<(&str, String)> {
    let mut found = Vec::new();
    while let Some((before, after)) = header.split_once('=') {
        let name = before.trim_end().rsplit([' ', ',']).next().unwrap_or_default();
        let after = after.trim_start();
        let mut chars = after.strip_prefix('"').unwrap_or(after).chars();
        let ends: &[char] = if after.starts_with('"') { &['"'] } else { &[',', ' '] };
        let mut value = String::new();
        while let Some(c) = chars.next().filter(|c| !ends.contains(c)) {
            value.extend(if c == '\\' { chars.next() } else { Some(c) });
        }
        found.push((name, value));
        header = chars.as_str();
    }
    found
}

#[cfg(test)]
mod tests {
    #[test]
    fn quoted_text_is_not_taken_for_a_parameter() {
        let found = super::parameters(r#"Bearer error_description="no \"scope=x\", sorry",scope = "a b", realm=r"#);
        let expected = [("error_description", r#"no "scope=x", sorry"#), ("scope", "a b"), ("realm", "r")];
        assert_eq!(found, expected.map(|(name, value)| (name, value.to_owned())));
    }
}
