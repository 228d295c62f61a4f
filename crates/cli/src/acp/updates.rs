//! The agent's events and state, in the protocol's shapes.

use qwen_core::builtin::{Display, FileChange};
use qwen_core::{Approval, CommandInfo, Event, Session, ToolKind, ToolOutcome, ToolStatus, ToolUse};
use qwen_settings::{Mode, ModelChoice};
use serde_json::{Value, json};

pub fn capabilities() -> Value {
    json!({
        "protocolVersion": 1,
        "agentInfo": {"name": "qwen-rs", "title": "qwen-rs", "version": env!("CARGO_PKG_VERSION")},
        "authMethods": [{"id": "openai", "name": "Use a configured model", "description": "Run `qwen` in a terminal once to choose one"}],
        "agentCapabilities": {
            "loadSession": true,
            "promptCapabilities": {"image": true, "audio": true, "embeddedContext": true},
            "sessionCapabilities": {"list": {}, "resume": {}},
            "mcpCapabilities": {"sse": true, "http": true},
        },
    })
}

pub fn session(session: &Session) -> Value {
    let state = session.state();
    let modes =
        Mode::ALL.map(|mode| json!({"id": mode.name(), "name": mode.name(), "description": mode.description()}));
    let models: Vec<_> =
        models(session).into_iter().map(|model| json!({"modelId": model.id, "name": model.label})).collect();
    json!({
        "sessionId": state.id,
        "modes": {"currentModeId": state.mode.name(), "availableModes": modes},
        "models": {"currentModelId": state.model, "availableModels": models},
        "configOptions": config_options(session),
    })
}

fn models(session: &Session) -> Vec<ModelChoice> {
    let mut models = session.settings().model_choices();
    let unlisted = session.state().model.filter(|current| models.iter().all(|model| model.id != *current));
    models.extend(unlisted.map(|id| ModelChoice { label: id.clone(), id }));
    models
}

pub fn config_options(session: &Session) -> Value {
    let state = session.state();
    let modes =
        Mode::ALL.map(|mode| json!({"value": mode.name(), "name": mode.name(), "description": mode.description()}));
    let models: Vec<_> =
        models(session).into_iter().map(|model| json!({"value": model.id, "name": model.label})).collect();
    json!([
        {"id": "mode", "name": "Mode", "category": "mode", "type": "select", "currentValue": state.mode.name(), "options": modes},
        {"id": "model", "name": "Model", "category": "model", "type": "select", "currentValue": state.model, "options": models},
    ])
}

pub fn commands(session: &Session) -> Value {
    let command = |CommandInfo { name, description, hint, prompt }| {
        let description =
            prompt.map_or_else(|| description.clone(), |(server, _)| format!("MCP: {server}. {description}"));
        json!({"name": name, "description": description.trim_end(), "input": (!hint.is_empty()).then(|| json!({"hint": hint}))})
    };
    json!({"sessionUpdate": "available_commands_update", "availableCommands": session.commands().into_iter().map(command).collect::<Vec<_>>()})
}

pub fn live(event: &Event) -> Vec<Value> {
    match event {
        Event::Stream(qwen_llm::Event::Text(text)) => vec![chunk("agent_message_chunk", text)],
        Event::Stream(qwen_llm::Event::Reasoning(text)) => vec![chunk("agent_thought_chunk", text)],
        Event::Stream(qwen_llm::Event::Retrying { reason, .. }) => vec![notice(&format!("{reason}; trying again"))],
        Event::Notice(text) => vec![notice(text)],
        Event::Output(text) => vec![chunk("agent_message_chunk", &fenced(text))],
        Event::ToolStarted(call) => {
            let mut update = tool_call(call);
            (update["sessionUpdate"], update["status"]) = ("tool_call".into(), "in_progress".into());
            vec![update]
        }
        Event::ToolFinished(outcome) => finished(outcome),
        _ => Vec::new(),
    }
}

pub fn replayed(event: &Event) -> Vec<Value> {
    match event {
        Event::User(text) => vec![chunk("user_message_chunk", text)],
        Event::Reply(reply, _) => {
            let said =
                [("agent_thought_chunk", &reply.message.reasoning), ("agent_message_chunk", &reply.message.text)];
            said.into_iter().filter(|(_, text)| !text.is_empty()).map(|(kind, text)| chunk(kind, text)).collect()
        }
        other => live(other),
    }
}

pub fn notice(text: &str) -> Value {
    chunk("agent_message_chunk", &format!("\n\n{}\n\n", fenced(&format!("Note: {text}"))))
}

/// The call that a permission request is about.
pub fn asked(approval: &Approval) -> Value {
    let mut call = tool_call(&approval.call);
    call["status"] = "pending".into();
    call["content"] = approval
        .reason
        .iter()
        .map(|reason| content(&fenced(&format!("This asks because {reason}"))))
        .chain(approval.change.iter().map(diff))
        .collect();
    call
}

fn finished(outcome: &ToolOutcome) -> Vec<Value> {
    let status = if outcome.status == ToolStatus::Done { "completed" } else { "failed" };
    let shown = match &outcome.display {
        Some(Display::FileChange(change)) => diff(change),
        _ => content(&fenced(&outcome.text())),
    };
    let mut updates = vec![
        json!({"sessionUpdate": "tool_call_update", "toolCallId": outcome.call.id, "status": status, "content": [shown]}),
    ];
    if let Some(Display::Todos(todos)) = &outcome.display {
        let entries: Vec<_> = todos
            .iter()
            .map(|todo| json!({"content": todo.content, "status": todo.status, "priority": "medium"}))
            .collect();
        updates.push(json!({"sessionUpdate": "plan", "entries": entries}));
    }
    updates
}

fn tool_call(call: &ToolUse) -> Value {
    let (kind, name) = match &call.kind {
        ToolKind::Read => ("read", None),
        ToolKind::Search => ("search", None),
        ToolKind::Edit => ("edit", None),
        ToolKind::Execute => ("execute", None),
        ToolKind::Fetch => ("fetch", None),
        ToolKind::Mcp { server, tool } => ("other", Some(format!("{tool} ({server})"))),
        ToolKind::Other => ("other", None),
    };
    // The title is what a person approves, so a command stands there whole.
    let subject = call.arguments["command"].as_str().filter(|_| call.kind == ToolKind::Execute).unwrap_or(&call.title);
    json!({
        "toolCallId": call.id,
        "title": format!("{} {subject}", name.as_ref().unwrap_or(&call.name)).trim_end(),
        "kind": kind,
        "rawInput": call.arguments,
        "locations": call.path.iter().map(|path| json!({"path": path.to_string_lossy()})).collect::<Vec<_>>(),
    })
}

fn diff(change: &FileChange) -> Value {
    json!({"type": "diff", "path": change.path.to_string_lossy(), "oldText": change.before, "newText": change.after})
}

fn chunk(kind: &str, text: &str) -> Value {
    json!({"sessionUpdate": kind, "content": {"type": "text", "text": text}})
}

fn content(text: &str) -> Value {
    json!({"type": "content", "content": {"type": "text", "text": text}})
}

/// Editors render Markdown, and foreign text must stay text there.
fn fenced(text: &str) -> String {
    let fence = "`".repeat(text.split(|c| c != '`').map(str::len).max().unwrap_or(0).max(2) + 1);
    format!("{fence}\n{}\n{fence}", text.trim_end())
}
