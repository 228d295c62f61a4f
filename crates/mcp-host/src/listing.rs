//! Fetching the four lists, page by page and item by item.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use serde_json::json;
use serde_json::value::RawValue;

use crate::connection::{Connection, Extras};
use crate::entry::filter_names;
use crate::error::{Fault, METHOD_NOT_FOUND};
use crate::inbox::MAX_MESSAGE;
use crate::{Prompt, Resource, Server, Tool, decode};

const MAX_PAGES: usize = 1_000;
const MAX_ITEMS: usize = 100_000;
/// A server that filters its pages may send empty ones, but not for ever.
const MAX_BARREN_PAGES: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Tools,
    Prompts,
    Resources,
    Templates,
}

pub enum List {
    Tools(Vec<Tool>),
    Prompts(Vec<Prompt>),
    Resources(Vec<Resource>),
    Templates(Vec<Resource>),
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Tools, Self::Prompts, Self::Resources, Self::Templates];

    pub fn method(self) -> &'static str {
        match self {
            Self::Tools => "tools/list",
            Self::Prompts => "prompts/list",
            Self::Resources => "resources/list",
            Self::Templates => "resources/templates/list",
        }
    }

    pub fn capability(self) -> &'static str {
        self.method().split('/').next().unwrap_or_default()
    }

    pub async fn fetch(self, connection: &Arc<Connection>) -> Result<List, Fault> {
        let mirrors_headers = connection.mirrors_headers();
        let tool = |raw: &RawValue, position| Tool::decode(raw, position, mirrors_headers);
        let prompt = |raw: &RawValue, _| Prompt::decode(decode::value(raw)?);
        let resource = |key| move |raw: &RawValue, _| Resource::decode(decode::value(raw)?, key);
        Ok(match self {
            Self::Tools => List::Tools(self.pages(connection, tool, |tool| &tool.name).await?),
            Self::Prompts => List::Prompts(self.pages(connection, prompt, |prompt| &prompt.name).await?),
            Self::Resources => List::Resources(self.pages(connection, resource("uri"), |item| &item.uri).await?),
            Self::Templates => {
                List::Templates(self.pages(connection, resource("uriTemplate"), |item| &item.uri).await?)
            }
        })
    }

    async fn pages<T>(
        self,
        connection: &Arc<Connection>,
        decode: impl Fn(&RawValue, usize) -> Result<T, String>,
        identity: fn(&T) -> &String,
    ) -> Result<Vec<T>, Fault> {
        let (context, method) = (connection.context(), self.method());
        let key = if self == Self::Templates { "resourceTemplates" } else { self.capability() };
        let (mut items, mut names, mut cursors) = (Vec::new(), HashSet::new(), HashSet::new());
        let (mut params, mut size, mut barren) = (json!({}), 0, 0);
        loop {
            let reply = match connection.exchange(method, &mut params, Extras::default()).await {
                Err(fault) if fault.code() == Some(METHOD_NOT_FOUND) => return Ok(items),
                reply => reply?,
            };
            let bad = |_| Fault::BadReply(format!("`{key}` is no list"));
            let page: HashMap<String, &RawValue> = serde_json::from_str(reply.get()).map_err(bad)?;
            let listed: Option<Vec<&RawValue>> =
                serde_json::from_str(page.get(key).map_or("null", |raw| raw.get())).map_err(bad)?;
            (size, barren) = (size + reply.get().len(), barren + 1);
            for raw in listed.unwrap_or_default().into_iter().take(MAX_ITEMS + 1) {
                match decode(raw, items.len()) {
                    Ok(item) if names.insert(identity(&item).clone()) => {
                        items.push(item);
                        barren = 0;
                    }
                    Ok(_) => {}
                    Err(reason) => context.warn(&format!("an item of {method} is left out: {reason}")),
                }
            }
            let cursor = page.get("nextCursor").and_then(|raw| decode::value(raw).ok());
            let cursor = cursor.filter(|cursor| !cursor.is_null() && cursor != "");
            let trouble = match &cursor {
                _ if items.len() > MAX_ITEMS => format!("it has more than {MAX_ITEMS} items"),
                None => return Ok(items),
                Some(cursor) if !cursors.insert(cursor.to_string()) => "it repeats a cursor".into(),
                Some(_) if cursors.len() >= MAX_PAGES => format!("it has more than {MAX_PAGES} pages"),
                Some(_) if barren >= MAX_BARREN_PAGES => "its pages bring nothing new".into(),
                Some(_) if size > MAX_MESSAGE => format!("it is larger than {} MiB", MAX_MESSAGE >> 20),
                Some(cursor) => {
                    params["cursor"] = cursor.clone();
                    continue;
                }
            };
            items.truncate(MAX_ITEMS);
            context.warn(&format!(
                "{method} was stopped after {}, because {trouble}",
                qwen_platform::text::count(items.len(), "item")
            ));
            return Ok(items);
        }
    }
}

impl Server {
    pub(crate) fn take_list(&mut self, list: List) {
        fn replace<T: PartialEq>(held: &mut Arc<[T]>, new: Vec<T>) {
            if **held != *new {
                *held = new.into();
            }
        }
        match list {
            List::Tools(tools) => {
                let offered = |tool: &Tool| self.config.entry().is_some_and(|entry| entry.offers(&tool.name));
                let (tools, hidden) = tools.into_iter().partition(offered);
                // Equal definitions may differ in what was derived from them, if the old ones came from the cache.
                let is_derived_alike =
                    self.tools.iter().zip(&tools as &Vec<Tool>).all(|(a, b)| a.mirrored == b.mirrored);
                if !is_derived_alike {
                    self.tools = Arc::default();
                }
                replace(&mut self.tools, tools);
                self.hidden_tools = hidden.into();
            }
            List::Prompts(prompts) => replace(&mut self.prompts, prompts),
            List::Resources(resources) => replace(&mut self.resources, resources),
            List::Templates(templates) => replace(&mut self.templates, templates),
        }
    }

    /// Hidden ones too, in the server's order.
    pub(crate) fn all_tools(&self) -> Vec<&Tool> {
        let mut tools: Vec<_> = self.tools.iter().chain(self.hidden_tools.iter()).collect();
        tools.sort_by_key(|tool| tool.position);
        tools
    }

    pub(crate) fn filter_warnings(&self) -> Vec<String> {
        let Some(entry) = self.config.entry() else { return Vec::new() };
        let filters = [
            ("includeTools", entry.include_tools.as_deref().unwrap_or_default()),
            ("excludeTools", &entry.exclude_tools),
        ];
        let exists = |name: &str| self.tools.iter().chain(self.hidden_tools.iter()).any(|tool| tool.name == name);
        let mut warnings = Vec::new();
        for (key, filter) in filters {
            let unmatched = filter.iter().flat_map(|item| filter_names(item)).filter(|name| !exists(name));
            warnings.extend(unmatched.map(|name| format!("\"{name}\" in `{key}` matches none of its tools")));
        }
        if entry.include_tools.as_ref().is_some_and(Vec::is_empty) {
            warnings.push("`includeTools` is empty, which hides every tool".into());
        }
        warnings
    }
}
