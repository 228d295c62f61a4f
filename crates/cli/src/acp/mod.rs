//! `--acp`: the Agent Client Protocol, version 1, for editors.

mod conversation;
mod editor;
mod updates;

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use agent_client_protocol::v1::schema::{
    CancelNotification, ContentBlock, EmbeddedResourceResource, FileSystemCapabilities, HttpHeader, InitializeRequest,
    McpServer, PromptRequest,
};
use agent_client_protocol::v1::{ConnectionTo, Responder};
use agent_client_protocol::{Agent, Client, Error, UntypedMessage, on_receive_notification, on_receive_request};
use qwen_core::{Input, Options, Resume, Saved, Session};
use qwen_llm::Part;
use qwen_settings::{Invocation, Paths, Settings};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use self::conversation::Conversation;
use self::editor::{Backlog, Editor};

const SESSIONS_PER_PAGE: usize = 100;

struct Server {
    invocation: Invocation,
    options: Options,
    backlog: Backlog,
    files: FileSystemCapabilities,
    conversations: HashMap<String, Conversation>,
}

/// What `session/new`, `session/load` and `session/resume` share.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Opening {
    cwd: PathBuf,
    session_id: Option<String>,
    #[serde(default)]
    mcp_servers: Vec<Value>,
    #[serde(default)]
    additional_directories: Vec<String>,
}

pub async fn run(invocation: Invocation, options: Options) -> anyhow::Result<ExitCode> {
    let (transport, backlog) = editor::stdio();
    let server =
        Mutex::new(Server { invocation, options, backlog, files: Default::default(), conversations: HashMap::new() });
    let serving = Agent
        .v1()
        .name("qwen-rs")
        .on_receive_request(
            // Untyped, because editors still send `session/set_model` and read `models`, which the crate has dropped.
            async |request: UntypedMessage, responder, connection| {
                server.lock().await.handle(request, responder, connection).await
            },
            on_receive_request!(),
        )
        .on_receive_notification(
            async |cancel: CancelNotification, _| {
                server.lock().await.conversations.get(&*cancel.session_id.0).inspect(|open| open.session.interrupt());
                Ok(())
            },
            on_receive_notification!(),
        )
        .connect_to(transport);
    let outcome = tokio::select! {
        code = qwen_platform::signal::ending()? => Ok(code.into()),
        served = serving => served.map(|()| ExitCode::SUCCESS),
    };
    let Server { conversations, backlog, .. } = server.into_inner();
    futures::future::join_all(conversations.into_values().map(Conversation::close)).await;
    outcome.map_err(
        |error| if backlog.is_broken() { io::Error::from(io::ErrorKind::BrokenPipe).into() } else { error.into() },
    )
}

impl Server {
    async fn handle(
        &mut self,
        request: UntypedMessage,
        responder: Responder,
        connection: ConnectionTo<Client>,
    ) -> Result<(), Error> {
        let (method, params) = request.into_parts();
        match method.as_str() {
            // Closing it to read it back would lose it.
            "session/load" | "session/resume"
                if let Ok(open) = self.conversation(&params)
                    && !is_saved(&open.session) =>
            {
                responder.respond(updates::session(&open.session))
            }
            "session/new" | "session/load" | "session/resume" => match self.open(&method, params, connection).await {
                Ok(conversation) => conversation.respond_when_open(responder),
                Err(error) => responder.respond_with_error(error),
            },
            "session/prompt" => match self.conversation(&params).and_then(|open| Ok((open, input(parse(params)?)))) {
                Ok((open, input)) => open.prompt(input, responder),
                Err(error) => responder.respond_with_error(error),
            },
            _ => responder.respond_with_result(self.answer(&method, params)),
        }
    }

    fn answer(&mut self, method: &str, params: Value) -> Result<Value, Error> {
        let text = |key: &str| params[key].as_str().ok_or_else(|| invalid(format!("`{key}` is missing")));
        let configure = |server: &Self, option: &str, value: &str| {
            let session = &server.conversation(&params)?.session;
            match option {
                "mode" => value.parse().and_then(|mode| session.set_mode(mode)),
                "model" => session.set_model(value),
                _ => Err(format!("there is no option `{option}`")),
            }
            .map_err(invalid)?;
            Ok::<_, Error>(json!({"configOptions": updates::config_options(session)}))
        };
        match method {
            "initialize" => {
                self.files = parse::<InitializeRequest>(params)?.client_capabilities.fs;
                Ok(updates::capabilities())
            }
            "authenticate" => self.settings(self.invocation.clone()).map(|_| json!({})),
            "session/list" => self.list(&params),
            "session/set_mode" => configure(self, "mode", text("modeId")?).map(|_| json!({})),
            "session/set_model" => configure(self, "model", text("modelId")?).map(|_| json!({})),
            "session/set_config_option" => configure(self, text("configId")?, text("value")?),
            _ => Err(Error::method_not_found()),
        }
    }

    fn conversation(&self, params: &Value) -> Result<&Conversation, Error> {
        let id = params["sessionId"].as_str().unwrap_or_default();
        self.conversations.get(id).ok_or_else(|| invalid(format!("the session `{id}` is not open; load it first")))
    }

    fn settings(&self, invocation: Invocation) -> Result<Settings, Error> {
        let settings = Settings::load(invocation).map_err(failed)?;
        if self.options.model.is_none() {
            settings.model(None).map_err(|error| Error::new(Error::auth_required().code, error.to_string()))?;
        }
        Ok(settings)
    }

    async fn open(
        &mut self,
        method: &str,
        params: Value,
        connection: ConnectionTo<Client>,
    ) -> Result<&Conversation, Error> {
        let opening: Opening = parse(params)?;
        if !(opening.cwd.is_absolute() && opening.cwd.is_dir()) {
            return Err(invalid(format!(
                "`cwd` must be the absolute path of a folder, and {} is not",
                opening.cwd.display()
            )));
        }
        let resumed = match opening.session_id {
            _ if method == "session/new" => None,
            id => Some(id.ok_or_else(|| invalid("`sessionId` is missing"))?),
        };
        let id = resumed.clone().unwrap_or_else(|| uuid::Uuid::new_v4().to_string());
        let client_servers = opening.mcp_servers.into_iter().map(server_entry).collect();
        let settings = self.settings(Invocation { cwd: opening.cwd, client_servers, ..self.invocation.clone() })?;
        if let Some(open) = self.conversations.remove(&id) {
            open.close().await;
        }
        let editor = Editor::new(connection, id.clone(), self.backlog.clone(), self.files.clone());
        let mut options = Options {
            resume: resumed.map(Resume::Id),
            session_id: Some(id.clone()),
            editor_files: Some(editor.clone()),
            ..self.options.clone()
        };
        // The editor knows a conversation by its id, and would not find what follows a switch to another.
        options.disabled_commands.extend(["clear".into(), "resume".into()]);
        options.include_directories.extend(opening.additional_directories);
        let (session, events) = Session::start(settings, options).map_err(invalid)?;
        let replay = Some(session.take_replay()).filter(|_| method == "session/load").unwrap_or_default();
        Ok(self.conversations.entry(id).or_insert(Conversation::start(session, events, replay, editor)))
    }

    fn list(&self, params: &Value) -> Result<Value, Error> {
        let cwd = params["cwd"].as_str().map_or_else(|| self.invocation.cwd.clone(), PathBuf::from);
        let paths = Paths::new(&self.invocation.env, &cwd).map_err(failed)?;
        let start: usize =
            params["cursor"].as_str().map_or(Ok(0), str::parse).map_err(|_| invalid("that is not a cursor of ours"))?;
        let saved = Saved::list(&paths);
        let describe = |saved: &Saved| {
            let updated = jiff::Timestamp::try_from(saved.updated).ok().map(|time| time.to_string());
            json!({"sessionId": saved.id, "cwd": cwd.to_string_lossy(), "title": saved.title(), "updatedAt": updated})
        };
        let page: Vec<_> = saved.iter().skip(start).take(SESSIONS_PER_PAGE).map(describe).collect();
        let next = Some(start + page.len()).filter(|&next| next < saved.len());
        Ok(json!({"sessions": page, "nextCursor": next.map(|next| next.to_string())}))
    }
}

fn is_saved(session: &Session) -> bool {
    let id = session.state().id;
    Saved::list(&session.settings().paths).iter().any(|saved| saved.id == id)
}

fn parse<T: DeserializeOwned>(params: Value) -> Result<T, Error> {
    serde_json::from_value(params).map_err(invalid)
}

fn invalid(problem: impl ToString) -> Error {
    Error::new(Error::invalid_params().code, problem.to_string())
}

fn failed(problem: impl ToString) -> Error {
    Error::new(Error::internal_error().code, problem.to_string())
}

/// One of the editor's servers as an entry of `mcpServers`. A bad one is then reported like any bad entry.
fn server_entry(server: Value) -> (String, Value) {
    let name = server["name"].as_str().unwrap_or("unnamed").to_owned();
    let headers =
        |headers: Vec<HttpHeader>| headers.into_iter().map(|header| (header.name, header.value)).collect::<Value>();
    let entry = match McpServer::deserialize(&server) {
        Ok(McpServer::Http(http)) => json!({"httpUrl": http.url, "headers": headers(http.headers)}),
        Ok(McpServer::Sse(sse)) => json!({"type": "sse", "url": sse.url, "headers": headers(sse.headers)}),
        Ok(McpServer::Stdio(stdio)) => {
            let env: Value = stdio.env.into_iter().map(|variable| (variable.name, variable.value)).collect();
            json!({"command": stdio.command.to_string_lossy(), "args": stdio.args, "env": env})
        }
        _ => server,
    };
    (name, entry)
}

fn input(request: PromptRequest) -> Input {
    let mut input = Input::default();
    for block in request.prompt {
        let mut media = |mime, base64| input.attachments.push(Part::Media { mime, base64 });
        match block {
            ContentBlock::Text(text) => input.text += &text.text,
            ContentBlock::Image(image) => media(image.mime_type, image.data),
            ContentBlock::Audio(audio) => media(audio.mime_type, audio.data),
            ContentBlock::ResourceLink(link) => match url::Url::parse(&link.uri)
                .ok()
                .filter(|url| url.scheme() == "file")
                .and_then(|url| url.to_file_path().ok())
            {
                Some(path) => input.text += &format!(" @{} ", path.to_string_lossy().replace(' ', "\\ ")),
                None => input.text += &format!(" {} ", link.uri),
            },
            ContentBlock::Resource(embedded) => match embedded.resource {
                EmbeddedResourceResource::TextResourceContents(text) => {
                    input.text += &format!(" {} ", text.uri);
                    input.attachments.push(Part::Text(format!("The content of {}:\n{}", text.uri, text.text)));
                }
                EmbeddedResourceResource::BlobResourceContents(blob) => {
                    media(blob.mime_type.unwrap_or_default(), blob.blob)
                }
                _ => {}
            },
            _ => {}
        }
    }
    input
}
