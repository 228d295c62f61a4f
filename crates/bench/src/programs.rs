//! How each program is set up and started, with its best settings.

use std::path::PathBuf;
use std::process::Command;

use qwen_testkit::Sandbox;
use serde_json::{Map, Value, json};

use crate::installed;
use crate::model::Turn;

#[derive(Clone, Copy, PartialEq)]
pub enum Program {
    Ours,
    QwenCode,
    Codex,
    Opencode,
    Floor,
}

impl Program {
    pub const ALL: [Self; 5] = [Self::Ours, Self::QwenCode, Self::Codex, Self::Opencode, Self::Floor];

    /// The peers' own binaries, without their Node.js launchers.
    pub fn path(self, sandbox: &Sandbox) -> PathBuf {
        let (arch, npm_arch) = (std::env::consts::ARCH, if cfg!(target_arch = "aarch64") { "arm64" } else { "x64" });
        match self {
            Self::Ours => sandbox.binary.clone(),
            Self::QwenCode => installed("node_modules/.bin/qwen"),
            Self::Codex => installed(&format!(
                "peers/node_modules/@openai/codex-linux-{npm_arch}/vendor/{arch}-unknown-linux-musl/bin/codex"
            )),
            Self::Opencode => installed(&format!("peers/node_modules/opencode-linux-{npm_arch}/bin/opencode")),
            Self::Floor => std::env::current_exe().unwrap(),
        }
    }

    pub fn configure(self, sandbox: &mut Sandbox, url: &str, servers: &Map<String, Value>) {
        sandbox.use_model(url);
        match self {
            // We ignore the keys that turn off Qwen Code's side requests.
            Self::Ours | Self::Floor | Self::QwenCode => {
                sandbox.settings(json!({
                    "mcpServers": servers,
                    "permissions": {"allow": ["mcp__s0"]},
                    "security": {"auth": {"selectedType": "openai"}},
                    "tools": {"approvalMode": "default"},
                    "memory": {"enableManagedAutoMemory": false, "enableManagedAutoDream": false, "enableAutoSkill": false},
                    "privacy": {"usageStatisticsEnabled": false},
                    "general": {"enableAutoUpdate": false},
                    "model": {"generationConfig": {"contextWindowSize": 1_000_000}},
                }));
            }
            Self::Codex => {
                let off = [
                    "plugins",
                    "apps",
                    "remote_plugin",
                    "shell_snapshot",
                    "daemon_auto_start",
                    "daemon_updates",
                    "tool_suggest",
                ];
                let mut config = format!(
                    "model = \"test-model\"\nmodel_provider = \"bench\"\napproval_policy = \"never\"\ncheck_for_update_on_startup = false\n\
                     [analytics]\nenabled = false\n[model_providers.bench]\nname = \"bench\"\nbase_url = \"{url}\"\nwire_api = \"responses\"\n\
                     [projects.{:?}]\ntrust_level = \"trusted\"\n[features]\n{}",
                    sandbox.project,
                    off.map(|feature| format!("{feature} = false\n")).concat(),
                );
                for (name, entry) in servers {
                    config +=
                        &format!("[mcp_servers.{name}]\ncommand = {}\nargs = {}\n", entry["command"], entry["args"]);
                }
                sandbox.write("~/.codex/config.toml", config);
            }
            Self::Opencode => {
                let local = |(name, entry): (&String, &Value)| {
                    (name.clone(), json!({"type": "local", "command": [entry["command"], entry["args"][0]]}))
                };
                let provider = json!({"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": url, "apiKey": "k"}, "models": {"test-model": {}}});
                let config = json!({"provider": {"bench": provider}, "model": "bench/test-model", "autoupdate": false, "snapshot": false, "mcp": servers.iter().map(local).collect::<Value>()});
                sandbox.write("~/.config/opencode/opencode.json", config.to_string());
                sandbox.set("OPENCODE_DISABLE_MODELS_FETCH", 1).set("OPENCODE_DISABLE_DEFAULT_PLUGINS", 1);
            }
        }
    }

    pub fn command(self, sandbox: &Sandbox, args: &[&str]) -> Command {
        let mut command = sandbox.program(self.path(sandbox));
        command.args((self == Self::Floor).then_some("floor")).args(args);
        command
    }

    pub fn one_shot(self, sandbox: &Sandbox) -> Command {
        let args: &[&str] = match self {
            Self::Codex => &["exec", "--skip-git-repo-check", "hello"],
            Self::Opencode => &["run", "--title", "t", "hello"],
            _ => &["-p", "hello"],
        };
        self.command(sandbox, args)
    }

    /// `None` where the command only works as a dialog.
    pub fn mcp_add(self, sandbox: &Sandbox) -> Option<Command> {
        let args: &[&str] = match self {
            Self::Codex => &["mcp", "add", "new", "--", "some-server"],
            Self::Opencode => return None,
            _ => &["mcp", "add", "new", "some-server"],
        };
        Some(self.command(sandbox, args))
    }

    /// Each has other arguments, so that no program takes them for a loop.
    pub fn ping(self, number: usize) -> Turn {
        let arguments = json!({"id": number.to_string()});
        match self {
            Self::Codex => Turn::Call { namespace: Some("mcp__s0"), name: "ping".into(), arguments },
            Self::Opencode => Turn::call("s0_ping", arguments),
            _ => Turn::call("mcp__s0__ping", arguments),
        }
    }
}
