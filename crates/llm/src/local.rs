//! A model on this machine: `llama-server`, started for one run and ended with it.

use std::collections::VecDeque;
use std::path::Path;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::StreamExt;
use qwen_platform::Env;
use qwen_platform::http::Http;
use qwen_platform::process::{self, Group};
use qwen_platform::text::{decode, printable, summary};
use serde_json::Value;
use tokio::io::AsyncRead;
use tokio::task::JoinSet;
use tokio_util::codec::{AnyDelimiterCodec, FramedRead};

use crate::{Api, GenerationConfig, Modalities, ModelConfig, lock};

/// Trained for tool use, answers without a long think first, and at 2.5 GB fits a laptop with 8 GB.
pub const DEFAULT_MODEL: &str = "unsloth/Qwen3-4B-Instruct-2507-GGUF:Q4_K_M";
/// The model's own window can need tens of gigabytes.
const DEFAULT_WINDOW: &str = "16384";
const LOG_LINES: usize = 12;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "llama-server is not on PATH; install llama.cpp with `brew install llama.cpp`, `winget install llama.cpp` or \
         `conda install -c conda-forge llama.cpp`"
    )]
    NotInstalled,
    #[error("there is no model file at {0}; name a GGUF file, or a hub model such as {DEFAULT_MODEL}")]
    NoSuchModel(String),
    #[error("cannot start llama-server: {0}")]
    Start(#[from] std::io::Error),
    #[error(
        "llama-server ended ({status}) before the model was ready; check the model's name and the free memory. It said:\n{log}"
    )]
    Exited { status: std::process::ExitStatus, log: String },
}

/// The running server, which ends when this is dropped.
pub struct Server {
    group: Group,
    readers: JoinSet<()>,
}

impl Drop for Server {
    fn drop(&mut self) {
        self.group.terminate();
    }
}

/// Starts `model`, a GGUF file or a hub name, and waits until it answers. Dropping the future ends the server.
///
/// `on_progress` gets a line of printable text each time the state of the download or load changes.
/// `LLAMA_ARG_*` variables in `env` tune the server.
pub async fn start(
    model: Option<&str>,
    env: &Env,
    cwd: &Path,
    http: &Http,
    mut on_progress: impl FnMut(&str),
) -> Result<(Server, ModelConfig), Error> {
    let model = model.filter(|model| !model.is_empty()).unwrap_or(DEFAULT_MODEL);
    let file = cwd.join(model);
    let is_hub_name =
        model.split('/').count() == 2 && model.starts_with(char::is_alphanumeric) && !model.ends_with(".gguf");
    if !file.is_file() && !is_hub_name {
        return Err(Error::NoSuchModel(printable(model).into()));
    }
    let mut command = process::command("llama-server", env, cwd).map_err(|_| Error::NotInstalled)?;
    let name = if file.is_file() {
        command.arg("--model").arg(&file);
        file.file_stem().unwrap_or_default().to_string_lossy().into_owned()
    } else {
        command.args(["--hf-repo", model]);
        model.to_owned()
    };
    let port = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    // The key keeps out web pages and other users. On the command line they could read it.
    let key = uuid::Uuid::new_v4().simple().to_string();
    command.args(["--host", "127.0.0.1", "--port", &port.to_string(), "--jinja", "--parallel", "1"]);
    command
        .env("LLAMA_API_KEY", &key)
        .env("LLAMA_ARG_CTX_SIZE", env.first(&["LLAMA_ARG_CTX_SIZE"]).unwrap_or(DEFAULT_WINDOW));
    command.stdin(Stdio::null());

    let mut group = Group::spawn(command)?;
    let log = Arc::new(Mutex::new(VecDeque::new()));
    let mut readers = JoinSet::new();
    readers.spawn(follow(group.stdout.take(), log.clone()));
    readers.spawn(follow(group.stderr.take(), log.clone()));
    let mut server = Server { group, readers };
    let origin = format!("http://127.0.0.1:{port}");
    let mut shown = String::new();
    let facts = loop {
        let state = match downloaded(model, env) {
            Some(megabytes) => {
                format!("Downloading {}: {} MB", printable(&name), megabytes)
            }
            None => format!("Loading {}", printable(&name)),
        };
        if state != shown {
            on_progress(&state);
            shown = state;
        }
        if let Ok(status) = tokio::time::timeout(Duration::from_millis(100), server.group.wait()).await {
            let last_words = std::mem::take(&mut server.readers).join_all();
            tokio::time::timeout(Duration::from_secs(1), last_words).await.ok();
            return Err(Error::Exited { status: status?, log: lock(&log).make_contiguous().join("\n") });
        }
        if let Some(facts) = properties(http, &origin, &key).await {
            break facts;
        }
    };
    let takes = |kind: &str| facts["modalities"][kind].as_bool();
    let generation = GenerationConfig {
        context_window_size: facts["default_generation_settings"]["n_ctx"].as_u64(),
        modalities: Modalities { image: takes("vision"), audio: takes("audio"), ..Modalities::default() },
        ..GenerationConfig::default()
    };
    Ok((
        server,
        ModelConfig { api: Api::Chat, base_url: format!("{origin}/v1"), api_key: Some(key), model: name, generation },
    ))
}

/// The server's description of the model, which it gives once that is loaded.
async fn properties(http: &Http, origin: &str, key: &str) -> Option<Value> {
    let url = format!("{origin}/props").parse().ok()?;
    let request = http.client(&url).await.ok()?.get(url).bearer_auth(key).timeout(Duration::from_secs(5));
    request.send().await.ok()?.error_for_status().ok()?.json().await.ok()
}

/// Megabytes of the unfinished files of `model` in the hub's cache. The server shows progress only on a terminal.
fn downloaded(model: &str, env: &Env) -> Option<u64> {
    let places: [(&[&str], &str); 4] = [
        (&["LLAMA_CACHE", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"], ""),
        (&["HF_HOME"], "hub"),
        (&["XDG_CACHE_HOME"], "huggingface/hub"),
        (&["HOME", "USERPROFILE"], ".cache/huggingface/hub"),
    ];
    let cache = places.iter().find_map(|(names, rest)| Some(Path::new(env.first(names)?).join(rest)))?;
    let repository = format!("models--{}", model.split(':').next()?.replace('/', "--"));
    let files = cache.join(repository).join("blobs").read_dir().ok()?.flatten();
    let unfinished = files.filter(|file| file.path().extension().is_some_and(|end| end == "downloadInProgress"));
    unfinished
        .filter_map(|file| Some(file.metadata().ok()?.len()))
        .reduce(u64::saturating_add)
        .map(|bytes| bytes / 1_000_000)
}

/// Drains `output` for as long as the server runs, keeping its last lines.
async fn follow(output: Option<impl AsyncRead + Unpin>, log: Arc<Mutex<VecDeque<String>>>) {
    let Some(output) = output else { return };
    let mut lines =
        FramedRead::new(output, AnyDelimiterCodec::new_with_max_length(b"\r\n".into(), Vec::new(), 1 << 20));
    while let Some(Ok(line)) = lines.next().await {
        let line = summary(&printable(&decode(&line)), 300);
        let mut log = lock(&log);
        if !line.is_empty() {
            log.push_back(line);
        }
        if log.len() > LOG_LINES {
            log.pop_front();
        }
    }
    tokio::io::copy(lines.get_mut(), &mut tokio::io::sink()).await.ok();
}
