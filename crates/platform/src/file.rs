//! Private, atomic and locked files.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::path::{Component, Path, PathBuf};

/// Who may read a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Visibility {
    /// Only its owner, whatever its mode was.
    Secret,
    /// Only its owner if it is new. An existing file keeps its mode.
    Owner,
    /// Whom the umask lets if it is new. An existing file keeps its mode.
    Usual,
}

/// Replaces the file that `path` leads to, whole or not at all, and creates its folder if need be.
pub fn write_atomic(path: &Path, bytes: &[u8], visibility: Visibility) -> io::Result<()> {
    let path = resolve(path);
    let folder = path.parent().ok_or(io::ErrorKind::IsADirectory)?;
    create_folder(folder, visibility)?;
    let existing = fs::metadata(&path).ok().filter(|_| visibility != Visibility::Secret);
    let options = creating(if existing.is_some() { Visibility::Owner } else { visibility });
    let mut draft = tempfile::Builder::new().make_in(folder, |draft| options.clone().create_new(true).open(draft))?;
    draft.write_all(bytes)?;
    if let Some(existing) = existing {
        // Only root may give a file away; anyone else already owns what they replace, or becomes its owner.
        #[cfg(unix)]
        {
            use std::os::unix::fs::{MetadataExt, fchown};
            fchown(draft.as_file(), Some(existing.uid()), Some(existing.gid())).ok();
        }
        draft.as_file().set_permissions(existing.permissions())?;
    }
    draft.as_file().sync_data()?;
    draft.persist(&path)?;
    Ok(())
}

/// Opens an owner-only file for appending, and creates it and its folder if need be.
pub fn append_private(path: &Path) -> io::Result<File> {
    if let Some(folder) = path.parent() {
        create_folder(folder, Visibility::Owner)?;
    }
    creating(Visibility::Owner).create(true).append(true).read(true).open(path)
}

/// Waits for a lock among processes, held until the file is dropped.
///
/// `path` must be a file of its own, since [`write_atomic`] replaces the inode of what it writes.
pub fn lock(path: &Path) -> io::Result<File> {
    let file = append_private(path)?;
    file.lock()?;
    Ok(file)
}

/// Reads a regular file of at most `limit` bytes. A pipe or device, which could block for ever, is refused.
pub fn read_bounded(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "it is not a regular file"));
    }
    if metadata.len() > limit {
        let reason = format!("it is larger than the limit of {} MiB", limit >> 20);
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, reason));
    }
    fs::read(path)
}

/// Where an absolute `path` leads once symlinks and `..` are followed, even if its end does not exist yet.
pub fn resolve(path: &Path) -> PathBuf {
    const MAX_LINKS: u8 = 40;
    fn follow(path: &Path, links_left: &mut u8) -> PathBuf {
        if let Ok(real) = dunce::canonicalize(path) {
            return real;
        }
        let mut real = PathBuf::new();
        for part in path.components() {
            if part == Component::ParentDir {
                real.pop();
                continue;
            }
            real.push(part);
            if let (1.., Ok(target)) = (*links_left, fs::read_link(&real)) {
                *links_left -= 1;
                real.pop();
                real = follow(&real.join(target), links_left);
            }
        }
        real
    }
    follow(path, &mut { MAX_LINKS })
}

/// `text` as a path, with a leading `~` standing for `home`.
pub fn expand_home(text: &str, home: &Path) -> PathBuf {
    match text.strip_prefix('~') {
        Some("") => home.to_owned(),
        Some(rest) if rest.starts_with(std::path::is_separator) => {
            home.join(rest.trim_start_matches(std::path::is_separator))
        }
        _ => text.into(),
    }
}

#[cfg_attr(windows, expect(unused_variables))]
pub fn create_folder(path: &Path, visibility: Visibility) -> io::Result<()> {
    let mut builder = fs::DirBuilder::new();
    #[cfg(unix)]
    if visibility != Visibility::Usual {
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    }
    builder.recursive(true).create(path)
}

#[cfg_attr(windows, expect(unused_variables))]
fn creating(visibility: Visibility) -> OpenOptions {
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    if visibility != Visibility::Usual {
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    }
    options.write(true);
    options
}
