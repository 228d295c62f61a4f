//! The working folder's files, for `@`. All of this runs off the interface's thread.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use nucleo_matcher::pattern::{Atom, AtomKind, CaseMatching, Normalization};
use nucleo_matcher::{Config, Matcher, Utf32Str};
use qwen_core::settings::Paths;
use qwen_platform::file::expand_home;

const MAX_FILES: usize = 500_000;

/// Filled by the first search.
#[derive(Clone, Default)]
pub struct Index(Arc<OnceLock<Vec<String>>>);

impl Index {
    /// The best paths for `query`. A folder's ends in `/`.
    pub fn search(&self, query: String, paths: &Paths, limit: usize) -> impl Future<Output = Vec<String>> + use<> {
        let (index, cwd) = (self.clone(), paths.cwd.clone());
        let (folder, name) = query.split_at(query.rfind('/').map_or(0, |place| place + 1));
        let (folder, name) = (folder.to_owned(), name.to_lowercase());
        let place = cwd.join(expand_home(&folder, &paths.home));
        async move {
            let wanted = Arc::new(());
            let still_wanted = Arc::downgrade(&wanted);
            let search = move || {
                let browses = name.is_empty() || query.starts_with(['/', '~']) || query.starts_with("./");
                let mut found = Vec::new();
                if !browses && !query.starts_with("..") {
                    let files = index.0.get_or_init(|| walk(&cwd));
                    found = best(files, &query, limit, || still_wanted.strong_count() > 0);
                }
                // Ignored files are in no index, and are found by their folder.
                if found.is_empty() { list(place, &folder, &name, limit) } else { found }
            };
            tokio::task::spawn_blocking(search).await.unwrap_or_default()
        }
    }
}

fn walk(root: &Path) -> Vec<String> {
    let mut walk = ignore::WalkBuilder::new(root);
    walk.hidden(false).require_git(false).add_custom_ignore_filename(".qwenignore");
    let entries = walk.filter_entry(|entry| entry.file_name() != ".git").build().flatten().skip(1);
    let name = |entry: ignore::DirEntry| {
        let name = entry.path().strip_prefix(root).ok()?.to_str()?.replace(std::path::MAIN_SEPARATOR, "/");
        Some(if entry.file_type()?.is_dir() { name + "/" } else { name })
    };
    entries.filter_map(name).take(MAX_FILES).collect()
}

fn best(files: &[String], query: &str, limit: usize, is_wanted: impl Fn() -> bool + Sync) -> Vec<String> {
    let atom = Atom::new(query, CaseMatching::Ignore, Normalization::Smart, AtomKind::Fuzzy, false);
    let rank = |(offset, files): (usize, &[String])| {
        let (mut matcher, mut buffer) = (Matcher::new(Config::DEFAULT.match_paths()), Vec::new());
        let scored = files.iter().take_while(|_| is_wanted()).enumerate().filter_map(|(place, file)| {
            Some((Reverse(atom.score(Utf32Str::new(file, &mut buffer), &mut matcher)?), file.len(), offset + place))
        });
        scored.collect::<Vec<_>>()
    };
    let share = files.len().div_ceil(std::thread::available_parallelism().map_or(1, usize::from)).max(10_000);
    let mut ranked: Vec<_> = std::thread::scope(|scope| {
        let parts =
            files.chunks(share).enumerate().map(|(part, files)| scope.spawn(move || rank((part * share, files))));
        parts.collect::<Vec<_>>().into_iter().flat_map(|part| part.join().unwrap_or_default()).collect()
    });
    if ranked.len() > limit {
        ranked.select_nth_unstable(limit);
        ranked.truncate(limit);
    }
    ranked.sort_unstable_by_key(|&(score, length, place)| (score, length, &files[place]));
    ranked.into_iter().map(|(.., place)| files[place].clone()).collect()
}

fn list(place: PathBuf, folder: &str, start: &str, limit: usize) -> Vec<String> {
    let entries = std::fs::read_dir(place).into_iter().flatten().flatten().take(MAX_FILES);
    let mut names: Vec<_> = entries.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry))).collect();
    names.retain(|(name, _)| name.to_lowercase().starts_with(start) && (!start.is_empty() || !name.starts_with('.')));
    names.sort_unstable_by(|a, b| a.0.cmp(&b.0));
    let path = |(name, entry): (String, std::fs::DirEntry)| {
        format!("{folder}{name}{}", if entry.path().is_dir() { "/" } else { "" })
    };
    names.into_iter().take(limit).map(path).collect()
}
