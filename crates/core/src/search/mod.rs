//! Finding tools by a few words: BM25 over weighted fields.

mod words;

use std::collections::HashMap;

use self::words::{Stems, related, split};

/// A tool's texts, in the order of [`FIELD_WEIGHTS`]: server, name, description and parameters.
pub type Document = [String; 4];

const FIELD_WEIGHTS: [f32; 4] = [1.5, 3.0, 1.0, 0.3];
const SATURATION: f32 = 1.2;
const LENGTH_EFFECT: f32 = 0.6;
/// How much a synonym, translation or corrected typo counts beside the word itself.
const RELATED_WEIGHT: f32 = 0.7;
const MAX_QUERY_WORDS: usize = 64;
const MAX_FIELD_BYTES: usize = 4096;

pub struct Index {
    stems: Stems,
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
        Self { stems, postings, documents: parsed.len() }
    }

    /// The places of the documents that match, the best first.
    pub fn search(&self, query: &str) -> Vec<usize> {
        let mut words = Vec::new();
        split(query, |word| {
            if words.len() < MAX_QUERY_WORDS && !words.iter().any(|known| known == word) {
                words.push(word.to_owned());
            }
        });
        let mut scores = vec![0.0_f32; self.documents];
        for word in &words {
            let exact = self.stems.find(word);
            let mut readings: Vec<_> = exact.map(|stem| (stem, 1.0)).into_iter().collect();
            let near = related(word).filter_map(|other| self.stems.find(other));
            readings.extend(near.map(|stem| (stem, RELATED_WEIGHT)));
            // An unknown Chinese word is often a kind of what its last character names, as a pie chart is of 图.
            let last = word.char_indices().last().filter(|_| !word.is_ascii()).map(|(place, _)| &word[place..]);
            if readings.is_empty() {
                readings.extend(
                    last.into_iter()
                        .flat_map(related)
                        .filter_map(|other| self.stems.find(other))
                        .map(|stem| (stem, RELATED_WEIGHT)),
                );
                readings.extend(self.stems.resembling(word).map(|stem| (stem, RELATED_WEIGHT)));
            }
            // A word counts once for a document, by its best reading.
            let mut best = HashMap::<u32, f32>::new();
            let rarity = |stem: u32| {
                let having = self.postings[stem as usize].len() as f32;
                (1.0 + (self.documents as f32 - having + 0.5) / (having + 0.5)).ln()
            };
            for (stem, trust) in readings {
                // A rare synonym must not outweigh the common word that was asked for.
                let rarity = rarity(stem).min(exact.map_or(f32::MAX, rarity));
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
}
