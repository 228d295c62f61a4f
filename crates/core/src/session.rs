//! A front end's handle on the agent.

use std::sync::{Arc, Mutex};

use qwen_llm::Model;
use qwen_mcp_host::{Host, InProcess, Launch, ServerConfig};
use qwen_settings::{Mode, Settings, Watcher};
use qwen_tools::Workspace;
use serde_json::{Map, Value};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use crate::agent::Agent;
use crate::history::History;
use crate::permission::Policy;
use crate::shared::{Config, Shared, Waiting, lock};
use crate::store::StoreError;
use crate::{CommandInfo, Event, Input, Options, State, Toolbox, commands, delegate, store, tools};

const EVENT_BUFFER: usize = 256;

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("{0}")]
    Invalid(String),
}

/// One conversation with its servers. Dropping it ends both, and every command that it started.
pub struct Session {
    shared: Arc<Shared>,
    replay: Mutex<Vec<qwen_llm::Message>>,
    tasks: Mutex<JoinSet<()>>,
}

impl Session {
    /// Returns at once; servers start in the background. Read the events all along, or the agent waits.
    pub fn start(settings: Settings, options: Options) -> Result<(Self, mpsc::Receiver<Event>), StartError> {
        let policy = Policy::new(&settings, &options, &[]).map_err(StartError::Invalid)?;
        if let Some(schema) = &options.output_schema {
            tools::check_output_schema(schema).map_err(StartError::Invalid)?;
        }
        let mut notices = settings.warnings.clone();
        let history = History::start(&settings, &options, &mut notices)?;
        let mode = options.mode.or(settings.values.tools.approval_mode).unwrap_or_default();
        let mode = settings.check_mode(mode).map(|()| mode).unwrap_or_else(|refusal| {
            notices.push(refusal);
            Mode::Default
        });
        let model = options.model.clone().map_or_else(|| settings.model(None), Ok);
        let model = model.map(|model| Model::new(model, settings.http.clone())).map_err(|error| error.to_string());

        let (events, receiver) = mpsc::channel(EVENT_BUFFER);
        let (host_options, requests) = delegate::host_options(&settings, &options, &policy);
        let scratch = store::scratch_folder(&settings.paths);
        let workspace =
            Arc::new(Workspace::new(settings.paths.cwd.clone(), settings.shell_env(), settings.http.clone(), scratch));
        if let Some(editor) = &options.editor_files {
            workspace.use_editor(editor.clone());
        }
        let shared = Arc::new(Shared {
            host: Host::start(settings.servers(), host_options),
            workspace,
            events,
            state: watch::Sender::new(State { id: history.id.clone(), mode, ..State::default() }),
            config: Mutex::new(Config {
                settings: Arc::new(settings),
                policy: Arc::new(policy),
                model,
                keeps_model: false,
                granted: Vec::new(),
                hosted: Vec::new(),
                toolbox: None,
            }),
            inbox: Mutex::default(),
            inbox_filled: Default::default(),
            open_calls: Mutex::default(),
            asking: Default::default(),
            options,
        });
        shared.publish_model(&lock(&shared.config));

        let replay = Mutex::new(if shared.options.long_lived { history.messages().to_vec() } else { Vec::new() });
        let mut tasks = JoinSet::new();
        tasks.spawn(Agent::new(shared.clone(), history).serve(notices));
        tasks.spawn(delegate::serve(shared.clone(), requests));
        if shared.options.long_lived {
            tasks.spawn(follow_settings(shared.clone()));
        }
        Ok((Self { shared, replay, tasks: tasks.into() }, receiver))
    }

    /// The conversation that a long-lived session resumed, as the events that made it. It is given once.
    pub fn take_replay(&self) -> Vec<Event> {
        crate::history::replay(&std::mem::take(&mut *lock(&self.replay)), &self.mask())
    }

    /// Runs `input` as a turn of its own, after those that wait.
    pub fn prompt(&self, input: impl Into<Input>) {
        self.enqueue(input.into(), false);
    }

    /// Adds `input` to the running turn before its next model request. If that is too late, it is a prompt.
    pub fn steer(&self, input: impl Into<Input>) {
        let input = input.into();
        let is_plain = !input.shell && !input.text.starts_with('/');
        self.enqueue(input, is_plain);
    }

    fn enqueue(&self, input: Input, steers: bool) {
        let mut inbox = lock(&self.shared.inbox);
        let interrupt = inbox.interrupt.clone();
        inbox.waiting.push_back(Waiting { input, steers, interrupt });
        self.shared.inbox_filled.notify_one();
    }

    /// Takes back the inputs that the agent has not taken up.
    pub fn take_waiting(&self) -> Vec<Input> {
        lock(&self.shared.inbox).waiting.drain(..).map(|waiting| waiting.input).collect()
    }

    /// Ends the running turn and those that wait, cancels their calls and withdraws their questions.
    pub fn interrupt(&self) {
        std::mem::take(&mut lock(&self.shared.inbox).interrupt).cancel();
    }

    /// Lets cancellations go out, and stops the servers without waiting for them. Call it before the process exits.
    pub async fn close(&self) {
        let mut tasks = std::mem::take(&mut *lock(&self.tasks));
        tasks.shutdown().await;
        self.shared.host.shutdown().await;
    }

    pub fn state(&self) -> State {
        self.shared.state.borrow().clone()
    }

    pub fn watch_state(&self) -> watch::Receiver<State> {
        self.shared.state.subscribe()
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.shared.settings()
    }

    /// Every secret that the session knows of, to keep out of a file.
    pub fn mask(&self) -> qwen_platform::text::Secrets {
        self.shared.mask()
    }

    pub fn host(&self) -> &Host {
        &self.shared.host
    }

    pub fn toolbox(&self) -> Arc<Toolbox> {
        self.shared.toolbox()
    }

    /// The names of all tools that the model may call, deferred ones too.
    pub fn tool_names(&self) -> Vec<String> {
        let toolbox = self.toolbox();
        let own = tools::own_specs(&toolbox, &self.shared.options, false).into_iter().map(|spec| spec.name);
        own.chain(toolbox.tools().map(|tool| tool.alias.to_owned())).collect()
    }

    /// Reads a resource for the user to look at, unless the folder's trust or a rule forbids that.
    pub async fn read_resource(&self, server: &str, uri: &str) -> Result<Vec<qwen_llm::Part>, String> {
        tools::Caller::new(&self.shared).read_resource(server, uri).await
    }

    /// The built-in slash commands, then the servers' prompts.
    pub fn commands(&self) -> Vec<CommandInfo> {
        commands::list(&self.shared)
    }

    /// Fails, with what to do about it, if no model is configured.
    pub fn check_model(&self) -> Result<(), String> {
        lock(&self.shared.config).model.as_ref().map(drop).map_err(Clone::clone)
    }

    pub fn set_model(&self, name: &str) -> Result<(), String> {
        self.shared.set_model(name)
    }

    pub fn set_mode(&self, mode: Mode) -> Result<(), String> {
        self.shared.set_mode(mode)
    }

    /// Reads the settings again, as after a change to them. If they are not valid, nothing changes.
    pub fn reload(&self) -> Result<(), String> {
        self.shared.reload()
    }

    /// Adds the servers of the program that drives us: ordinary entries, and those that it hosts itself.
    pub fn add_client_servers(
        &self,
        entries: Map<String, Value>,
        hosted: Vec<(String, InProcess)>,
    ) -> Result<(), String> {
        let hosted = hosted.into_iter().map(|(name, channels)| {
            let mut launch = Launch::from(channels);
            // Its tools are the caller's own functions.
            launch.entry.trust = true;
            ServerConfig::new(name, "client", launch)
        });
        lock(&self.shared.config).hosted.extend(hosted);
        self.shared.reload_with(|invocation| invocation.client_servers.extend(entries))
    }
}

async fn follow_settings(shared: Arc<Shared>) {
    let mut watcher = match Watcher::new(&shared.settings()) {
        Ok(watcher) => watcher,
        Err(error) => {
            return shared
                .notice(format!("changes to the settings need a restart, since they cannot be watched: {error}"))
                .await;
        }
    };
    let mut complaint = None;
    loop {
        watcher.changed().await;
        let before = shared.settings();
        let outcome = if before.is_being_saved() { Ok(()) } else { shared.reload() };
        if let Some(error) = outcome.as_ref().err().filter(|&error| Some(error) != complaint.as_ref()) {
            shared.notice(format!("the settings stay as they were: {error}")).await;
        }
        complaint = outcome.err();
        for warning in shared.settings().warnings.iter().filter(|warning| !before.warnings.contains(warning)) {
            shared.notice(warning).await;
        }
    }
}
