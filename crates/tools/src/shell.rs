//! `run_shell_command`.

use std::io::{self, Write};
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, future};
use qwen_platform::process::{self, Group};
use qwen_platform::text;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::AsyncRead;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::io::ReaderStream;

use crate::{
    Access, Builtin, Context, Output, Prepared, ToolKind, Workspace, create_output_file, field, object, parse,
};

const DEFAULT_TIMEOUT_MS: u64 = 120_000;
/// Of a longer output, this much of the start and of the end are kept.
const KEPT_BYTES: usize = 8 << 20;
const MAX_JOBS: usize = 32;
const MAX_JOB_BYTES: usize = 200 << 20;

pub const RUN: Builtin = Builtin {
    name: "run_shell_command",
    kind: ToolKind::Execute,
    description: "Run a command in a new shell (bash; cmd on Windows) with no input. Whatever it leaves running is \
                  ended, so set is_background for servers and watchers.",
    schema: || {
        let properties = json!({
            "command": field("string", ""),
            "description": field("string", "What it does, in a few words"),
            "directory": field("string", "Where to run; the workspace by default"),
            "timeout": field("integer", "Milliseconds; 120000 by default"),
            "is_background": field("boolean", "Return at once, with the path of a file that gets the output"),
        });
        object(&["command"], properties)
    },
    prepare,
};

#[derive(Deserialize)]
struct Arguments {
    command: String,
    directory: Option<String>,
    timeout: Option<u64>,
    is_background: Option<bool>,
}

fn prepare(workspace: &Arc<Workspace>, arguments: Value) -> Result<Prepared, String> {
    let Arguments { command, directory, timeout, is_background } = parse(arguments)?;
    if command.trim().is_empty() {
        return Err("The command is empty.".into());
    }
    let (workspace, directory) = (workspace.clone(), workspace.resolve(&directory.unwrap_or_default()));
    let access = Access::Shell { command: command.clone(), directory: directory.clone() };
    Ok(Prepared::new(access, &command.clone(), async move |context| {
        if is_background == Some(true) {
            return start_job(&workspace, &command, &directory).await;
        }
        let limit = Duration::from_millis(timeout.filter(|&limit| limit > 0).unwrap_or(DEFAULT_TIMEOUT_MS));
        run(Running::start(&workspace, &command, &directory)?, limit, &context).await
    }))
}

struct Running {
    group: Group,
    output: BoxStream<'static, String>,
}

impl Running {
    fn start(workspace: &Workspace, line: &str, directory: &Path) -> Result<Self, String> {
        if !directory.is_dir() {
            return Err(format!("There is no folder at {} to run in.", workspace.show(directory)));
        }
        let spawned =
            process::shell(&process::with_one_stream(line), &workspace.env, directory).and_then(|mut command| {
                command.stdin(Stdio::null());
                Group::spawn(command)
            });
        let mut group = spawned.map_err(|error| format!("Cannot start the command: {error}."))?;
        let output = stream::select(decoded(group.stdout.take()), decoded(group.stderr.take())).boxed();
        Ok(Self { group, output })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.group.terminate();
    }
}

fn decoded(pipe: Option<impl AsyncRead + Send + 'static>) -> impl futures::Stream<Item = String> + Send {
    let mut decoder = encoding_rs::UTF_8.new_decoder();
    let chunks = stream::iter(pipe).flat_map(|pipe| ReaderStream::with_capacity(pipe, 64 << 10));
    chunks.filter_map(|chunk| future::ready(chunk.ok())).map(move |chunk| {
        let mut text = String::with_capacity(decoder.max_utf8_buffer_length(chunk.len()).unwrap_or_default());
        _ = decoder.decode_to_string(&chunk, &mut text, false);
        text
    })
}

async fn run(mut running: Running, limit: Duration, context: &Context) -> Result<Output, String> {
    let Running { group, output } = &mut running;
    let mut kept = Kept::default();
    let mut keep = |chunk: String| {
        (context.on_output)(&chunk);
        kept.push(&chunk);
    };
    let until_exit = async {
        loop {
            tokio::select! {
                Some(chunk) = output.next() => keep(chunk),
                status = group.wait() => break status,
            }
        }
    };
    let status = timeout(limit, until_exit).await;
    if status.is_err() {
        group.terminate();
    }
    // What the command left running may hold its pipes open for ever.
    let (grace, mut closed) = (Instant::now() + Duration::from_millis(200), false);
    for _ in 0..256 {
        match timeout_at(grace, output.next()).await {
            Ok(Some(chunk)) => keep(chunk),
            ended => {
                closed = ended.is_ok();
                break;
            }
        }
    }
    let succeeded = matches!(status, Ok(Ok(status)) if status.success());
    let mut text = kept.into_text();
    let note = match status {
        Err(_) => format!("[Ended after its timeout of {limit:?}. Raise timeout, or set is_background.]"),
        Ok(status) if !closed || group.is_alive() => {
            format!("{}\n[What it left running was ended. To keep it, set is_background.]", ending(status))
        }
        Ok(_) if succeeded && !text.is_empty() => String::new(),
        Ok(status) => ending(status),
    };
    if !note.is_empty() && !text.is_empty() && !text.ends_with('\n') {
        text.push('\n');
    }
    Ok(Output { is_error: !succeeded, ..Output::text(text + &note) })
}

fn ending(status: io::Result<ExitStatus>) -> String {
    match status {
        Ok(status) => {
            status.code().map_or_else(|| format!("[Ended by {status}]"), |code| format!("[Exit code {code}]"))
        }
        Err(error) => format!("[Its exit code is unknown: {error}]"),
    }
}

#[derive(Default)]
struct Kept {
    head: String,
    tail: String,
    dropped: usize,
}

impl Kept {
    fn push(&mut self, chunk: &str) {
        if self.head.len() < KEPT_BYTES { &mut self.head } else { &mut self.tail }.push_str(chunk);
        if self.tail.len() > 2 * KEPT_BYTES {
            let cut = self.tail.floor_char_boundary(self.tail.len() - KEPT_BYTES);
            self.tail.drain(..cut);
            self.dropped += cut;
        }
    }

    fn into_text(mut self) -> String {
        if self.dropped > 0 {
            self.head += &format!("\n[{} bytes left out]\n", self.dropped);
        }
        text::printable(&(self.head + &self.tail)).into_owned()
    }
}

async fn start_job(workspace: &Workspace, line: &str, directory: &Path) -> Result<Output, String> {
    let mut jobs = workspace.jobs.lock().await;
    while jobs.try_join_next().is_some() {}
    if jobs.len() >= MAX_JOBS {
        return Err(format!("{MAX_JOBS} background jobs are running, which is the limit. Stop one first."));
    }
    let (path, mut log) = create_output_file(&workspace.jobs_folder, "job")
        .map_err(|error| format!("Cannot create a log in {}: {error}.", workspace.jobs_folder.display()))?;
    // With a last `&`, the exit code would be the shell's and not the job's.
    let line = line.trim_end().strip_suffix(" &").unwrap_or(line);
    let mut running = Running::start(workspace, line, directory)?;
    let id = running.group.id().unwrap_or_default();
    jobs.spawn(async move {
        let mut written = 0;
        while let Some(chunk) = running.output.next().await {
            written += chunk.len();
            if written > MAX_JOB_BYTES && log.set_len(0).is_ok() {
                written = chunk.len();
                writeln!(log, "[Earlier output was dropped]").ok();
            }
            log.write_all(chunk.as_bytes()).ok();
        }
        let status = running.group.wait().await;
        while running.group.is_alive() {
            sleep(Duration::from_secs(1)).await;
        }
        writeln!(log, "\n{}", ending(status)).ok();
    });
    Ok(Output::text(format!(
        "Started as process group {id}; stop it with `kill -- -{id}`. Its output goes to {}",
        path.display()
    )))
}
