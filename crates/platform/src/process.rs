//! Child processes that never outlive us, and neither do their children.

use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::process::{ExitStatus, Stdio};

use process_wrap::tokio::{ChildWrapper, CommandWrap};
use tokio::process::{ChildStderr, ChildStdin, ChildStdout, Command};

use crate::Env;

/// A command for `program` with exactly `env`, and all three streams piped.
///
/// The program is looked up in the `PATH` of `env`, with `PATHEXT` on Windows, where `npx` is a `.cmd` file.
/// The error is of kind `NotFound` if there is none.
pub fn command(program: impl AsRef<OsStr>, env: &Env, cwd: &Path) -> io::Result<Command> {
    let search_path = env.get("PATH").unwrap_or("/usr/local/bin:/usr/bin:/bin");
    let found = which::which_in(program, Some(search_path), cwd).map_err(|_| io::ErrorKind::NotFound)?;
    let mut command = Command::new(found);
    command.env_clear().envs(env.iter()).current_dir(cwd);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    Ok(command)
}

/// A [`command`] that runs `line` in bash, or in `cmd` on Windows.
pub fn shell(line: &str, env: &Env, cwd: &Path) -> io::Result<Command> {
    #[cfg(unix)]
    {
        let mut shell = command("bash", env, cwd).or_else(|_| command("/bin/sh", env, cwd))?;
        shell.args(["-c", line]);
        Ok(shell)
    }
    #[cfg(windows)]
    {
        let mut shell = command("cmd", env, cwd)?;
        shell.args(["/d", "/s", "/c"]).raw_arg(format!("\"{line}\""));
        Ok(shell)
    }
}

/// `line` with its stderr sent to stdout where the shell can do that, so that the two keep their order.
pub fn with_one_stream(line: &str) -> String {
    if cfg!(unix) { format!("exec 2>&1; {line}") } else { line.into() }
}

/// A child and all that it starts.
///
/// When this is dropped, or we die in any way, the group has a second to leave, then gets SIGTERM, and SIGKILL
/// two seconds later. Nobody waits for that.
pub struct Group {
    child: Box<dyn ChildWrapper>,
    /// Until the group has been handed to the watchdog to end.
    #[cfg(unix)]
    id: Option<u32>,
    pub stdin: Option<ChildStdin>,
    pub stdout: Option<ChildStdout>,
    pub stderr: Option<ChildStderr>,
}

impl Group {
    pub fn spawn(command: Command) -> io::Result<Self> {
        let mut command = CommandWrap::from(command);
        // A session of its own keeps the child off our terminal, where it could draw or read keys.
        #[cfg(unix)]
        command.wrap(process_wrap::tokio::ProcessSession);
        #[cfg(windows)]
        command.wrap(process_wrap::tokio::KillOnDrop).wrap(process_wrap::tokio::JobObject);
        #[cfg(unix)]
        watchdog::start()?;
        let mut child = command.spawn()?;
        #[cfg(unix)]
        let id = child.id().inspect(|&id| watchdog::tell("watch", &[id])).ok_or(io::ErrorKind::NotFound)?;
        Ok(Self {
            stdin: child.stdin().take(),
            stdout: child.stdout().take(),
            stderr: child.stderr().take(),
            child,
            #[cfg(unix)]
            id: Some(id),
        })
    }

    pub fn id(&self) -> Option<u32> {
        self.child.id()
    }

    /// Waits for the child itself, not for what it left running. Cancel-safe.
    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        self.child.inner_mut().wait().await
    }

    /// Whether anything of the group still runs. On Windows that is not known.
    pub fn is_alive(&self) -> bool {
        #[cfg(unix)]
        return self
            .id
            .and_then(|id| rustix::process::Pid::from_raw(id.cast_signed()))
            .is_some_and(|group| rustix::process::test_kill_process_group(group).is_ok());
        #[cfg(windows)]
        false
    }

    /// Asks the whole group to end now, without the second of grace.
    pub fn terminate(&mut self) {
        #[cfg(unix)]
        self.child.signal(rustix::process::Signal::TERM.as_raw()).ok();
        #[cfg(windows)]
        self.child.start_kill().ok();
    }

    /// Does what dropping does, for a caller that still wants to [`wait`](Self::wait).
    pub fn end(&mut self) {
        #[cfg(unix)]
        if let Some(id) = self.id.take() {
            watchdog::end(id);
        }
        #[cfg(windows)]
        self.terminate();
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.end();
    }
}

/// Opens `url` with `$BROWSER` or the system's browser, which outlives us. Returns whether one was started.
pub fn open_browser(url: &url::Url, env: &Env) -> bool {
    let has_display = env.first(&["DISPLAY", "WAYLAND_DISPLAY", "WSL_DISTRO_NAME"]).is_some();
    let line = match env.first(&["BROWSER"]) {
        Some(line) => line,
        None if cfg!(windows) => "rundll32 url.dll,FileProtocolHandler",
        None if cfg!(target_os = "macos") => "open",
        None if has_display => "xdg-open",
        None => return false,
    };
    // It is a path, which may hold spaces, or else a command line with `%s` where the URL goes.
    let words = if Path::new(line).is_file() { vec![line] } else { line.split_whitespace().collect() };
    let Some((program, args)) = words.split_first() else { return false };
    let Ok(mut browser) = command(program, env, &std::env::temp_dir()) else { return false };
    browser.args(args.iter().map(|arg| arg.replace("%s", url.as_str())));
    browser.args((!line.contains("%s")).then_some(url.as_str()));
    #[cfg(unix)]
    browser.process_group(0);
    browser.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().is_ok()
}

/// A small shell process that ends our process groups, since nothing inside us runs after `kill -9`.
/// It learns of our death when its input closes. There is one for the whole process, as there is one death.
/// `pkill`, where there is one, finds those in a child's session that made a group of their own, as `timeout` does.
#[cfg(unix)]
mod watchdog {
    use std::io::{self, Write};
    use std::os::unix::process::CommandExt;
    use std::process::{Child, Command, Stdio};
    use std::sync::Mutex;
    use std::time::Duration;

    const SCRIPT: &str = r#"trap '' HUP INT TERM
send() {
  signal=$1; shift; missed=1; sessions=
  for group; do kill -s "$signal" -- "-$group" && missed=0; sessions=$sessions${sessions:+,}$group; done
  [ "$signal$missed" = 00 ] || pkill "-$signal" -s "$sessions" || return $missed
}
linger() { ticks=$1; shift; while send 0 "$@"; do [ $((ticks -= 1)) -ge 0 ] || return 0; sleep 0.1; done; return 1; }
end() { linger 10 "$@" && send TERM "$@" && linger 20 "$@" && send KILL "$@"; }
groups=' '
while read -r verb ids; do
  case $verb in
    watch) groups="$groups$ids ";;
    end) end $ids & for id in $ids; do groups="${groups%% $id *} ${groups#* $id }"; done;;
  esac
done
end $groups"#;

    static WATCHDOG: Mutex<Option<Child>> = Mutex::new(None);
    static ENDING: Mutex<Vec<u32>> = Mutex::new(Vec::new());

    pub fn start() -> io::Result<()> {
        let mut watchdog = crate::lock(&WATCHDOG);
        if watchdog.is_none() {
            let mut shell = Command::new("/bin/sh");
            shell
                .args(["-c", SCRIPT, "qwen-watchdog"])
                .env_clear()
                .envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
            shell.current_dir("/").process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
            *watchdog = Some(shell.spawn()?);
        }
        Ok(())
    }

    /// Groups that end at about the same time go together, since each batch costs a look at every process.
    pub fn end(group: u32) {
        let mut ending = crate::lock(&ENDING);
        ending.push(group);
        if ending.len() == 1 {
            std::thread::spawn(|| {
                std::thread::sleep(Duration::from_millis(100));
                let batch = std::mem::take(&mut *crate::lock(&ENDING));
                tell("end", &batch);
            });
        }
    }

    pub fn tell(verb: &str, groups: &[u32]) {
        let ids: String = groups.iter().map(|id| format!(" {id}")).collect();
        let mut watchdog = crate::lock(&WATCHDOG);
        if let Some(input) = watchdog.as_mut().and_then(|shell| shell.stdin.as_mut()) {
            input.write_all(format!("{verb}{ids}\n").as_bytes()).ok();
        }
    }
}
