//! The path of every call: validate, check permission, run, bound the output.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use qwen_llm::{Part, ToolCall};
use qwen_mcp_host::ToolResult;
use qwen_platform::text::ends;
use qwen_tools::{Access, Builtin, Context, Display, Prepared};
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::accepted::Definition;
use super::own::{self, Own};
use super::toolbox::McpTool;
use super::{Toolbox, kind_of, real_call, results};
use crate::permission::{Need, SHELL, Verdict};
use crate::shared::{Shared, lock};
use crate::{Approval, Decision, Event, Progress, Question, Stop, ToolKind, ToolOutcome, ToolStatus, ToolUse};

/// A longer result is saved to a file. In a small window the limit is lower.
const MAX_RESULT_BYTES: u64 = 30_000;
const MIN_RESULT_BYTES: u64 = 2_500;

pub struct Caller<'a> {
    pub shared: &'a Shared,
    pub toolbox: Arc<Toolbox>,
    /// Servers whose instructions the model gets only with a search.
    pub withheld: Arc<HashSet<String>>,
    /// How many results go into the next request together.
    pub calls: usize,
}

/// What a tool gave, before it is bounded.
#[derive(Default)]
pub struct Product {
    pub parts: Vec<Part>,
    pub is_error: bool,
    pub display: Option<Display>,
    /// Its text is a JSON value for a program.
    pub is_json: bool,
}

impl<T: Into<String>> From<T> for Product {
    fn from(text: T) -> Self {
        Self { parts: vec![Part::text(text)], ..Self::default() }
    }
}

pub enum Refusal {
    Failed(String),
    Denied(String),
}

impl From<String> for Refusal {
    fn from(reason: String) -> Self {
        Self::Failed(reason)
    }
}

/// A call whose arguments have been checked.
enum Ready<'a> {
    Builtin(Prepared),
    Own(&'static Own),
    Mcp(McpTool<'a>),
}

impl<'a> Caller<'a> {
    pub fn new(shared: &'a Shared) -> Self {
        Self { shared, toolbox: shared.toolbox(), withheld: Arc::default(), calls: 1 }
    }

    /// Whether the call may run beside others. A server that lies here harms only its own calls.
    pub fn only_reads(&self, call: &ToolCall) -> bool {
        let name = real_call(call).0;
        matches!(kind_of(name), ToolKind::Read | ToolKind::Search | ToolKind::Fetch)
            || self.toolbox.find(name).is_some_and(|mcp| mcp.tool.read_only)
    }

    pub async fn call(&self, call: &ToolCall) -> Result<ToolOutcome, Stop> {
        let (mut outcome, _) = self.run(call, None).await?;
        // Readers page their own output, and must be able to show a saved result.
        if !Builtin::is_reader(&outcome.call.name) {
            outcome.parts = self.bound(outcome.parts).await;
        }
        self.finish(&outcome).await;
        Ok(outcome)
    }

    /// Starts a call and runs it, and tells whether its result is JSON. The caller must [`Self::finish`] it.
    pub async fn run(&self, call: &ToolCall, parent: Option<&str>) -> Result<(ToolOutcome, bool), Stop> {
        if call.name != own::STRUCTURED_OUTPUT || self.shared.options.output_schema.is_none() {
            self.count_call()?;
        }
        let mut shown = ToolUse::new(call, parent, Some(&self.toolbox));
        let ready = call.problem.clone().map_or_else(|| self.prepare(&mut shown), Err);
        let shown = self.start(shown).await;
        let product = match ready {
            Ok(ready) => self.permit_and_run(ready, shown.clone()).await,
            Err(reason) => Err(Refusal::Failed(reason)),
        };
        let is_json = product.as_ref().is_ok_and(|product| product.is_json);
        Ok((outcome_of(shown, product), is_json))
    }

    fn count_call(&self) -> Result<(), Stop> {
        let limit = self.shared.options.max_tool_calls.and_then(|limit| u64::try_from(limit).ok());
        if let Some(limit) = limit.filter(|&limit| self.shared.state.borrow().tool_calls >= limit) {
            return Err(Stop::CallLimit(limit));
        }
        self.shared.state.send_modify(|state| state.tool_calls += 1);
        Ok(())
    }

    async fn start(&self, call: ToolUse) -> Arc<ToolUse> {
        let call = Arc::new(call);
        self.shared.emit(Event::ToolStarted(call.clone())).await;
        lock(&self.shared.open_calls).push(call.clone());
        call
    }

    pub async fn finish(&self, outcome: &ToolOutcome) {
        let mut parts = results::masked(outcome.parts.clone(), &self.shared.mask());
        if results::text_size(&parts) as u64 > MAX_RESULT_BYTES {
            parts = vec![Part::text(ends(&results::split_text(parts).0, MAX_RESULT_BYTES as usize))];
        }
        self.shared
            .emit(Event::ToolFinished(ToolOutcome {
                call: outcome.call.clone(),
                status: outcome.status,
                parts,
                display: outcome.display.clone(),
            }))
            .await;
        lock(&self.shared.open_calls).retain(|open| !Arc::ptr_eq(open, &outcome.call));
    }

    /// In bytes, of which a token has about four: a result may take a quarter of the window, and those of one reply
    /// three eighths.
    pub fn result_limit(&self) -> usize {
        let window = self.shared.model().map_or(u64::MAX, |model| model.context_window());
        let share = (window / 2).saturating_mul(3) / self.calls.max(1) as u64;
        share.min(window).clamp(MIN_RESULT_BYTES, MAX_RESULT_BYTES) as usize
    }

    pub async fn bound(&self, parts: Vec<Part>) -> Vec<Part> {
        results::bounded(parts, self.result_limit(), self.shared).await
    }

    /// What the user asked for may take half the window.
    pub async fn bound_for_user(&self, parts: Vec<Part>) -> Vec<Part> {
        let limit = self.shared.model().map_or(MAX_RESULT_BYTES, |model| model.context_window().saturating_mul(2));
        results::bounded(parts, limit as usize, self.shared).await
    }

    /// Finds the tool and checks the arguments. Nothing happens yet.
    fn prepare(&self, call: &mut ToolUse) -> Result<Ready<'_>, String> {
        let (toolbox, options) = (&self.toolbox, &self.shared.options);
        let check = |call: &mut ToolUse, schema: &dyn Fn() -> Value| {
            toolbox
                .validators
                .check(&call.name, schema, call.arguments.clone())
                .map(|arguments| call.arguments = arguments)
        };
        if let Some(mcp) = toolbox.find(&call.name) {
            check(call, &|| mcp.tool.input_schema())?;
            return Ok(Ready::Mcp(mcp));
        }
        if let Some(own) = own::find(&call.name).filter(|own| own.is_callable(toolbox, options)) {
            check(call, &|| (own.schema)(options))?;
            return Ok(Ready::Own(own));
        }
        let builtin = Builtin::find(&call.name).filter(|builtin| toolbox.policy.offers_builtin(builtin.name));
        let builtin = builtin.ok_or_else(|| self.unknown_tool(call))?;
        check(call, &builtin.schema)?;
        let prepared = (builtin.prepare)(&self.shared.workspace, call.arguments.clone())?;
        call.title.clone_from(&prepared.title);
        if let Access::Read(path) | Access::Write(path) = &prepared.access {
            call.path = Some(path.clone());
        }
        Ok(Ready::Builtin(prepared))
    }

    fn unknown_tool(&self, call: &ToolUse) -> String {
        let name = call.name.as_str();
        let server = match &call.kind {
            ToolKind::Mcp { server, .. } => self.toolbox.catalog.server(server),
            _ => None,
        };
        if let Some((server, trouble)) = server.and_then(|server| Some((server.name(), server.status.trouble()?))) {
            return format!("{name} cannot be called, since the server \"{server}\" is not available: {trouble}");
        }
        let own = own::own_specs(&self.toolbox, &self.shared.options, false);
        let known = own.iter().map(|spec| (spec.name.as_str(), spec.name.as_str()));
        let known = known.chain(self.toolbox.tools().map(|mcp| (mcp.alias, mcp.tool.name.as_str())));
        let wanted = &name[..name.floor_char_boundary(128)];
        let mut nearest: Vec<_> = known
            .map(|(full, short)| (strsim::sorensen_dice(wanted, full).max(strsim::sorensen_dice(wanted, short)), full))
            .collect();
        nearest.sort_by(|a, b| b.0.total_cmp(&a.0));
        let nearest: Vec<_> = nearest.iter().take(3).map(|(_, name)| *name).collect();
        format!("No tool named {wanted} is available. The nearest names are: {}.", nearest.join(", "))
    }

    async fn permit_and_run(&self, mut ready: Ready<'_>, mut call: Arc<ToolUse>) -> Result<Product, Refusal> {
        let prepared = if let Ready::Builtin(prepared) = &ready { Some(prepared) } else { None };
        if let Some(arguments) = self.permit(&call, need(&ready), prepared).await? {
            let mut changed = ToolUse { arguments, ..(*call).clone() };
            ready = self.prepare(&mut changed)?;
            call = Arc::new(changed);
            if let Verdict::Deny(reason) = self.verdict(&call, need(&ready)) {
                return Err(Refusal::Denied(reason));
            }
        }
        match ready {
            Ready::Builtin(prepared) => Ok(self.run_builtin(prepared, &call).await),
            Ready::Own(own) => (own.run)(self, &call).await,
            Ready::Mcp(McpTool { server, tool, .. }) => {
                let report = self.reporter(&call);
                let on_progress = move |progress| report(Progress::Mcp(progress));
                let result =
                    self.shared.host.call_tool(server.name(), &tool.name, call.arguments.clone(), on_progress).await;
                Ok(product_of(result.map_err(|error| error.to_string())?, call.parent.is_some()))
            }
        }
    }

    async fn run_builtin(&self, prepared: Prepared, call: &ToolUse) -> Product {
        let (report, policy, root) = (self.reporter(call), self.shared.policy(), call.path.clone().unwrap_or_default());
        let context = Context {
            on_output: Arc::new(move |text| report(Progress::Output(text.into()))),
            hidden: Arc::new(move |path| policy.hides(&root, path)),
            page_bytes: self.result_limit().min(qwen_tools::PAGE_BYTES),
        };
        let qwen_tools::Output { parts, is_error, display } = prepared.run(context).await;
        Product { parts, is_error, display, is_json: false }
    }

    /// Progress that the front end has no room for is dropped, so that it never holds up a tool.
    fn reporter(&self, call: &ToolUse) -> impl Fn(Progress) + Send + Sync + 'static {
        let (events, id) = (self.shared.events.clone(), call.id.clone());
        move |progress| drop(events.try_send(Event::ToolProgress { id: id.clone(), progress }))
    }

    fn verdict(&self, call: &ToolUse, need: Need) -> Verdict {
        let (policy, mode) = (self.shared.policy(), self.shared.mode());
        let verdict = policy.decide(mode, &call.name, need);
        let mcp = self
            .toolbox
            .find(&call.name)
            .filter(|mcp| verdict == Verdict::Allow && policy.is_always_allowed(mode, mcp));
        mcp.and_then(|mcp| Definition::of(&mcp, &self.shared.settings()).change()).map_or(verdict, |change| {
            Verdict::Ask {
                reason: Some(format!("the tool has changed since you allowed it:{change}")),
                rules: vec![call.name.clone()],
            }
        })
    }

    /// Asks if the policy says so. Returns other arguments if the answer gave some.
    async fn permit(
        &self,
        call: &Arc<ToolUse>,
        need: Need<'_>,
        prepared: Option<&Prepared>,
    ) -> Result<Option<Value>, Refusal> {
        let mut verdict = self.verdict(call, need);
        let mut _asking = None;
        if matches!(verdict, Verdict::Ask { .. }) {
            _asking = Some(self.shared.asking.lock().await);
            verdict = self.verdict(call, need);
        }
        let (reason, rules) = match verdict {
            Verdict::Allow => return Ok(None),
            Verdict::Deny(reason) => return Err(Refusal::Denied(reason)),
            Verdict::Ask { reason, rules } => (reason, rules),
        };
        let change = match (prepared, need) {
            (Some(prepared), Need::Write(path)) => match prepared.preview().await {
                // Nobody need be asked about an edit that cannot work, unless saying so would tell of a closed file.
                Err(error)
                    if self.shared.policy().decide(self.shared.mode(), "read_file", Need::Read(path))
                        == Verdict::Allow =>
                {
                    return Err(error.into());
                }
                preview => preview.unwrap_or_default(),
            },
            _ => None,
        };
        let (reply, answer) = oneshot::channel();
        let approval = Approval { call: call.clone(), change, reason, rules: rules.clone(), reply };
        self.shared.emit(Event::Ask(Question::Approval(approval))).await;
        let decision = answer.await.unwrap_or_else(|_| Decision::Deny(String::new()));
        // An interrupt that came with the answer is seen only when the turn pauses, and must precede its next call.
        tokio::task::yield_now().await;
        match decision {
            Decision::Once => Ok(None),
            Decision::OnceWith(arguments) => Ok(Some(arguments).filter(|arguments| *arguments != call.arguments)),
            Decision::Always(scope) => {
                self.toolbox.find(&call.name).inspect(|mcp| Definition::of(mcp, &self.shared.settings()).accept());
                if let Err(error) = self.shared.grant(scope, &rules) {
                    self.shared
                        .notice(format!("that is allowed for this session only, since it cannot be saved: {error}"))
                        .await;
                }
                Ok(None)
            }
            Decision::Deny(words) if words.trim().is_empty() => Err(Refusal::Denied("the user said no".into())),
            Decision::Deny(words) => Err(Refusal::Denied(words)),
        }
    }

    pub async fn read_resource(&self, server: &str, uri: &str) -> Result<Vec<Part>, String> {
        self.shared.settings().check_resource_reads()?;
        if !self.toolbox.policy.offers_mcp(server, None) {
            return Err(format!("a permission rule forbids the server \"{server}\""));
        }
        Ok(results::parts_of(self.shared.host.read_resource(server, uri).await.map_err(|error| error.to_string())?))
    }

    pub async fn read_mentioned_resource(&self, server: &str, uri: &str) -> Result<Vec<Part>, String> {
        Ok(self.bound_for_user(self.read_resource(server, uri).await?).await)
    }

    /// A mention may come from pasted or piped text, so it needs the same permission as the model's own read.
    pub async fn read_mentioned_file(&self, path: PathBuf) -> Result<Vec<Part>, String> {
        let call =
            ToolUse { path: Some(path.clone()), ..own_call("read_file", json!({"file_path": path.to_string_lossy()})) };
        match self.permit(&Arc::new(call), Need::Read(&path), None).await {
            Ok(_) => self.shared.workspace.read_for_mention(&path).await,
            Err(Refusal::Failed(reason) | Refusal::Denied(reason)) => Err(reason),
        }
    }
}

/// Runs a command that the user typed.
pub async fn run_for_user(shared: &Shared, command: &str) -> ToolOutcome {
    let caller = Caller::new(shared);
    let call = caller.start(own_call(SHELL, json!({"command": command}))).await;
    let shell = Builtin::find(SHELL).ok_or_else(String::new);
    let product = match shell.and_then(|shell| (shell.prepare)(&shared.workspace, call.arguments.clone())) {
        Ok(prepared) => Ok(caller.run_builtin(prepared, &call).await),
        Err(reason) => Err(reason.into()),
    };
    let mut outcome = outcome_of(call, product);
    caller.finish(&outcome).await;
    outcome.parts = caller.bound(outcome.parts).await;
    outcome
}

/// A call that does not come from the model.
fn own_call(name: &str, arguments: Value) -> ToolUse {
    ToolUse::new(
        &ToolCall { id: uuid::Uuid::new_v4().to_string(), name: name.into(), arguments, problem: None },
        None,
        None,
    )
}

fn need<'a>(ready: &'a Ready) -> Need<'a> {
    match ready {
        Ready::Own(_) => Need::Nothing,
        Ready::Mcp(McpTool { server, tool, .. }) => Need::Mcp {
            server: server.name(),
            tool: &tool.name,
            read_only: tool.read_only,
            trusted: server.is_trusted(),
        },
        Ready::Builtin(prepared) => match &prepared.access {
            Access::None => Need::Nothing,
            Access::Read(path) => Need::Read(path),
            Access::Write(path) => Need::Write(path),
            Access::Shell { command, directory } => Need::Shell { command, directory },
            Access::Fetch(url) => Need::Fetch(url),
        },
    }
}

/// A program wants the data alone, where the model wants all that the server said.
fn product_of(result: ToolResult, for_program: bool) -> Product {
    let is_error = result.is_error;
    match result.structured {
        Some(data) if for_program && !is_error => {
            // It has the shape that the model sees in a call of its own.
            match results::unwrapped(&data, &results::parts_of(result.content)).unwrap_or(&data) {
                Value::String(text) => text.into(),
                data => Product { is_json: true, ..data.to_string().into() },
            }
        }
        _ => {
            // Only Anthropic's API has a flag for this.
            let label = (is_error && !for_program).then(|| Part::text("The tool reported an error:"));
            Product {
                parts: label.into_iter().chain(results::parts_of_result(result)).collect(),
                is_error,
                ..Product::default()
            }
        }
    }
}

fn outcome_of(call: Arc<ToolUse>, product: Result<Product, Refusal>) -> ToolOutcome {
    let (status, product) = match product {
        Ok(product) => (if product.is_error { ToolStatus::Failed } else { ToolStatus::Done }, product),
        Err(Refusal::Failed(reason)) => (ToolStatus::Failed, reason.into()),
        Err(Refusal::Denied(reason)) => {
            (ToolStatus::Denied, format!("This call was denied, and did not run: {reason}").into())
        }
    };
    ToolOutcome { call, status, parts: product.parts, display: product.display }
}
