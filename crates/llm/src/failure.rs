//! What went wrong with one attempt, and what the server's words mean.

use std::time::Duration;

use reqwest::header::HeaderMap;
use serde_json::Value;

use crate::api::text;

pub enum Failure {
    Refused(Refusal),
    Unreachable(String),
    /// The stream broke or stopped short.
    Broken(String),
    Silent {
        started: bool,
        limit: Duration,
    },
    /// The answer is not this API's, or has no end.
    Nonsense(String),
}

/// An error from the server, as an HTTP status or inside a stream.
pub struct Refusal {
    pub status: Option<u16>,
    pub message: String,
    /// The whole body in lower case, to look for codes and phrases in.
    words: String,
    pub retry_after: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    Overflow,
    Auth,
    Quota,
    RateLimit,
    Passing,
    BadRequest,
}

impl Refusal {
    pub fn new(status: Option<u16>, headers: &HeaderMap, body: &str) -> Self {
        let json: Value = serde_json::from_str(body).unwrap_or_default();
        // Gemini wraps its error in a list.
        let json = json.get(0).unwrap_or(&json);
        let json = json.get("response").unwrap_or(json);
        let error = json.get("error").unwrap_or(json);
        let places = [&error["metadata"]["raw"], &error["message"], error, &json["detail"]];
        let message = places.into_iter().map(text).find(|message| !message.is_empty()).unwrap_or(body);
        let inner_status =
            error["code"].as_u64().and_then(|code| u16::try_from(code).ok()).filter(|code| (400..600).contains(code));
        let words = if error.is_object() { error.to_string() } else { body.to_owned() }.to_lowercase();
        Self { status: status.or(inner_status), message: message.into(), words, retry_after: retry_after(headers) }
    }

    /// Whether an event of a stream is an error.
    pub fn is_in(event: &Value) -> bool {
        event["error"].is_object()
            || !text(&event["error"]).is_empty()
            || matches!(text(&event["type"]), "error" | "response.failed")
            || event["object"] == "error"
            || (event["code"].is_string() && event["message"].is_string())
    }

    pub fn says(&self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| self.words.contains(phrase))
    }

    /// The number that directly follows `phrase`.
    pub fn number_after(&self, phrase: &str) -> Option<u64> {
        self.words.match_indices(phrase).find_map(|(at, _)| {
            let rest = self.words[at + phrase.len()..].trim_start_matches([' ', '(', '[', '"', ':']);
            rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
        })
    }

    pub fn cause(&self) -> Cause {
        const OVERFLOW: &[&str] = &[
            "context_length_exceeded",
            "exceed_context_size",
            "context length",
            "context size",
            "context window",
            "context limit",
            "prompt is too long",
            "input is too long",
            "range of input length",
            "maximum number of tokens allowed",
            "maximum model length",
            "exceeded model token limit",
        ];
        const SPENT: &[&str] = &[
            "arrearage",
            "billing_error",
            "credit balance",
            "insufficient balance",
            "usage limits",
            "free allocated quota",
            "freetieronly",
            "hour allocated quota",
            "week allocated quota",
            "month allocated quota",
            "perday",
        ];
        const THROTTLED: &[&str] = &["rate limit", "rate_limit", "throttl", "too many requests", "limit_requests"];
        // DashScope uses OpenAI's code for a spent quota when only the tokens of this minute are used up.
        let spent = self.says(SPENT)
            || (self.says(&["insufficient_quota"]) && !self.says(&["aliyun", "alibabacloud", "allocated quota"]));
        match self.status {
            _ if spent => Cause::Quota,
            Some(402) => Cause::Quota,
            Some(429) => Cause::RateLimit,
            Some(401 | 403) => Cause::Auth,
            _ if self.says(OVERFLOW) => Cause::Overflow,
            _ if self.says(THROTTLED) || self.says(&["insufficient_quota"]) => Cause::RateLimit,
            _ if self.says(&["api_key_invalid", "valid api key", "api key not valid"]) => Cause::Auth,
            None if self.says(&["invalid", "inspection"]) => Cause::BadRequest,
            None | Some(408 | 409 | 500 | 502..) => Cause::Passing,
            Some(_) => Cause::BadRequest,
        }
    }

    /// The context window that an overflow error names.
    pub fn window(&self) -> Option<u64> {
        const LEADS: &[&str] = &[
            "\"n_ctx\"",
            "context length is only",
            "context length is",
            "context length of",
            "context size",
            "should be [1,",
            "tokens allowed",
            "model length of",
            "token limit",
            " >",
        ];
        LEADS.iter().find_map(|lead| self.number_after(lead)).filter(|&window| window >= 128)
    }
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let header = |name: &str| headers.get(name)?.to_str().ok();
    let seconds = |name, unit: f64| Duration::try_from_secs_f64(header(name)?.trim().parse::<f64>().ok()? * unit).ok();
    seconds("retry-after-ms", 0.001).or_else(|| seconds("retry-after", 1.0)).or_else(|| {
        let date = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(header("retry-after")?).ok()?;
        date.duration_since(jiff::Timestamp::now()).try_into().ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_providers_overflow_error_gives_its_window() {
        for message in [
            "This model's maximum context length is 32768 tokens. However, you requested 40000 tokens",
            "prompt is too long: 40000 tokens > 32768 maximum",
            "input length and `max_tokens` exceed context limit: 30000 + 8000 > 32768, decrease input length",
            "<400> InternalError.Algo.InvalidParameter: Range of input length should be [1, 32768]",
            "The input token count (40000) exceeds the maximum number of tokens allowed (32768).",
            "request (40000 tokens) exceeds the available context size (32768 tokens), try increasing it",
        ] {
            let body = serde_json::json!({"error": {"message": message}}).to_string();
            let refusal = Refusal::new(Some(400), &HeaderMap::new(), &body);
            assert!(refusal.cause() == Cause::Overflow && refusal.window() == Some(32768), "{message}");
        }
    }
}
