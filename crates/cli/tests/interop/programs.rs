//! Finding and starting what `interop/install` installed.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use qwen_testkit::{Output, Sandbox, eventually};
use serde_json::{Value, json};

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

/// A path in the install folder, such as `node_modules/@qwen-code/sdk` or `venv/bin/python`.
pub fn installed(path: &str) -> PathBuf {
    let folder = std::env::var_os("QWEN_INTEROP_DIR").map_or_else(|| repository("target/interop"), PathBuf::from);
    assert!(folder.join(path).exists(), "{path} is not in {}; run interop/install", folder.display());
    folder.join(path)
}

/// A sandbox with `node`, `python` and the installed packages' programs on its PATH. `qwen` there is Qwen Code.
pub fn sandbox() -> Sandbox {
    let mut sandbox = qwen_testkit::sandbox!();
    let folders = ["venv/bin", "conda/bin", "node_modules/.bin"].map(|folder| installed(folder).display().to_string());
    let path = format!("{}:{}", folders.join(":"), sandbox.env["PATH"]);
    sandbox.set("PATH", path).set("FASTMCP_CHECK_FOR_UPDATES", "off");
    sandbox
}

/// A real server and its entry for `mcpServers`. Dropping it ends a remote one.
pub struct RealServer {
    pub entry: Value,
    _process: Option<Background>,
}

/// A process that ends when this is dropped.
pub struct Background(pub Child);

impl Drop for Background {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

/// `@modelcontextprotocol/server-everything` over `stdio`, `http` or `sse`.
pub fn everything(sandbox: &Sandbox, transport: &str) -> RealServer {
    if transport == "stdio" {
        return local(json!({"command": "mcp-server-everything"}));
    }
    remote(transport, |port| {
        let mut command = sandbox.program("mcp-server-everything");
        command.arg(if transport == "http" { "streamableHttp" } else { "sse" }).env("PORT", port);
        command
    })
}

/// A script of `interop/servers` over `http`, `https` or `sse`, or over stdio with any other word as its argument.
pub fn python_server(sandbox: &Sandbox, script: &str, transport: &str) -> RealServer {
    let script = repository("interop/servers").join(script);
    if !["http", "https", "sse"].contains(&transport) {
        return local(json!({"command": "python", "args": [script, transport]}));
    }
    remote(transport, |port| {
        let mut command = sandbox.program("python");
        command.arg(script).args([transport, port]);
        command
    })
}

/// The timeouts here allow for a loaded machine.
fn local(mut entry: Value) -> RealServer {
    entry["discoveryTimeoutMs"] = 120_000.into();
    RealServer { entry, _process: None }
}

fn remote(transport: &str, command: impl FnOnce(&str) -> Command) -> RealServer {
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let mut command = command(&address.port().to_string());
    let process = Background(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
    eventually("the server listens", || TcpStream::connect(address).is_ok());
    let (key, path) = if transport == "sse" { ("url", "sse") } else { ("httpUrl", "mcp") };
    let scheme = if transport == "https" { "https" } else { "http" };
    let entry = json!({key: format!("{scheme}://{address}/{path}"), "discoveryTimeoutMs": 60_000});
    RealServer { entry, _process: Some(process) }
}

/// Runs `qwen` with these words at a terminal, on which `typed` is typed. All its output is in `stdout`.
pub fn at_terminal(sandbox: &Sandbox, words: &str, typed: &str) -> Output {
    let mut script = sandbox.program("script");
    script.args(["-qec", &format!("'{}' {words}", sandbox.binary.display()), "/dev/null"]);
    let mut child = script.stdin(Stdio::piped()).spawn().unwrap();
    let mut keyboard = child.stdin.take().unwrap();
    keyboard.write_all(typed.as_bytes()).unwrap();
    Output::of(child)
}
