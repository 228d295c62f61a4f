//! Words as search sees them: identifiers split, English stemmed, Chinese in pairs of characters.

use foldhash::HashMap;
use rust_stemmers::{Algorithm, Stemmer};

/// Each line holds words that mean much the same when said of a tool, in English and Chinese.
const THESAURUS: &str = include_str!("thesaurus.txt");

/// Calls `found` with each word of `text`, in lower case.
pub fn split(text: &str, mut found: impl FnMut(&str)) {
    let mut word = String::new();
    let mut previous = ' ';
    let mut chars = text.chars().chain([' ']).peekable();
    while let Some(c) = chars.next() {
        let next = chars.peek().copied().unwrap_or(' ');
        // `getHTTPStatus` is get, http, status; `URLs` stays whole.
        let hump = c.is_uppercase()
            && (previous.is_lowercase() || (previous.is_uppercase() && next.is_lowercase() && next != 's'));
        if !word.is_empty() && (hump || !c.is_alphanumeric() || is_unspaced(c)) {
            if !is_stop_word(&word) {
                found(&word);
            }
            word.clear();
        }
        if c.is_ascii() {
            word.extend(c.is_ascii_alphanumeric().then(|| c.to_ascii_lowercase()));
        } else if !is_unspaced(c) {
            word.extend(c.to_lowercase().filter(|c| c.is_alphanumeric()));
        } else if is_unspaced(next) {
            found(&String::from_iter([c, next]));
        } else if !is_unspaced(previous) {
            found(c.encode_utf8(&mut [0; 4]));
        }
        previous = c;
    }
}

#[rustfmt::skip]
fn is_stop_word(word: &str) -> bool {
    matches!(word, "a" | "an" | "and" | "are" | "as" | "at" | "be" | "by" | "for" | "from" | "i" | "in" | "into" | "is"
        | "it" | "me" | "my" | "of" | "on" | "or" | "that" | "the" | "this" | "to" | "with")
}

/// Chinese and Japanese, which have no spaces between words.
fn is_unspaced(c: char) -> bool {
    matches!(c, '\u{3040}'..='\u{30ff}' | '\u{3400}'..='\u{9fff}')
}

/// For each stem, its synonyms and translations.
pub struct Thesaurus(HashMap<String, Vec<&'static str>>);

impl Thesaurus {
    pub fn new() -> Self {
        let mut related = HashMap::<_, Vec<_>>::default();
        for line in THESAURUS.lines() {
            line.split(' ').for_each(|word| related.entry(stem(word)).or_default().extend(line.split(' ')));
        }
        Self(related)
    }

    pub fn related(&self, word: &str) -> impl Iterator<Item = &'static str> {
        self.0.get(&stem(word)).into_iter().flatten().copied()
    }

    /// The words of a query. Chinese is cut at the words that we know, since a pair across two of them is noise.
    pub fn words_of(&self, query: &str) -> Vec<String> {
        const LONGEST: usize = 4;
        let mut words = Vec::new();
        split(&query.replace(is_unspaced, " "), |word| words.push(word.to_owned()));
        for run in query.split(|c| !is_unspaced(c)) {
            let run: Vec<_> = run.chars().collect();
            let (mut at, mut unknown) = (0, String::new());
            while at <= run.len() {
                let mut starts =
                    (2..=LONGEST).rev().filter_map(|length| run.get(at..at + length)).map(String::from_iter);
                let known = starts.find(|word| self.0.contains_key(word));
                if known.is_none() && at < run.len() {
                    unknown.push(run[at]);
                } else {
                    split(&unknown, |pair| words.push(pair.to_owned()));
                    words.extend(unknown.drain(..).map(String::from).filter(|single| self.0.contains_key(single)));
                }
                at += known.as_ref().map_or(1, |word| word.chars().count());
                words.extend(known);
            }
        }
        words
    }
}

/// Numbers each stem, and remembers the words that led to it.
#[derive(Default)]
pub struct Stems {
    by_word: HashMap<String, u32>,
    by_stem: HashMap<String, u32>,
}

impl Stems {
    pub fn len(&self) -> usize {
        self.by_stem.len()
    }

    pub fn learn(&mut self, word: &str) -> u32 {
        if let Some(&known) = self.by_word.get(word) {
            return known;
        }
        let next = self.by_stem.len() as u32;
        let number = *self.by_stem.entry(stem(word)).or_insert(next);
        self.by_word.insert(word.to_owned(), number);
        number
    }

    pub fn find(&self, word: &str) -> Option<u32> {
        self.by_stem.get(&stem(word)).copied()
    }

    /// The stems of words that `word` may be a typo for, the start of, or a compound of.
    pub fn resembling(&self, word: &str) -> impl Iterator<Item = u32> {
        const SHORTEST: usize = 4;
        let slips = if word.len() < 9 { 1 } else { 2 };
        let resembles = move |known: &str| {
            let is_part = known.len() >= SHORTEST
                && (known.starts_with(word) || word.starts_with(known) || word.ends_with(known));
            let is_near = || known.len().abs_diff(word.len()) <= slips && strsim::osa_distance(known, word) <= slips;
            is_part || (known.as_bytes()[0] == word.as_bytes()[0] && is_near())
        };
        let candidates = (word.len() >= SHORTEST && word.is_ascii()).then_some(&self.by_word).into_iter().flatten();
        candidates.filter(move |(known, _)| resembles(known)).map(|(_, &stem)| stem)
    }
}

fn stem(word: &str) -> String {
    Stemmer::create(Algorithm::English).stem(word).into_owned()
}
