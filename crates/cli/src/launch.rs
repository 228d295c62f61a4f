//! From the command line to a front end.

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use qwen_core::{Options, Resume};
use qwen_platform::{file, text};
use qwen_settings::{Invocation, Mode, Settings};

use crate::args::{AgentArgs, InputFormat, OutputFormat};
use crate::{acp, headless, output};

pub async fn run(args: AgentArgs, invocation: Invocation) -> anyhow::Result<ExitCode> {
    args.refuse_what_we_lack()?;
    let driven = args.input_format == InputFormat::StreamJson;
    ensure!(
        !driven || args.output_format == OutputFormat::StreamJson,
        "--input-format stream-json needs --output-format stream-json"
    );
    let prompt = args.prompt.clone().or_else(|| (!args.words.is_empty()).then(|| args.words.join(" ")));
    let has_terminal = std::io::stdin().is_terminal() && std::io::stdout().is_terminal();
    let interactive = has_terminal && prompt.is_none() && args.output_format == OutputFormat::Text && !args.acp;
    ensure!(interactive || args.prompt_interactive.is_none(), "-i needs a terminal\nhint: use -p to answer and exit");

    let mut options = options(&args, &invocation)?;
    (options.interactive, options.long_lived) = (interactive, interactive || driven || args.acp);
    options.interface_commands = qwen_tui::OWN_COMMANDS;
    // An editor's sessions each have their own folder, and hear of bad settings through the protocol.
    if args.acp && args.local.is_none() {
        return acp::run(invocation, options).await;
    }
    let settings = Settings::load(invocation)?;
    if args.resume == Some(None) && !interactive {
        let saved = qwen_core::Saved::list(&settings.paths)
            .into_iter()
            .take(10)
            .map(|saved| format!("\n  {}  {}", saved.id, saved.title()));
        bail!(
            "--resume needs the id of a conversation\nhint: --continue takes the latest{}",
            saved.collect::<String>()
        );
    }
    let mut _local_server = None;
    if let Some(model) = &args.local {
        let (server, config) = start_local(model.as_deref(), &settings).await?;
        (_local_server, options.model) = (Some(server), Some(config));
    }
    if args.acp {
        return acp::run(settings.invocation, options).await;
    }
    if interactive {
        let opening = qwen_tui::Opening {
            prompt: args.prompt_interactive,
            picks_conversation: args.resume == Some(None),
            waits_for_servers: settings.env.get("QWEN_CODE_LEGACY_MCP_BLOCKING") == Some("1"),
        };
        return qwen_tui::run(settings, options, opening).await.map(ExitCode::from).map_err(anyhow::Error::from_boxed);
    }
    headless::run(&args, prompt, settings, options).await
}

fn options(args: &AgentArgs, invocation: &Invocation) -> anyhow::Result<Options> {
    let resume = args.resume.clone().flatten().map(Resume::Id).or(args.continue_latest.then_some(Resume::Latest));
    let resumes = resume.is_some() || args.resume.is_some();
    ensure!(resumes || !args.fork_session, "--fork-session needs --resume or --continue");
    ensure!(
        !resumes || args.fork_session || args.session_id.is_none(),
        "--session-id names a new conversation\nhint: add --fork-session, or leave it out"
    );
    let output_schema = args.json_schema.as_deref().map(|schema| {
        let read = |path| {
            file::read_bounded(&invocation.cwd.join(path), 4 << 20)
                .with_context(|| format!("--json-schema: cannot read {path}"))
        };
        let bytes = schema.strip_prefix('@').map_or_else(|| Ok(schema.into()), read)?;
        serde_json::from_str(&text::decode(&bytes)).context("--json-schema is not JSON")
    });
    Ok(Options {
        system_prompt: args.system_prompt.clone(),
        append_system_prompt: args.append_system_prompt.clone(),
        mode: args.approval_mode.or(args.yolo.then_some(Mode::Yolo)),
        allowed_tools: args.allowed_tools.clone(),
        exclude_tools: args.exclude_tools.clone(),
        core_tools: args.core_tools.clone(),
        include_directories: args.include_directories.clone(),
        disabled_commands: args.disabled_slash_commands.clone(),
        resume,
        fork: args.fork_session,
        session_id: args.session_id.clone(),
        record: args.chat_recording,
        max_requests: args.max_session_turns,
        max_tool_calls: args.max_tool_calls,
        max_wall_time: args.max_wall_time,
        output_schema: output_schema.transpose()?,
        ..Options::default()
    })
}

async fn start_local(
    model: Option<&str>,
    settings: &Settings,
) -> anyhow::Result<(qwen_llm::local::Server, qwen_llm::ModelConfig)> {
    let mut status = output::StatusLine::default();
    Ok(qwen_llm::local::start(model, &settings.shell_env(), &settings.paths.cwd, &settings.http, |line| {
        status.show(line)
    })
    .await?)
}
