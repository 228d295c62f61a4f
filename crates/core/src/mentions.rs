//! `@server:uri` and `@path` in what the user typed.

use std::collections::HashSet;

use qwen_llm::{Message, Part};
use qwen_mcp_host::Catalog;
use qwen_platform::file;

use crate::shared::Shared;
use crate::tools::Caller;
use crate::{Input, Stop};

const MAX_MENTIONS: usize = 100;
/// No URI or path is longer.
const MAX_MENTION_BYTES: usize = 4096;
const CLOSING_PUNCTUATION: &[char] = &['.', ',', ';', ':', '!', '?', ')', ']', '}', '>', '"', '\'', '`'];

/// The user's message, followed by what it mentions.
pub async fn expand(shared: &Shared, input: Input) -> Result<Message, Stop> {
    let mut attached = Vec::new();
    let mut seen = HashSet::new();
    for after in candidates(&input.text) {
        let caller = Caller::new(shared);
        let paths = &shared.settings().paths;
        let (label, reading) = if let Some((server, uri)) = resource(after, &caller.toolbox.catalog) {
            (format!("{server}:{uri}"), futures::future::Either::Left(caller.read_mentioned_resource(server, uri)))
        } else {
            let existing = possible_paths(after).map(|name| name.replace("\\ ", " ")).find_map(|name| {
                let path = paths.cwd.join(file::expand_home(&name, &paths.home));
                (!name.is_empty() && path.exists()).then(|| (name, file::resolve(&path)))
            });
            // Anything else, such as a person's handle, is just text.
            let Some((name, path)) = existing else { continue };
            (name, futures::future::Either::Right(caller.read_mentioned_file(path)))
        };
        if !seen.insert(label.clone()) {
            continue;
        }
        if seen.len() > MAX_MENTIONS {
            return Err(Stop::Failed(format!(
                "a message may mention at most {MAX_MENTIONS} files and resources\nhint: mention their folder instead"
            )));
        }
        let parts = reading.await.map_err(|reason| Stop::Failed(format!("cannot read @{label}: {reason}")))?;
        // The content cannot guess this tag, and so cannot pose as the user's words after it.
        let tag = &uuid::Uuid::new_v4().simple().to_string()[..8];
        attached.push(Part::Text(format!("<content-{tag} of=\"@{label}\">")));
        attached.extend(parts);
        attached.push(Part::Text(format!("</content-{tag}>")));
    }
    let text = input
        .preface
        .into_iter()
        .chain(Some(input.text).filter(|text| !text.is_empty()))
        .collect::<Vec<_>>()
        .join("\n\n");
    Ok(Message::User { parts: [Part::Text(text)].into_iter().chain(input.attachments).chain(attached).collect() })
}

/// The text after each `@` that does not stand inside a word, as that of an address does.
fn candidates(text: &str) -> impl Iterator<Item = &str> {
    let starts_word = |&(place, _): &(usize, &str)| {
        !text[..place].ends_with(|c: char| c.is_ascii_alphanumeric() || "_-./\\:@".contains(c))
    };
    let after = |(place, _): (usize, &str)| &text[place + 1..text.floor_char_boundary(place + MAX_MENTION_BYTES)];
    text.match_indices('@').filter(starts_word).map(after)
}

fn resource<'a>(after: &'a str, catalog: &'a Catalog) -> Option<(&'a str, &'a str)> {
    let named = catalog
        .servers
        .iter()
        .filter_map(|server| Some((server, after.strip_prefix(server.name())?.strip_prefix(':')?)));
    let (server, rest) = named.max_by_key(|(server, _)| server.name().len())?;
    let plain = readings(word(rest)).last()?;
    // A listed URI may itself hold spaces or end in punctuation. In Chinese, text may follow it with no space.
    let ends_well = |uri: &&str| uri.len() >= plain.len() || !rest[uri.len()..].starts_with(|c: char| c.is_ascii());
    let listed = server
        .resources
        .iter()
        .map(|resource| resource.uri.as_str())
        .filter(|uri| rest.starts_with(uri))
        .filter(ends_well);
    let uri = listed.max_by_key(|uri| uri.len()).unwrap_or(plain);
    (!uri.is_empty()).then_some((server.name(), uri))
}

/// The paths that `text` may start with, longest first. In Chinese, text may follow one with no space.
pub fn possible_paths(text: &str) -> impl Iterator<Item = &str> {
    let word = word(text);
    let starts = word.rmatch_indices(|c: char| !c.is_ascii()).map(|(place, _)| &word[..place]);
    readings(word).chain(starts.filter(|start| start.ends_with(|c: char| c.is_ascii_alphanumeric())))
}

/// Up to the first space that has no backslash before it, or the first full-width punctuation.
fn word(text: &str) -> &str {
    let ends = |&(place, c): &(usize, char)| {
        (c.is_whitespace() && !text[..place].ends_with('\\'))
            || "，。、；：！？（）【】「」『』《》〈〉“”‘’…".contains(c)
    };
    &text[..text.char_indices().find(ends).map_or(text.len(), |(place, _)| place)]
}

/// `word`, then with less and less of the punctuation at its end. A bracket that it opens is its own.
fn readings(word: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(word), |word| {
        let balanced = word.ends_with(')') && word.matches('(').count() >= word.matches(')').count();
        word.strip_suffix(CLOSING_PUNCTUATION).filter(|_| !balanced)
    })
}
