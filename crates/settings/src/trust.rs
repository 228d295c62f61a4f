//! What the user has decided about a folder and about its servers, in Qwen Code's two files.

use std::path::Path;

use qwen_platform::file::{self, Visibility};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{Error, Paths, document};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trust {
    Trusted,
    Undecided,
    Distrusted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Approval {
    Approved,
    Rejected,
}

impl Trust {
    /// The deepest rule that covers the project decides, and distrust wins a tie.
    pub(crate) fn stored(paths: &Paths) -> Result<Self, Error> {
        let rules = document::read(&paths.trusted_folders, &mut Vec::new())?;
        let covering = rules.iter().filter_map(|(folder, level)| {
            let (folder, distrusted) = match level.as_str()? {
                "TRUST_FOLDER" => (Path::new(folder), false),
                "TRUST_PARENT" => (Path::new(folder).parent()?, false),
                _ => (Path::new(folder), true),
            };
            let folder = folder.is_absolute().then(|| file::resolve(folder))?;
            // Distrust of a folder inside the project also holds while the user works in it.
            let covered = if distrusted { &paths.cwd } else { &paths.project };
            covered.starts_with(&folder).then(|| (folder.components().count(), distrusted))
        });
        Ok(match covering.max() {
            None => Self::Undecided,
            Some((_, false)) => Self::Trusted,
            Some((_, true)) => Self::Distrusted,
        })
    }
}

impl Paths {
    /// Reads none of the project's files, so it works when they are broken. Returns a report.
    pub fn distrust_folder(&self) -> Result<String, Error> {
        self.store_trust(false)?;
        Ok(format!("Distrusted {}: its settings are ignored and its servers never start.", self.project.display()))
    }

    pub(crate) fn store_trust(&self, trusted: bool) -> Result<(), Error> {
        let level = if trusted { "TRUST_FOLDER" } else { "DO_NOT_TRUST" };
        document::edit(self, &self.trusted_folders, Visibility::Owner, |file| {
            file.set(&[], &self.project.to_string_lossy(), level.into())
        })
    }

    pub(crate) fn store_approval(&self, name: &str, entry: &Value, approval: Approval) -> Result<(), Error> {
        let status = if approval == Approval::Approved { "approved" } else { "rejected" };
        document::edit(self, &self.approvals, Visibility::Owner, |file| {
            file.set(&[&self.project.to_string_lossy()], name, json!({"hash": hash(entry), "status": status}))
        })
    }
}

/// The allow rules that the user added to this project through us. They apply before the folder is trusted.
///
/// The file holds `{"format": 1, "projects": {folder: [rule]}}`.
impl Paths {
    pub(crate) fn own_rules(&self) -> Result<Vec<Value>, Error> {
        let stored = Value::from(document::read(&self.own_rules_file(), &mut Vec::new())?);
        Ok(serde_json::from_value(stored["projects"][&*self.project.to_string_lossy()].clone()).unwrap_or_default())
    }

    pub(crate) fn store_own_rule(&self, rule: &str, present: bool) -> Result<(), Error> {
        document::edit(self, &self.own_rules_file(), Visibility::Owner, |file| {
            file.set(&[], "format", 1.into())?;
            file.set_member(&["projects"], &self.project.to_string_lossy(), rule, present)
        })
    }
}

/// The decisions on this project's servers.
#[derive(Default)]
pub struct Approvals(Value);

impl Approvals {
    pub fn stored(paths: &Paths) -> Result<Self, Error> {
        let mut projects = document::read(&paths.approvals, &mut Vec::new())?;
        Ok(Self(projects.swap_remove(paths.project.to_string_lossy().as_ref()).unwrap_or_default()))
    }

    /// A decision holds only for the very entry that it was made on.
    pub fn of(&self, name: &str, entry: &Value) -> Option<Approval> {
        let decision = self.0.get(name).filter(|decision| decision["hash"] == hash(entry))?;
        Some(if decision["status"] == "approved" { Approval::Approved } else { Approval::Rejected })
    }
}

fn hash(entry: &Value) -> String {
    let mut entry = entry.clone();
    if let Some(fields) = entry.as_object_mut() {
        fields.retain(|key, _| !["scope", "extensionName", "description"].contains(&key.as_str()));
    }
    entry.sort_all_objects();
    hex::encode(Sha256::digest(entry.to_string()))
}
