//! Noticing that a settings file changed.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use notify::{Config, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher as _};
use qwen_platform::file;
use tokio::sync::Notify;

use crate::{Settings, dotenv};

/// Editors save in several steps; this is how long we let them finish.
const SETTLING_TIME: Duration = Duration::from_millis(100);

pub struct Watcher {
    watcher: RecommendedWatcher,
    folders: BTreeSet<PathBuf>,
    touched: Arc<Notify>,
}

impl Watcher {
    pub fn new(settings: &Settings) -> Result<Self, notify::Error> {
        let paths = &settings.paths;
        let shared =
            [paths.user_settings(), paths.approvals.clone(), paths.trusted_folders.clone(), paths.system.clone()];
        let local = [".qwen/settings.json", ".qwen/.env", ".env", ".mcp.json"].map(|name| paths.project.join(name));
        let files = shared.into_iter().chain(local).chain(dotenv::of_user(paths));
        let files: BTreeSet<_> = files.flat_map(|path| [file::resolve(&path), path]).collect();
        // Saving replaces a file, so its folder is what we watch; and the one above, if it is yet to be made.
        let folders = files
            .iter()
            .flat_map(|path| path.ancestors().skip(1).take(if path.with_file_name("").is_dir() { 1 } else { 2 }));
        let folders = folders.map(PathBuf::from).collect();
        let touched = Arc::new(Notify::new());
        let signal = touched.clone();
        let on_event = move |event: notify::Result<notify::Event>| {
            let concerns_us = |path: &PathBuf| files.iter().any(|file| file.starts_with(path));
            if event.is_ok_and(|event| event.paths.iter().any(concerns_us)) {
                signal.notify_one();
            }
        };
        // Mere reads, as in /etc, would wake us all the time.
        let watcher = RecommendedWatcher::new(on_event, Config::default().with_event_kinds(EventKindMask::CORE))?;
        let mut watcher = Self { watcher, folders, touched };
        watcher.arm();
        Ok(watcher)
    }

    pub async fn changed(&mut self) {
        self.touched.notified().await;
        tokio::time::sleep(SETTLING_TIME).await;
        self.arm();
    }

    fn arm(&mut self) {
        self.folders.retain(|folder| self.watcher.watch(folder, RecursiveMode::NonRecursive).is_err());
    }
}
