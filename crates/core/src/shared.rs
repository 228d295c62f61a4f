//! What the front end's handle and the running turn both use.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use qwen_llm::Model;
use qwen_mcp_host::{Host, ServerConfig};
pub use qwen_platform::lock;
use qwen_platform::text::Secrets;
use qwen_settings::{Mode, Scope, Settings, stand_in};
use qwen_tools::Workspace;
use tokio::sync::{Notify, mpsc, watch};
use tokio_util::sync::CancellationToken;

use crate::permission::Policy;
use crate::tools::Toolbox;
use crate::{Event, Input, Options, State, Stop, ToolUse};

pub struct Shared {
    pub options: Options,
    pub host: Host,
    pub workspace: Arc<Workspace>,
    pub events: mpsc::Sender<Event>,
    pub state: watch::Sender<State>,
    pub config: Mutex<Config>,
    pub inbox: Mutex<Inbox>,
    pub inbox_filled: Notify,
    /// Calls that have started and not finished, so that an interrupt can finish them.
    pub open_calls: Mutex<Vec<Arc<ToolUse>>>,
    /// Held while an approval is open, since its answer may settle the next one.
    pub asking: tokio::sync::Mutex<()>,
}

pub struct Config {
    pub settings: Arc<Settings>,
    pub policy: Arc<Policy>,
    /// Or what to do to have one.
    pub model: Result<Model, String>,
    /// Whether the model's name stands above that in the settings.
    pub keeps_model: bool,
    /// Rules that the user allowed in this session and that could not be saved.
    pub granted: Vec<String>,
    /// Servers that the front end hosts.
    pub hosted: Vec<ServerConfig>,
    pub toolbox: Option<Arc<Toolbox>>,
}

#[derive(Default)]
pub struct Inbox {
    pub waiting: VecDeque<Waiting>,
    /// Cancelled, and replaced, by each interrupt.
    pub interrupt: CancellationToken,
}

pub struct Waiting {
    pub input: Input,
    /// Whether it may join the running turn.
    pub steers: bool,
    pub interrupt: CancellationToken,
}

impl Shared {
    /// Waits while the front end is behind, so that a slow reader slows the model's stream too.
    pub async fn emit(&self, event: Event) {
        self.events.send(event).await.ok();
    }

    pub async fn notice(&self, text: impl ToString) {
        self.emit(Event::Notice(text.to_string())).await;
    }

    pub fn settings(&self) -> Arc<Settings> {
        lock(&self.config).settings.clone()
    }

    /// The host's tokens, each with the name to mask it by. They have no name of their own, so none is ever put back.
    pub fn tokens(&self) -> Vec<(String, String)> {
        self.host.tokens().into_iter().map(|token| ("an MCP token".into(), token)).collect()
    }

    /// The secrets of the settings and of the host, to be masked in text that is shown or left in a file.
    pub fn mask(&self) -> Secrets {
        let mut mask = self.settings().mask().clone();
        self.tokens().iter().for_each(|(name, token)| mask.add(token, &stand_in(name)));
        mask
    }

    pub fn policy(&self) -> Arc<Policy> {
        lock(&self.config).policy.clone()
    }

    pub fn model(&self) -> Result<Model, Stop> {
        lock(&self.config).model.clone().map_err(Stop::Failed)
    }

    pub fn mode(&self) -> Mode {
        self.state.borrow().mode
    }

    /// The MCP tools as they are now. It is the same `Arc` until the servers or the rules change.
    pub fn toolbox(&self) -> Arc<Toolbox> {
        let (catalog, mut config) = (self.host.catalog(), lock(&self.config));
        let policy = config.policy.clone();
        config.toolbox.take_if(|toolbox| !toolbox.is_of(&catalog, &policy));
        config.toolbox.get_or_insert_with(|| Arc::new(Toolbox::new(catalog, policy))).clone()
    }

    pub fn set_mode(&self, mode: Mode) -> Result<(), String> {
        self.settings().check_mode(mode)?;
        self.state.send_modify(|state| state.mode = mode);
        Ok(())
    }

    pub fn set_model(&self, name: &str) -> Result<(), String> {
        if self.options.model.is_some() {
            return Err("this session runs its own local model; start qwen again to use another".into());
        }
        let settings = self.settings();
        let model = Model::new(settings.model(Some(name)).map_err(|error| error.to_string())?, settings.http.clone());
        let mut config = lock(&self.config);
        (config.model, config.keeps_model) = (Ok(model), true);
        self.publish_model(&config);
        Ok(())
    }

    pub fn publish_model(&self, config: &Config) {
        self.state.send_modify(|state| {
            state.model = config.model.as_ref().ok().map(|model| model.config().model.clone());
            state.context_window = config.model.as_ref().map_or(0, Model::context_window);
        });
    }

    /// Reads the settings again. If they are not valid, nothing changes.
    pub fn reload(&self) -> Result<(), String> {
        self.reload_with(|_| {})
    }

    pub fn reload_with(&self, change: impl FnOnce(&mut qwen_settings::Invocation)) -> Result<(), String> {
        let mut config = lock(&self.config);
        let mut invocation = config.settings.invocation.clone();
        change(&mut invocation);
        let settings = Settings::load(invocation).map_err(|error| error.to_string())?;
        config.policy = Arc::new(Policy::new(&settings, &self.options, &config.granted)?);
        let current = config.model.as_ref().ok().map(|model| model.config().clone());
        // A running conversation keeps its model when another terminal picks a different one.
        config.keeps_model |= current.is_some() && settings.values.model.name != config.settings.values.model.name;
        let kept = current.as_ref().filter(|_| config.keeps_model).map(|model| model.model.as_str());
        if let (None, Ok(model)) = (&self.options.model, settings.model(kept))
            && Some(&model) != current.as_ref()
        {
            config.model = Ok(Model::new(model, settings.http.clone()));
        }
        let mut servers = settings.servers();
        servers.retain(|server| config.hosted.iter().all(|hosted| hosted.name != server.name));
        self.host.reconfigure(servers.into_iter().chain(config.hosted.clone()).collect());
        self.state.send_modify(|state| {
            state.reloads += 1;
            state.mode = settings.check_mode(state.mode).map_or(Mode::Default, |()| state.mode);
        });
        config.settings = Arc::new(settings);
        self.publish_model(&config);
        Ok(())
    }

    /// Allows `rules` from now on. If they cannot be saved, they still hold for this session.
    pub fn grant(&self, scope: Scope, rules: &[String]) -> Result<(), String> {
        let paths = &self.settings().paths;
        let scope = if paths.project_settings().is_some() { scope } else { Scope::User };
        let saved = rules
            .iter()
            .try_for_each(|rule| paths.set_rule(scope, "allow", rule, true))
            .map_err(|error| error.to_string());
        let saved = saved.and_then(|()| self.reload());
        let mut config = lock(&self.config);
        if !rules.iter().all(|rule| config.settings.values.permissions.allow.contains(rule)) {
            config.granted.extend_from_slice(rules);
            config.policy = Arc::new(Policy::new(&config.settings, &self.options, &config.granted)?);
        }
        saved
    }
}
