//! Foreign bytes and text, made safe to show.

use std::borrow::Cow;

/// UTF-8, or the encoding that a byte-order mark names, without the mark. Bad bytes become U+FFFD.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// JavaScript programs that cut a string in the middle of an emoji send half of a `\ud83d\ude00` pair.
pub fn without_lone_surrogates(json: &str) -> String {
    mend_surrogates(json, None)
}

/// As [`without_lone_surrogates`]. In a stream, `held` carries a half that ends a string to the next event.
pub fn mend_surrogates(json: &str, mut held: Option<&mut String>) -> String {
    let unit = |text: &str| u16::from_str_radix(text.strip_prefix("\\u")?.get(..4)?, 16).ok();
    let first_half = held.as_deref_mut().map(std::mem::take).unwrap_or_default();
    let mut clean = String::with_capacity(json.len());
    let mut rest = json;
    while let Some(start) = rest.find('\\') {
        let (before, escape) = rest.split_at(start);
        clean += before;
        let (length, replacement) = match (unit(escape), escape.get(6..).and_then(unit), held.as_deref_mut()) {
            (Some(0xD800..0xDC00), Some(0xDC00..0xE000), _) => (12, None),
            (Some(0xD800..0xDC00), _, Some(held)) if escape[6..].starts_with('"') => {
                *held = escape[..6].into();
                (6, Some(""))
            }
            (Some(0xDC00..0xE000), ..) if !first_half.is_empty() && before.ends_with('"') => {
                clean += &first_half;
                (6, None)
            }
            (Some(0xD800..0xE000), ..) => (6, Some("\u{fffd}")),
            _ => (escape.ceil_char_boundary(2), None),
        };
        clean += replacement.unwrap_or(&escape[..length]);
        rest = &escape[length..];
    }
    clean + rest
}

/// `text` with nothing that a terminal would obey. Line feeds and tabs stay.
///
/// Colour codes, which programs print all the time, are dropped. Any other control character is shown as a
/// symbol, so that nothing can be hidden from a person who is asked to approve the text.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_hostile) {
        return text.into();
    }
    let mut clean = String::with_capacity(text.len());
    let mut rest = text;
    while let Some(c) = rest.chars().next() {
        rest = &rest[c.len_utf8()..];
        let after_colour =
            || rest.strip_prefix('[')?.trim_start_matches(|c| matches!(c, '0'..='9' | ';' | ':')).strip_prefix('m');
        match c {
            '\x1b' if let Some(after) = after_colour() => rest = after,
            '\r' if rest.starts_with('\n') => {}
            c if !is_hostile(c) => clean.push(c),
            '\0'..='\x1f' => clean.extend(char::from_u32(0x2400 + c as u32)),
            _ => clean.push(char::REPLACEMENT_CHARACTER),
        }
    }
    clean.into()
}

/// Control characters, and those that reorder the text around them.
fn is_hostile(c: char) -> bool {
    (c.is_control() && c != '\n' && c != '\t') || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` on one line of at most `limit` characters, ending in `…` if it was cut.
pub fn summary(text: &str, limit: usize) -> String {
    let mut chars = text.split_whitespace().flat_map(|word| " ".chars().chain(word.chars())).skip(1);
    let mut line: String = chars.by_ref().take(limit).collect();
    if chars.next().is_some() {
        line.pop();
        line.push('…');
    }
    line
}

/// `text` if it has at most `limit` bytes; else about that much of its start and end, and how much is left out.
pub fn ends(text: &str, limit: usize) -> Cow<'_, str> {
    if text.len() <= limit {
        return text.into();
    }
    let (head, tail) = (text.floor_char_boundary(limit - limit / 3), text.ceil_char_boundary(text.len() - limit / 3));
    format!("{}\n[... {} left out ...]\n{}", &text[..head], count(tail - head, "byte"), &text[tail..]).into()
}

/// "1 tool", "2 tools".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Values that must never be shown, each with what to show in its place.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Secrets(Vec<(String, String)>);

impl Secrets {
    /// Masking anything shorter would garble ordinary words and numbers.
    const MIN_LENGTH: usize = 6;

    pub fn add(&mut self, value: &str, stand_in: &str) {
        if value.len() >= Self::MIN_LENGTH && !self.0.iter().any(|(known, _)| known == value) {
            // Longest first, so that a secret that holds another is masked whole.
            let place = self.0.partition_point(|(known, _)| known.len() >= value.len());
            self.0.insert(place, (value.to_owned(), stand_in.to_owned()));
        }
    }

    pub fn mask<'a>(&self, text: &'a str) -> Cow<'a, str> {
        self.0.iter().fold(text.into(), |text, (value, stand_in)| replace(text, value, stand_in))
    }

    pub fn unmask<'a>(&self, text: &'a str) -> Cow<'a, str> {
        self.0.iter().fold(text.into(), |text, (value, stand_in)| replace(text, stand_in, value))
    }
}

fn replace<'a>(text: Cow<'a, str>, old: &str, new: &str) -> Cow<'a, str> {
    if text.contains(old) { text.replace(old, new).into() } else { text }
}

impl std::fmt::Debug for Secrets {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Secrets({})", self.0.len())
    }
}

/// Whether a variable, header or option with this name is likely to hold a secret.
pub fn looks_secret(name: &str) -> bool {
    const ENDINGS: &[&str] =
        &["TOKEN", "SECRET", "SECRETS", "PASSWORD", "PASSWD", "PASSPHRASE", "CREDENTIAL", "CREDENTIALS", "APIKEY"];
    const WORDS: &[&str] = &["KEY", "KEYS", "PASS", "PAT", "AUTH", "AUTHORIZATION", "COOKIE", "DSN", "JWT", "WEBHOOK"];
    let name = name.to_ascii_uppercase();
    // The agent's socket is how git reaches the user's keys; it reveals none of them.
    name != "SSH_AUTH_SOCK"
        && (name.ends_with("_PWD")
            || name.ends_with("CONNECTION_STRING")
            || name
                .split(['_', '-', '.'])
                .any(|word| WORDS.contains(&word) || ENDINGS.iter().any(|end| word.ends_with(end))))
}
