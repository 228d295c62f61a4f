//! A server that is a child process.

use std::collections::VecDeque;
use std::io;
use std::process::ExitStatus;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use qwen_platform::process::{self, Group};
use qwen_platform::text;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{ChildStderr, ChildStdin, ChildStdout};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};

use crate::error::Fault;
use crate::inbox::{Inbox, MAX_MESSAGE, too_large};
use crate::{Failure, Launch, lock};

const TAIL_LINES: usize = 20;
/// How long a process that is going gets to finish its output, which a child of its own may hold open.
const LAST_WORDS: Duration = Duration::from_millis(300);

type Tail = Arc<Mutex<VecDeque<String>>>;
/// The sender is dropped unused if the line was not written.
type Line = (Bytes, oneshot::Sender<()>);

pub struct Stdio {
    lines: mpsc::Sender<Line>,
    stderr: Tail,
}

impl Stdio {
    pub fn spawn(inbox: &Arc<Inbox>) -> Result<Self, Failure> {
        let context = &inbox.context;
        let mut group = start(&context.launch)?;
        context.log.event(&format!("started process {}", group.id().unwrap_or_default()));
        let (Some(stdin), Some(stdout), Some(stderr)) = (group.stdin.take(), group.stdout.take(), group.stderr.take())
        else {
            return Err(Failure::new("its streams could not be opened"));
        };
        let (lines, queue) = mpsc::channel(64);
        let tail = Tail::default();
        let writer = tokio::spawn(write(stdin, queue, inbox.clone()));
        context.processes.spawn(attend(group, writer, (stdout, stderr), tail.clone(), inbox.clone()));
        Ok(Self { lines, stderr: tail })
    }

    pub async fn send(&self, line: Bytes, inbox: &Inbox) -> Result<(), Fault> {
        let (done, written) = oneshot::channel();
        self.lines.send((line, done)).await.ok();
        match written.await {
            Ok(()) => Ok(()),
            Err(_) => Err(Fault::Unsent(inbox.ended().await.failure())),
        }
    }

    /// Queues a line without waiting, so that it goes out even if the connection closes next.
    pub fn try_send(&self, line: Bytes) -> bool {
        self.lines.try_send((line, oneshot::channel().0)).is_ok()
    }

    pub fn stderr(&self) -> Vec<String> {
        lock(&self.stderr).iter().cloned().collect()
    }
}

fn start(launch: &Launch) -> Result<Group, Failure> {
    let program = launch.entry.command.as_deref().unwrap_or_default();
    if !launch.cwd.is_dir() {
        let reason = format!("its folder {} does not exist", launch.cwd.display());
        return Err(Failure::new(reason).hint("correct `cwd`, which starts from the project's root"));
    }
    let mut command =
        process::command(program, &launch.full_env(), &launch.cwd).map_err(|_| not_found(program, launch))?;
    command.args(&launch.entry.args);
    Group::spawn(command).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => {
            Failure::new(format!("the interpreter of `{program}` was not found")).hint("check its first line, `#!...`")
        }
        _ => Failure::new(format!("`{program}` cannot be run: {error}")),
    })
}

fn not_found(program: &str, launch: &Launch) -> Failure {
    let is_path = program.contains(std::path::is_separator);
    if is_path && launch.cwd.join(program).is_file() {
        return Failure::new(format!("`{program}` is not executable")).hint("run `chmod +x` on it");
    }
    let place = if is_path { format!("from {}", launch.cwd.display()) } else { "on PATH".into() };
    Failure::new(format!("the program `{program}` was not found {place}")).hint(match program {
        _ if program.contains(' ') => "put only the program in `command`, and its arguments in `args`",
        "npx" | "node" => "install Node.js, or give the full path in `command`",
        "uvx" | "uv" => "install uv, or give the full path in `command`",
        "python" => "try `python3`, or give the full path in `command`",
        _ => "install it, or give its full path in `command`",
    })
}

/// Watches the process until it or the connection ends, and then sees it off.
async fn attend(
    mut group: Group,
    mut writer: tokio::task::JoinHandle<()>,
    (stdout, stderr): (ChildStdout, ChildStderr),
    tail: Tail,
    inbox: Arc<Inbox>,
) {
    let mut reader = tokio::spawn(read(stdout, inbox.clone()));
    let mut drainer = tokio::spawn(drain(stderr, tail.clone(), inbox.clone()));
    tokio::select! {
        _ = group.wait() => drop(timeout(LAST_WORDS, &mut reader).await),
        _ = &mut reader => {}
        _ = &mut writer => drop(timeout(LAST_WORDS, &mut reader).await),
        () = inbox.closed.cancelled() => {}
    }
    if !inbox.closed.is_cancelled() {
        let status = timeout(4 * LAST_WORDS, group.wait()).await;
        timeout(LAST_WORDS, &mut drainer).await.ok();
        let reason = status.ok().and_then(Result::ok).map_or_else(|| "it closed its stdin or stdout".into(), describe);
        inbox.close(Failure { stderr: lock(&tail).iter().cloned().collect(), ..Failure::new(reason) });
    }
    group.end();
    timeout(Duration::from_secs(5), group.wait()).await.ok();
    reader.abort();
    drainer.abort();
}

fn describe(status: ExitStatus) -> String {
    status.code().map_or_else(|| format!("it was ended by {status}"), |code| format!("it exited with code {code}"))
}

async fn write(mut stdin: ChildStdin, mut queue: mpsc::Receiver<Line>, inbox: Arc<Inbox>) {
    let _farewell = inbox.context.shared.farewells.enter();
    let pump = async {
        while let Some((line, done)) = queue.recv().await {
            stdin.write_all(&line).await?;
            done.send(()).ok();
        }
        io::Result::Ok(())
    };
    tokio::select! {
        biased;
        _ = pump => {}
        () = inbox.closed.cancelled() => {}
    }
}

async fn read(stdout: ChildStdout, inbox: Arc<Inbox>) {
    let mut stdout = BufReader::with_capacity(32 << 10, stdout);
    while !inbox.closed.is_cancelled() {
        let mut line = Vec::new();
        // The limit leaves room for a CRLF.
        match (&mut stdout).take(MAX_MESSAGE as u64 + 2).read_until(b'\n', &mut line).await {
            Ok(0) | Err(_) => return,
            Ok(length) if length > MAX_MESSAGE && !line.ends_with(b"\n") => inbox.close(Failure::new(too_large())),
            Ok(_) => _ = inbox.receive(&text::decode(&line)),
        }
        tokio::task::consume_budget().await;
    }
    // A server that is leaving must not die of a closed pipe before it has cleaned up.
    tokio::io::copy_buf(&mut stdout, &mut tokio::io::sink()).await.ok();
}

async fn drain(mut stderr: ChildStderr, tail: Tail, inbox: Arc<Inbox>) {
    const CHUNK: usize = 16 << 10;
    let log = &inbox.context.log;
    let mut held = Vec::new();
    loop {
        // A line waits a moment for its end, so that a secret in it is masked whole.
        let patience = if held.is_empty() { Duration::MAX } else { LAST_WORDS };
        held.reserve(1 << 10);
        let read = timeout(patience, stderr.read_buf(&mut held)).await.map(Result::unwrap_or_default);
        let whole = match (&read, memchr::memrchr(b'\n', &held)) {
            (Ok(1..), Some(end)) => end + 1,
            (Ok(1..), None) if held.len() < CHUNK => continue,
            _ => held.len(),
        };
        if whole > 0 {
            let lines = log.mask(&text::decode(&held[..whole]));
            log.write("stderr", &lines);
            let last: Vec<_> = lines.lines().rev().filter(|line| !line.trim().is_empty()).take(TAIL_LINES).collect();
            let mut tail = lock(&tail);
            tail.extend(last.iter().rev().map(|line| line[..line.floor_char_boundary(500)].to_owned()));
            let excess = tail.len().saturating_sub(TAIL_LINES);
            tail.drain(..excess);
        }
        held.drain(..whole);
        match read {
            Ok(0) => return,
            // An endless flood costs the server time, and us little.
            Ok(read) if read >= held.capacity() / 2 => {
                held.reserve((2 * read).min(CHUNK));
                sleep(Duration::from_millis(1)).await;
            }
            _ => {}
        }
    }
}
