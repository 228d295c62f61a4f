//! Finding tools by a few words: BM25 over weighted fields.

mod words;

use foldhash::HashMap;
use indexmap::IndexSet;

use self::words::{Stems, Thesaurus, split};

/// A tool's texts, in the order of [`FIELD_WEIGHTS`]: server, name, description and parameters.
pub type Document = [String; 4];

const FIELD_WEIGHTS: [f32; 4] = [1.5, 3.0, 1.0, 0.3];
const SATURATION: f32 = 1.2;
const LENGTH_EFFECT: f32 = 0.6;
/// How much a synonym or a corrected typo counts beside the word itself.
const RELATED_WEIGHT: f32 = 0.7;
const MAX_QUERY_WORDS: usize = 64;
const MAX_FIELD_BYTES: usize = 4096;

pub struct Index {
    stems: Stems,
    thesaurus: Thesaurus,
    /// For each stem, the documents that have it and how much it weighs there.
    postings: Vec<Vec<(u32, f32)>>,
    documents: usize,
}

impl Index {
    pub fn new(documents: impl IntoIterator<Item = Document>) -> Self {
        let mut stems = Stems::default();
        let mut totals = [0.0; 4];
        let mut parse = |field: usize, text: &str| {
            let mut found = Vec::new();
            split(&text[..text.floor_char_boundary(MAX_FIELD_BYTES)], |word| found.push(stems.learn(word)));
            totals[field] += found.len() as f32;
            found
        };
        let parsed: Vec<[Vec<u32>; 4]> =
            documents.into_iter().map(|fields| std::array::from_fn(|field| parse(field, &fields[field]))).collect();
        let mut postings = vec![Vec::<(u32, f32)>::new(); stems.len()];
        for (document, fields) in (0..).zip(&parsed) {
            for (field, found) in fields.iter().enumerate() {
                let relative_length = found.len() as f32 * parsed.len() as f32 / totals[field];
                let weight = FIELD_WEIGHTS[field] / (1.0 - LENGTH_EFFECT + LENGTH_EFFECT * relative_length);
                for &stem in found {
                    match postings[stem as usize].last_mut() {
                        Some((last, sum)) if *last == document => *sum += weight,
                        _ => postings[stem as usize].push((document, weight)),
                    }
                }
            }
        }
        Self { stems, thesaurus: Thesaurus::new(), postings, documents: parsed.len() }
    }

    /// The places of the documents that match, the best first.
    pub fn search(&self, query: &str) -> Vec<usize> {
        let words: IndexSet<_> =
            self.thesaurus.words_of(&query[..query.floor_char_boundary(MAX_FIELD_BYTES)]).into_iter().collect();
        let rarity = |having: usize| (1.0 + ((self.documents - having) as f32 + 0.5) / (having as f32 + 0.5)).ln();
        let mut scores = vec![0.0_f32; self.documents];
        for word in words.iter().take(MAX_QUERY_WORDS) {
            // A word counts once for a document, by its best reading.
            let mut best = HashMap::<u32, f32>::default();
            let readings = self.readings(word);
            let having = |stem: u32| self.postings[stem as usize].len();
            // A rare synonym must not outweigh the word that was asked for, nor a word be rare only in its language.
            let commonest = readings.iter().filter(|(_, trust)| *trust == 1.0).map(|&(stem, _)| having(stem)).max();
            for (stem, trust) in readings {
                let rarity = rarity(having(stem).max(commonest.unwrap_or(0)));
                for &(document, weight) in &self.postings[stem as usize] {
                    let score = best.entry(document).or_default();
                    *score = score.max(trust * rarity * weight / (SATURATION + weight));
                }
            }
            best.into_iter().for_each(|(document, score)| scores[document as usize] += score);
        }
        let mut ranked: Vec<_> = (0..self.documents).filter(|&document| scores[document] > 0.0).collect();
        ranked.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        ranked
    }

    /// The stems that may stand for `word`, each with how far it is trusted.
    fn readings(&self, word: &str) -> Vec<(u32, f32)> {
        let mut readings = Vec::new();
        let mut add = |text: &str, trust: f32| {
            // A long Chinese word is indexed as pairs, and its rarest pair tells it best.
            let mut pairs = Vec::new();
            split(text, |pair| pairs.push(self.stems.find(pair)));
            let rarest = pairs.into_iter().min_by_key(|stem| stem.map(|stem| self.postings[stem as usize].len()));
            readings.extend(rarest.flatten().map(|stem| (stem, trust)));
        };
        add(word, 1.0);
        for other in self.thesaurus.related(word) {
            add(other, if other.is_ascii() && !word.is_ascii() { 1.0 } else { RELATED_WEIGHT });
        }
        if readings.is_empty() {
            readings.extend(self.stems.resembling(word).map(|stem| (stem, RELATED_WEIGHT)));
        }
        readings
    }
}
