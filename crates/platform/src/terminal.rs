//! What a program that holds the terminal needs of the system: job control, the editor and the clipboard.

use std::io::{self, Write};
use std::path::Path;
use std::process::Stdio;

use crate::{Env, process, signal};

/// As [`signal::ending`], and also for the signals that would otherwise leave the terminal in raw mode.
#[cfg(unix)]
pub fn ending() -> io::Result<impl Future<Output = u8> + Send> {
    use tokio::signal::unix::{SignalKind, signal};
    let (usual, mut hangup, mut quit) = (signal::ending()?, signal(SignalKind::hangup())?, signal(SignalKind::quit())?);
    Ok(async move {
        tokio::select! {
            code = usual => code,
            _ = hangup.recv() => 129,
            _ = quit.recv() => 131,
        }
    })
}

#[cfg(windows)]
pub use signal::ending;

/// Stops this job as Ctrl-Z does, and returns when the shell continues it. Windows has no such thing.
pub fn suspend() {
    #[cfg(unix)]
    rustix::process::kill_current_process_group(rustix::process::Signal::TSTP).ok();
}

/// Resolves when this job is continued with the terminal out of raw mode, as after a stop sent from outside.
pub async fn continued() {
    #[cfg(unix)]
    {
        use rustix::termios::{LocalModes, tcgetattr};
        use tokio::signal::unix::{SignalKind, signal};
        let mut signals = signal(SignalKind::from_raw(rustix::process::Signal::CONT.as_raw()));
        while let Ok(signals) = &mut signals
            && signals.recv().await.is_some()
        {
            if tcgetattr(io::stdout()).is_ok_and(|modes| modes.local_modes.contains(LocalModes::ICANON)) {
                return;
            }
        }
    }
    std::future::pending().await
}

/// Runs the user's editor on `file`, on our terminal, and waits for it.
pub fn edit(file: &Path, env: &Env, cwd: &Path) -> io::Result<()> {
    let editor = env.first(&["VISUAL", "EDITOR"]).unwrap_or(if cfg!(windows) { "notepad" } else { "vi" });
    let line = format!("{editor} {}", if cfg!(windows) { "\"%QWEN_DRAFT%\"" } else { "\"$QWEN_DRAFT\"" });
    let mut command = process::shell(&line, env, cwd)?.into_std();
    command.env("QWEN_DRAFT", file).stdin(Stdio::inherit()).stdout(Stdio::inherit()).stderr(Stdio::inherit());
    let status = command.status()?;
    if status.success() { Ok(()) } else { Err(io::Error::other(format!("`{editor}` ended with {status}"))) }
}

/// Hands `text` to the desktop's clipboard program, if there is one, without waiting for it.
pub fn copy(text: String, env: &Env) {
    let (program, args): (_, &[&str]) = match () {
        () if cfg!(target_os = "macos") => ("pbcopy", &[]),
        () if env.first(&["WAYLAND_DISPLAY"]).is_some() => ("wl-copy", &[]),
        () if env.first(&["DISPLAY"]).is_some() => ("xclip", &["-selection", "clipboard"]),
        () => return,
    };
    let Ok(command) = process::command(program, env, &std::env::temp_dir()) else { return };
    std::thread::spawn(move || {
        let mut child = command.into_std().args(args).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        child.stdin.take().map(|mut input| input.write_all(text.as_bytes()));
        child.wait()
    });
}
