//! A scratch home and project in which the real binary runs with a cleared environment.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

pub struct Sandbox {
    _root: TempDir,
    pub binary: PathBuf,
    pub home: PathBuf,
    pub project: PathBuf,
    pub env: BTreeMap<String, String>,
}

/// A [`Sandbox`] for the `qwen` binary that Cargo built for this test.
#[macro_export]
macro_rules! sandbox {
    () => {
        $crate::Sandbox::new(env!("CARGO_BIN_EXE_qwen"))
    };
}

impl Sandbox {
    pub fn new(binary: impl Into<PathBuf>) -> Self {
        let root = tempfile::Builder::new().prefix("qwen").tempdir().unwrap();
        let real = root.path().canonicalize().unwrap();
        let (home, project) = (real.join("home"), real.join("project"));
        fs::create_dir(&home).unwrap();
        fs::create_dir(&project).unwrap();
        let inside = |name: &str| real.join(name).display().to_string();
        let env = [
            ("HOME", inside("home")),
            ("PATH", std::env::var("PATH").unwrap()),
            ("QWEN_CODE_SYSTEM_SETTINGS_PATH", inside("system.json")),
            ("QWEN_CODE_SYSTEM_DEFAULTS_PATH", inside("system-defaults.json")),
        ];
        let env = env.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
        Self { _root: root, binary: binary.into(), home, project, env }
    }

    pub fn set(&mut self, name: &str, value: impl ToString) -> &mut Self {
        self.env.insert(name.to_owned(), value.to_string());
        self
    }

    /// Points the `OPENAI_*` variables at `base_url`.
    pub fn use_model(&mut self, base_url: &str) -> &mut Self {
        self.set("OPENAI_BASE_URL", base_url).set("OPENAI_API_KEY", "sk-model-key").set("OPENAI_MODEL", "test-model")
    }

    /// `~/name` is in the home folder; any other name starts from the project.
    pub fn path(&self, name: &str) -> PathBuf {
        name.strip_prefix("~/").map_or_else(|| self.project.join(name), |name| self.home.join(name))
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    #[track_caller]
    pub fn read_json(&self, name: &str) -> Value {
        serde_json::from_str(&self.read(name)).unwrap()
    }

    /// Writes the user's settings.
    pub fn settings(&self, settings: Value) -> &Self {
        self.write("~/.qwen/settings.json", format!("{settings:#}"));
        self
    }

    /// Any program, set up to run in the project with no input.
    pub fn program(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.env_clear().envs(&self.env).current_dir(&self.project);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = self.program(&self.binary);
        command.args(args);
        command
    }

    pub fn run(&self, args: &[&str]) -> Output {
        Output::of(self.command(args).spawn().unwrap())
    }

    pub fn run_with_input(&self, args: &[&str], input: impl AsRef<[u8]>) -> Output {
        let mut child = self.command(args).stdin(Stdio::piped()).spawn().unwrap();
        let (mut stdin, input) = (child.stdin.take().unwrap(), input.as_ref().to_owned());
        std::thread::spawn(move || stdin.write_all(&input));
        Output::of(child)
    }

    /// Runs a line in `sh`, where `qwen` is the binary.
    pub fn shell(&self, line: &str) -> Output {
        let path = format!("{}:{}", self.binary.parent().unwrap().display(), self.env["PATH"]);
        Output::of(self.program("sh").env("PATH", path).args(["-ec", line]).spawn().unwrap())
    }
}

#[derive(Debug)]
pub struct Output {
    /// `None` if a signal ended the process.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub fn of(child: Child) -> Self {
        let output = child.wait_with_output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0)
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "stdout:\n{}\nstderr:\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert!(self.stdout.contains(text), "no {text:?} in stdout:\n{}\nstderr:\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn warns(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "no {text:?} in stderr:\n{}\nstdout:\n{}", self.stderr, self.stdout);
        self
    }

    /// Asserts that neither stream holds `text`.
    #[track_caller]
    pub fn hides(self, text: &str) -> Self {
        assert!(!self.stdout.contains(text) && !self.stderr.contains(text), "{text:?} shows in {self:#?}");
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error} in {self:#?}"))
    }
}

/// Waits for `condition`. The deadline only turns a hang into a failure; it measures nothing.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Whether a process exists and is no zombie.
pub fn is_running(pid: u32) -> bool {
    let state = Command::new("ps").args(["-o", "stat=", "-p", &pid.to_string()]).output().unwrap().stdout;
    !matches!(state.trim_ascii_start().first(), None | Some(b'Z'))
}
