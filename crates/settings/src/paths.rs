//! Where files live.

use std::path::{Path, PathBuf};

use qwen_platform::{Env, file};

use crate::Error;

#[derive(Clone, Debug)]
pub struct Paths {
    pub cwd: PathBuf,
    pub home: PathBuf,
    /// The nearest folder with project settings, from `cwd` up to the root of its git repository; else `cwd`.
    pub project: PathBuf,
    pub git_root: Option<PathBuf>,
    /// `~/.qwen`, which we share with Qwen Code.
    pub qwen: PathBuf,
    /// Our own folder for conversations, logs and caches.
    pub state: PathBuf,
    pub(crate) system: PathBuf,
    pub(crate) system_defaults: PathBuf,
    pub(crate) approvals: PathBuf,
    pub(crate) trusted_folders: PathBuf,
}

const OWN_FOLDER: &str = "qwen-rs";
const SYSTEM_FOLDER: &str = if cfg!(target_os = "macos") {
    "/Library/Application Support/QwenCode"
} else if cfg!(windows) {
    r"C:\ProgramData\qwen-code"
} else {
    "/etc/qwen-code"
};

impl Paths {
    pub fn new(env: &Env, cwd: &Path) -> Result<Self, Error> {
        let cwd = file::resolve(cwd);
        let home = env.first(&["HOME", "USERPROFILE"]).map(PathBuf::from).or_else(std::env::home_dir);
        let home = home.ok_or_else(|| Error::refused("there is no home folder", "set HOME"))?;
        let home = file::resolve(&cwd.join(home));
        let named = |name| env.first(&[name]).map(|path| cwd.join(file::expand_home(path, &home)));
        let qwen = named("QWEN_HOME").unwrap_or_else(|| home.join(".qwen"));
        let git_root = cwd.ancestors().find(|folder| folder.join(".git").exists()).map(Path::to_owned);
        let project = cwd
            .ancestors()
            .take_while(|folder| git_root.as_ref().is_some_and(|root| folder.starts_with(root)) && *folder != home)
            .find(|folder| folder.join(".qwen/settings.json").exists() || folder.join(".mcp.json").exists())
            .unwrap_or(&cwd)
            .to_owned();
        let system = |name| Path::new(SYSTEM_FOLDER).join(name);
        Ok(Self {
            state: named("QWEN_RUNTIME_DIR").unwrap_or_else(|| qwen.clone()).join(OWN_FOLDER),
            system: named("QWEN_CODE_SYSTEM_SETTINGS_PATH").unwrap_or_else(|| system("settings.json")),
            system_defaults: named("QWEN_CODE_SYSTEM_DEFAULTS_PATH").unwrap_or_else(|| system("system-defaults.json")),
            approvals: named("QWEN_CODE_MCP_APPROVALS_PATH").unwrap_or_else(|| qwen.join("mcpApprovals.json")),
            trusted_folders: named("QWEN_CODE_TRUSTED_FOLDERS_PATH")
                .unwrap_or_else(|| qwen.join("trustedFolders.json")),
            cwd,
            home,
            project,
            git_root,
            qwen,
        })
    }

    pub fn user_settings(&self) -> PathBuf {
        self.qwen.join("settings.json")
    }

    /// `None` in the home folder, where it would be the user's own file.
    pub fn project_settings(&self) -> Option<PathBuf> {
        let path = self.project.join(".qwen/settings.json");
        (file::resolve(&path) != file::resolve(&self.user_settings())).then_some(path)
    }

    pub(crate) fn mcp_json(&self) -> PathBuf {
        self.project.join(".mcp.json")
    }

    pub(crate) fn own_rules_file(&self) -> PathBuf {
        self.qwen.join(OWN_FOLDER).join("project-rules.json")
    }

    /// One lock for all edits, so that no lock file lands in a project.
    pub(crate) fn lock(&self) -> PathBuf {
        self.qwen.join(OWN_FOLDER).join("settings.lock")
    }

    /// `path` as a person would type it here.
    pub fn short(&self, path: &Path) -> String {
        match (path.strip_prefix(&self.cwd), path.strip_prefix(&self.home)) {
            (Ok(inside), _) if self.cwd != self.home && path != self.cwd => inside.display().to_string(),
            (_, Ok(inside)) => Path::new("~").join(inside).components().as_path().display().to_string(),
            _ => path.display().to_string(),
        }
    }
}
