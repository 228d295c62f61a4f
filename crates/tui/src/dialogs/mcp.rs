//! `/mcp`: the servers, what each offers, and what can be done about it. Its pages follow the catalog.

use std::rc::Rc;

use qwen_core::mcp::{BlockedKind, Host, Resource, Server, Status, Tool, Transport};
use qwen_core::{Session, context_cost};
use qwen_platform::text::{count, ends};

use super::{Dialog, Item, Menu, Page, trust};
use crate::app::App;
use crate::composer::complete::reference;
use crate::line::{BOLD, CYAN, DIM, GREEN, Line, PLAIN, RED, YELLOW, line, lines, marked};
use crate::transcript::calls::text_of;

const PREVIEW_BYTES: usize = 200_000;
const LOG_LINES: usize = 2000;

pub fn servers(app: &App) -> Dialog {
    let build = |session: &Session| {
        let (catalog, paths) = (session.host().catalog(), &session.settings().paths);
        if catalog.servers.is_empty() {
            let advice = "None is configured. Add one with `qwen mcp add`, or copy those of other programs with /import-config. It appears here at once.";
            return Page::new("MCP servers", lines(advice, PLAIN), Vec::new());
        }
        let mut groups: Vec<(Line, Vec<Item>)> = Vec::new();
        for server in &catalog.servers {
            let file = server.config.file.as_ref().map(|file| format!(" · {}", paths.short(file)));
            let heading = line(&server.config.source, PLAIN).with(file.unwrap_or_default(), DIM);
            let more = match &server.status {
                Status::Ready | Status::Idle => counts(server),
                status => status.failure().map(|failure| failure.reason.clone()).unwrap_or_default(),
            };
            let detail = state(&server.status).with(if more.is_empty() { more } else { format!(" · {more}") }, DIM);
            let item = Item { detail, ..Item::new(server.name(), opens(server, overview)) };
            match groups.iter_mut().find(|(known, _)| *known == heading) {
                Some((_, items)) => items.push(item),
                None => groups.push((heading, vec![item])),
            }
        }
        let items = groups.into_iter().flat_map(|(heading, items)| [Item::heading(heading)].into_iter().chain(items));
        Page { escape: Some("close"), ..Page::list("MCP servers", items.collect()) }
    };
    Menu::live(&app.session, build).into()
}

/// An action that opens a page about `server`, as it is at each moment.
fn opens<F>(server: &Server, page: F) -> impl Fn(&mut App) + 'static
where
    F: Fn(&Server, &Session) -> Page + Clone + 'static,
{
    let name = server.name().to_owned();
    move |app| {
        let (name, page) = (name.clone(), page.clone());
        app.open(Menu::live(&app.session, move |session| match session.host().server(&name) {
            Ok(server) => page(&server, session),
            Err(_) => Page::new(&name, lines("It is no longer in the settings.", PLAIN), Vec::new()),
        }));
    }
}

fn state(status: &Status) -> Line {
    let (text, style) = match status {
        Status::Starting => ("◌ starting", CYAN),
        Status::Ready => ("✓ connected", GREEN),
        Status::Idle => ("○ idle until used", PLAIN),
        Status::Restarting(_) => ("◌ restarting", YELLOW),
        Status::NeedsLogin(_) => ("! needs login", YELLOW),
        Status::Failed(_) => ("✗ failed", RED),
        Status::Blocked(blocked) => match blocked.kind {
            BlockedKind::Disabled => ("○ disabled", DIM),
            BlockedKind::PendingApproval => ("! needs approval", YELLOW),
            BlockedKind::Rejected => ("○ rejected", DIM),
            BlockedKind::Untrusted => ("○ not trusted", DIM),
            BlockedKind::Invalid => ("✗ invalid entry", RED),
        },
    };
    line(text, style)
}

fn counts(server: &Server) -> String {
    let others =
        [(server.prompts.len(), "prompt"), (server.resources.len(), "resource"), (server.templates.len(), "template")];
    let others = others.into_iter().filter(|(number, _)| *number > 0).map(|(number, noun)| count(number, noun));
    [count(server.tools.len(), "tool")].into_iter().chain(others).collect::<Vec<_>>().join(", ")
}

fn fact(name: &str, value: impl AsRef<str>) -> Vec<Line> {
    marked(line(name, DIM).pad(11), lines(value.as_ref(), PLAIN))
}

fn overview(server: &Server, session: &Session) -> Page {
    let (config, settings) = (&server.config, session.settings());
    let is_remote =
        server.transport.is_some_and(|transport| ![Transport::Stdio, Transport::InProcess].contains(&transport));
    let needs_login = matches!(server.status, Status::NeedsLogin(_));
    let mut body = Vec::new();
    if let Status::Blocked(blocked) = &server.status {
        body.extend(fact("Reason", &blocked.reason));
    }
    if let Some(failure) = server.status.failure() {
        body.extend(fact("Reason", &failure.reason));
        body.extend(fact("Stderr", failure.stderr.join("\n")));
        // That hint sends the user to the shell, and the first choice here does the same.
        body.extend(fact("Hint", failure.hint.as_deref().filter(|_| !needs_login).unwrap_or_default()));
    }
    body.extend(fact("About", server.description().unwrap_or_default()));
    body.extend(fact(
        "Source",
        config.file.as_ref().map_or_else(|| config.source.clone(), |file| settings.paths.short(file)),
    ));
    body.extend(fact(if config.target.starts_with("http") { "Address" } else { "Command" }, &config.target));
    body.extend(fact("Transport", server.transport.map(|transport| transport.to_string()).unwrap_or_default()));
    body.extend(fact("Protocol", server.protocol_version.as_deref().unwrap_or_default()));
    body.extend(fact("Start-up", server.startup.map(|time| format!("{} ms", time.as_millis())).unwrap_or_default()));
    if matches!(server.status, Status::Ready | Status::Idle | Status::Restarting(_)) {
        body.extend(fact("Offers", counts(server)));
        body.extend(fact("Context", format!("about {} tokens when its tools are loaded", context_cost(server))));
    }
    body.extend(server.warnings.iter().flat_map(|warning| fact("Warning", warning)));

    let name: Rc<str> = server.name().into();
    let named = |label: &str, action: fn(&mut App, &str)| {
        let name = name.clone();
        Item::new(label, move |app| action(app, &name))
    };
    let mut items = Vec::new();
    items.extend(
        (server.tools.len() + server.hidden_tools.len() > 0).then(|| Item::new("View tools", opens(server, tools))),
    );
    items.extend((!server.prompts.is_empty()).then(|| Item::new("View prompts", opens(server, prompts))));
    items.extend(
        (server.resources.len() + server.templates.len() > 0)
            .then(|| Item::new("View resources", opens(server, resources))),
    );
    match config.launch.as_ref().map_err(|blocked| blocked.kind) {
        Ok(_) => {
            items.push(Item::new("View logs", opens(server, logs)));
            items.push(named("Reconnect", |app, name| {
                on_host(app, name, async |host, name| host.reconnect(name).await.map(|_| "Connected to"));
            }));
            if is_remote {
                let log_in = named("Log in", |app, name| {
                    on_host(app, name, async |host, name| host.login(name).await.map(|_| "Logged in to"));
                });
                items.insert(if needs_login { 0 } else { items.len() }, log_in);
                items.push(named("Log out", |app, name| {
                    let outcome = |had_login| if had_login { "Logged out of" } else { "There was no login to" };
                    on_host(app, name, async move |host, name| host.logout(name).await.map(outcome));
                }));
            }
            items.push(named("Disable", |app, name| {
                app.changed(app.session.settings().enable_server(name, false)).unwrap_or_default()
            }));
        }
        Err(BlockedKind::Disabled) => {
            items.push(named("Enable", |app, name| {
                app.changed(app.session.settings().enable_server(name, true)).unwrap_or_default()
            }));
        }
        Err(BlockedKind::PendingApproval | BlockedKind::Rejected) => items.push(named("Review it", |app, name| {
            let settings = app.session.settings();
            settings.definition(name).into_iter().for_each(|definition| app.open(trust::server(definition, &settings)));
        })),
        Err(BlockedKind::Untrusted) => items.push(Item::new("Review the folder", |app| app.open(trust::folder(app)))),
        Err(BlockedKind::Invalid) => {}
    }
    Page {
        title: line(server.name(), BOLD).with("  ", PLAIN).join(state(&server.status)),
        body,
        items,
        ..Page::default()
    }
}

fn on_host(
    app: &mut App,
    name: &str,
    work: impl AsyncFnOnce(&Host, &str) -> Result<&'static str, qwen_core::mcp::Error> + 'static,
) {
    let (host, name) = (app.session.host().clone(), name.to_owned());
    let outcome = async move { work(&host, &name).await.map(|news| format!("{news} {name}.")) };
    app.spawn(outcome, |app, outcome| match outcome {
        Ok(news) => app.transcript.note(&news),
        Err(error) => app.transcript.error(&error.to_string()),
    });
}

fn tools(server: &Server, _: &Session) -> Page {
    let mut all: Vec<_> = server
        .tools
        .iter()
        .map(|tool| (tool, ""))
        .chain(server.hidden_tools.iter().map(|tool| (tool, "(off) ")))
        .collect();
    all.sort_by_key(|(tool, _)| &tool.name);
    let item = |(tool, state): (&Tool, &str)| {
        let name = tool.name.clone();
        Item::new(&tool.name, opens(server, move |server, _| tool_page(server, &name)))
            .detail(format!("{state}{}", tool.description))
    };
    Page::list(format!("Tools of {}", server.name()), all.into_iter().map(item).collect())
}

fn tool_page(server: &Server, name: &str) -> Page {
    let Some(tool) = server.tools.iter().chain(server.hidden_tools.iter()).find(|tool| tool.name == name) else {
        return Page::new(name, lines("The server does not list it now.", PLAIN), Vec::new());
    };
    let (is_on, definition) = (server.tool(name).is_some(), tool.definition());
    let mut body = lines(&tool.description, PLAIN);
    for (key, heading) in
        [("annotations", "Annotations"), ("inputSchema", "Input schema"), ("outputSchema", "Output schema")]
    {
        if let Some(value) = definition.get(key) {
            body.extend((!body.is_empty()).then(Line::default));
            body.push(line(heading, BOLD));
            body.extend(lines(&format!("{value:#}"), PLAIN));
        }
    }
    let (server, tool) = (server.name().to_owned(), name.to_owned());
    let toggle = Item::new(if is_on { "Turn it off" } else { "Turn it on" }, move |app| {
        app.changed(app.session.settings().enable_tool(&server, &tool, !is_on));
    });
    let title = line(name, BOLD).join(if is_on { line("  ✓ on", GREEN) } else { line("  ○ off", DIM) });
    Page { title, body, items: vec![toggle], ..Page::default() }
}

fn prompts(server: &Server, session: &Session) -> Page {
    let own = session
        .commands()
        .into_iter()
        .filter(|command| command.prompt.as_ref().is_some_and(|(name, _)| name == server.name()));
    let items = own.map(|command| {
        let typed = format!("/{} ", command.name);
        let label = format!("{typed}{}", command.hint);
        let write = move |app: &mut App| {
            app.close_all();
            app.composer.set("");
            app.composer.insert(&typed, &app.session);
        };
        Item::new(label.trim_end(), write).detail(&command.description)
    });
    Page::list(format!("Prompts of {}", server.name()), items.collect())
}

fn resources(server: &Server, _: &Session) -> Page {
    let name: Rc<str> = server.name().into();
    let lists = [(&server.resources, false), (&server.templates, true)];
    let items = lists.into_iter().flat_map(|(list, is_template)| {
        let name = &name;
        list.iter().enumerate().map(move |(place, resource)| {
            let (name, list) = (name.clone(), list.clone());
            let open = move |app: &mut App| app.open(resource_page(&name, &list[place], is_template));
            Item::new(&resource.uri, open).detail(resource.title.as_ref().unwrap_or(&resource.name))
        })
    });
    Page::list(format!("Resources of {name}"), items.collect())
}

fn resource_page(server: &str, resource: &Resource, is_template: bool) -> Page {
    let (whole, typed) = (format!("@{server}:{}", resource.uri), reference(server, resource, is_template));
    let body = [
        fact("Reference", &whole),
        fact("Type", resource.mime.as_deref().unwrap_or_default()),
        fact("About", &resource.description),
    ];
    let insert = move || {
        let typed = typed.clone();
        Item::new("Insert the reference", move |app| {
            app.close_all();
            app.composer.insert(&typed, &app.session);
        })
    };
    let mut items = vec![insert()];
    let (server, uri) = (server.to_owned(), resource.uri.clone());
    let preview = move |app: &mut App| {
        let (session, server, uri, whole, insert) =
            (app.session.clone(), server.clone(), uri.clone(), whole.clone(), insert());
        let read = async move { session.read_resource(&server, &uri).await };
        app.wait("Reading…", Rc::default(), read, move |app, parts| match parts {
            Ok(parts) => app.open(Page::new(whole, lines(&ends(&text_of(&parts), PREVIEW_BYTES), PLAIN), vec![insert])),
            Err(error) => app.fail(error),
        });
    };
    items.extend((!is_template).then(|| Item::new("Preview", preview)));
    Page::new(resource.title.as_ref().unwrap_or(&resource.name), body.concat(), items)
}

fn logs(server: &Server, session: &Session) -> Page {
    let log = session.host().logs(server.name()).unwrap_or_else(|error| error.to_string());
    let entry = |text: &str| {
        let (time, text) = text.split_once(' ').unwrap_or(("", text));
        line(time.get(11..19).unwrap_or(time), DIM).with(" ", PLAIN).hang().with(text, PLAIN)
    };
    let mut body: Vec<_> = log.lines().rev().take(LOG_LINES).map(entry).collect();
    body.reverse();
    body.extend(log.is_empty().then(|| line("Nothing is logged yet.", DIM)));
    Page { starts_at_end: true, ..Page::new(format!("Log of {} (UTC)", server.name()), body, Vec::new()) }
}
