//! The `qwen mcp` commands that change settings.

use qwen_testkit::{Output, Sandbox, sandbox};
use serde_json::{Value, json};

use crate::scene::{has, mode};

const USER: &str = "~/.qwen/settings.json";

fn added(line: &str) -> Value {
    let mut sandbox = sandbox!();
    sandbox.set("DB_CONNECTION_STRING", "db://x").set("EXTERNAL_API_KEY", "k").shell(line).ok().prints("Added");
    sandbox.read_json(USER)["mcpServers"].take()
}

#[test]
fn the_manuals_commands_write_what_a_person_would() {
    let url = "http://localhost:3000/mcp";
    assert_eq!(
        added("qwen mcp add --transport http my-server http://localhost:3000/mcp"),
        json!({"my-server": {"httpUrl": url}})
    );
    assert_eq!(
        added("qwen mcp add --scope user --transport http my-server http://localhost:3000/mcp"),
        json!({"my-server": {"httpUrl": url}})
    );
    assert_eq!(
        added(
            "qwen mcp add pythonTools -e DATABASE_URL=$DB_CONNECTION_STRING -e API_KEY=$EXTERNAL_API_KEY \\\n --timeout 15000 python -m my_mcp_server --port 8080"
        ),
        json!({"pythonTools": {"command": "python", "args": ["-m", "my_mcp_server", "--port", "8080"], "env": {"DATABASE_URL": "db://x", "API_KEY": "k"}, "timeout": 15000}})
    );
    assert_eq!(
        added(
            "qwen mcp add --transport http httpServerWithAuth http://localhost:3000/mcp \\\n --header \"Authorization: Bearer your-api-token\" --timeout 5000"
        ),
        json!({"httpServerWithAuth": {"httpUrl": url, "headers": {"Authorization": "Bearer your-api-token"}, "timeout": 5000}})
    );
    assert_eq!(
        added("qwen mcp add --transport sse sseServer http://localhost:8080/sse --timeout 30000"),
        json!({"sseServer": {"url": "http://localhost:8080/sse", "timeout": 30000}})
    );
    assert_eq!(
        added(
            "qwen mcp add --transport sse oauth-server https://api.example.com/sse/ \
             --oauth-client-id your-client-id --oauth-redirect-uri https://your-server.com/oauth/callback \
             --oauth-authorization-url https://provider.example.com/authorize --oauth-token-url https://provider.example.com/token"
        ),
        json!({"oauth-server": {"url": "https://api.example.com/sse/", "oauth": {"enabled": true, "clientId": "your-client-id",
            "redirectUri": "https://your-server.com/oauth/callback", "authorizationUrl": "https://provider.example.com/authorize",
            "tokenUrl": "https://provider.example.com/token"}}})
    );
    assert_eq!(added("qwen mcp add my-server false; qwen mcp list; qwen mcp remove my-server"), json!({}));
}

#[test]
fn every_option_has_its_key() {
    let line = "qwen mcp add --include-tools 'a, b' s --trust https://h/sse -H 'A: 1' -H B:2:3 --exclude-tools c,d --description 'x y' \
        --oauth-client-secret s --oauth-scopes r,w --oauth-client-metadata-url https://h/c.json";
    assert_eq!(
        added(line)["s"],
        json!({"httpUrl": "https://h/sse", "headers": {"A": "1", "B": "2:3"}, "trust": true, "description": "x y", "includeTools": ["a", "b"],
            "excludeTools": ["c", "d"], "oauth": {"enabled": true, "clientSecret": "s", "clientMetadataUrl": "https://h/c.json", "scopes": ["r", "w"]}})
    );
    assert_eq!(added("qwen mcp add s -e A=b=c -e B= -e C cmd")["s"]["env"], json!({"A": "b=c", "B": "", "C": "${C}"}));
}

#[test]
fn all_that_follows_a_command_is_the_servers() {
    for (words, args) in [
        ("docker run -e X -t img", json!(["run", "-e", "X", "-t", "img"])),
        ("-- npx -y pkg", json!(["-y", "pkg"])),
        ("npx -- -y pkg -- x", json!(["-y", "pkg", "--", "x"])),
        ("-- cargo -- x", json!(["--", "x"])),
        ("cmd /c 'a b' 1.10 '' --help -d", json!(["/c", "a b", "1.10", "", "--help", "-d"])),
    ] {
        assert_eq!(added(&format!("qwen mcp add s {words}"))["s"]["args"], args, "{words}");
    }
    sandbox!().shell("qwen mcp add s npx pkg --scope project").ok().warns("--scope follows the command");
}

#[test]
fn a_bad_request_changes_nothing() {
    for (words, complaint) in [
        ("add s --oauth-client-id x cmd", "do not apply to a stdio server"),
        ("add s --timeout soon cmd", "--timeout"),
        ("add s --tusrt cmd", "--tusrt"),
        ("add -t http s localhost:3000", "not a URL"),
        ("add -t stdio s https://h", "needs a command"),
        ("add s https://h extra", "one URL"),
        ("add s https://h -H token", "not a header"),
        ("add '' cmd", "cannot be a server's name"),
        ("add s", "required"),
        ("add-json s '{\"command\": 1'", "the JSON:1:"),
        ("remove s", "no MCP server named \"s\""),
        ("disable s", "no MCP server named \"s\""),
        ("approve s", "no MCP server named \"s\""),
    ] {
        let sandbox = sandbox!();
        sandbox.shell(&format!("qwen mcp {words}")).exits(1).warns(complaint);
        assert!(!sandbox.path(USER).exists(), "{words}");
    }
    sandbox!().shell("cd; qwen mcp add -s project s cmd").exits(1).warns("the home folder has no project settings");
}

#[test]
fn an_edit_keeps_comments_variables_line_ends_mode_and_links() {
    let mut sandbox = sandbox!();
    let before = "\u{feff}{\r\n\t// mine\r\n\t\"zeta\": 1.10,\r\n\t\"mcpServers\": {\r\n\t\t\"a\": {\"url\": \"http://h\", \"headers\": {\"X\": \"Bearer $TOKEN\"}}, // why\r\n\t},\r\n}\r\n";
    let real = sandbox.write("~/dotfiles/qwen.json", before);
    sandbox.set("TOKEN", "hunter22").shell("mkdir ~/.qwen; ln -s ../dotfiles/qwen.json ~/.qwen/settings.json; chmod 640 ~/dotfiles/qwen.json; qwen mcp add b cmd").ok();
    assert_eq!(
        sandbox.read(USER),
        before.replace(
            "// why\r\n",
            "// why\r\n\t\t\"b\": {\r\n\t\t\t\"command\": \"cmd\",\r\n\t\t\t\"args\": [],\r\n\t\t},\r\n"
        )
    );
    sandbox.run(&["mcp", "remove", "b"]).ok();
    assert_eq!((sandbox.read(USER).as_str(), mode(&real), sandbox.path(USER).is_symlink()), (before, 0o640, true));
}

#[test]
fn adding_and_removing_leaves_any_file_byte_for_byte() {
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..40 {
        let (newline, indent) = (["\n", "\r\n"][random.usize(..2)], ["  ", "    ", "\t"][random.usize(..3)]);
        let mut members = |depth: usize, extra: Option<String>| {
            let values = ["1.50", "\"$A \\u00e9 字\"", "[1, /* in */ 2]", "{\"command\":\"x\"}", "null"];
            let mut items: Vec<_> = (0..random.usize(1..4))
                .map(|n| format!("\"k{n}\" : {}", values[random.usize(..values.len())]))
                .collect();
            extra.into_iter().for_each(|extra| items.insert(random.usize(..items.len()), extra));
            let (last, trailing, pad) = (items.len() - 1, random.bool(), indent.repeat(depth));
            let line = |(place, item)| {
                let above = if random.bool() { format!("{pad}// about \"it\"{newline}") } else { String::new() };
                format!(
                    "{above}{pad}{item}{}{}{newline}",
                    if place < last || trailing { "," } else { "" },
                    ["", " // beside"][random.usize(..2)]
                )
            };
            format!(
                "{{{newline}{}{}}}",
                items.into_iter().enumerate().map(line).collect::<String>(),
                indent.repeat(depth - 1)
            )
        };
        let servers = members(2, None);
        let before = members(1, Some(format!("\"mcpServers\": {servers}")));
        let sandbox = sandbox!();
        sandbox.write(USER, &before);
        sandbox
            .shell("qwen mcp add new -e A=b cmd 'x\"y\\'; qwen mcp get new; qwen mcp remove new")
            .ok()
            .prints(r#""x\"y\\""#);
        assert_eq!(sandbox.read(USER), before);
    }
}

#[test]
fn twenty_edits_at_once_all_land_in_a_private_file() {
    let sandbox = sandbox!();
    let children: Vec<_> =
        (0..20).map(|n| sandbox.command(&["mcp", "add", &format!("s{n}"), "cmd"]).spawn().unwrap()).collect();
    children.into_iter().for_each(|child| drop(Output::of(child).ok()));
    assert_eq!(
        (sandbox.read_json(USER)["mcpServers"].as_object().unwrap().len(), mode(&sandbox.path(USER))),
        (20, 0o600)
    );
}

#[test]
fn remove_finds_the_scope_unless_both_have_the_name() {
    let sandbox = sandbox!();
    sandbox
        .shell(
            "qwen mcp add both u; qwen mcp add -s project both p; qwen mcp add -s project only p; qwen mcp remove only",
        )
        .ok();
    sandbox.run(&["mcp", "remove", "both"]).exits(1).warns("--scope");
    sandbox.run(&["mcp", "remove", "both", "-s", "project"]).ok();
    assert_eq!(sandbox.read_json(".qwen/settings.json"), json!({"mcpServers": {}}));
    sandbox.run(&["mcp", "add", "both", "again"]).ok().prints("Replaced");
}

#[test]
fn a_server_can_be_turned_off_and_on() {
    let sandbox = sandbox!();
    sandbox
        .settings(json!({"mcpServers": {"s": {"command": "x"}, "t1": {"command": "x"}}, "mcp": {"excluded": ["t*"]}}));
    sandbox.shell("qwen mcp disable s; qwen mcp disable s; qwen mcp get s").ok().prints("qwen mcp enable s");
    assert_eq!(sandbox.read_json(USER)["mcp"]["excluded"], json!(["t*", "s"]));
    sandbox.shell("qwen mcp enable s; qwen mcp get s").ok().hides("Not started");
    sandbox.run(&["mcp", "enable", "t1"]).exits(1).warns("matches \"t*\"");
}

#[test]
fn secrets_typed_into_an_entry_are_not_shown() {
    let sandbox = sandbox!();
    sandbox.settings(json!({"mcpServers": {
        "a": {"command": "false", "args": ["--api-key", "hunter22", "--token=hunter22", "postgres://me:hunter22@db/x", "Authorization: Bearer hunter22"], "env": {"MY_TOKEN": "hunter22", "LEVEL": "plain"}},
        "b": {"httpUrl": "http://127.0.0.1:9/mcp?api_key=hunter22&v=2", "headers": {"X-Whatever": "hunter22"}, "oauth": {"clientSecret": "hunter22", "tokenUrl": "https://issuer.invalid/token"}},
    }}));
    let shown = sandbox
        .shell("qwen mcp get a; qwen mcp get b --json; qwen mcp list --allowed-mcp-server-names a")
        .ok()
        .hides("hunter22");
    ["postgres://me:***@db/x", "plain", "?api_key=***&v=2", "https://issuer.invalid/token"]
        .iter()
        .for_each(|kept| has(&shown.stdout, kept));
}

#[test]
fn a_snippet_is_taken_however_it_is_wrapped() {
    let entry = r#"{"type": "http", "url": "https://h/${PATH_PART}",}"#;
    for snippet in [
        entry.into(),
        format!(r#""x": {entry}"#),
        format!(r#"{{"mcpServers": {{"x": {entry}}}}}"#),
        format!(r#"{{"servers": {{"y": {{}}, "s": {entry}}}}}"#),
    ] {
        let sandbox = sandbox!();
        sandbox.run(&["mcp", "add-json", "s", &snippet]).ok();
        assert_eq!(sandbox.read_json(USER), json!({"mcpServers": {"s": {"httpUrl": "https://h/${PATH_PART}"}}}));
    }
}

fn with_other_hosts() -> Sandbox {
    let mut sandbox = sandbox!();
    let applications = if cfg!(target_os = "macos") { "~/Library/Application Support" } else { "~/.config" };
    let projects = json!({sandbox.project.to_str().unwrap(): {"mcpServers": {"local": {"command": "l"}}}});
    sandbox.settings(json!({"mcpServers": {"taken": {"command": "$SECRET"}}}));
    sandbox.write("~/.claude.json", json!({"mcpServers": {"code": {"type": "http", "url": "https://c", "headers": {"K": "${SECRET}"}}, "taken": {"command": "x"}}, "projects": projects}).to_string());
    sandbox.write(
        &format!("{applications}/Claude/claude_desktop_config.json"),
        r#"{"mcpServers": {"desktop": {"command": "d"}, "broken": {}}}"#,
    );
    sandbox.write(
        "~/.cursor/mcp.json",
        r#"{"mcpServers": {"cursor": {"url": "https://u", "headers": {"K": "${env:SECRET}"}}}}"#,
    );
    sandbox.write(
        &format!("{applications}/Code/User/mcp.json"),
        r#"{"servers": {"vs": {"type": "sse", "url": "https://v"}, "asks": {"command": "${input:key}"},}}"#,
    );
    sandbox.write("~/.gemini/settings.json", r#"{"mcpServers": {"gemini": {"httpUrl": "https://g", "trust": true}}}"#);
    sandbox.write("~/.codex/config.toml", "[mcp_servers.codex]\nurl = 'https://x'\nheaders = 'odd'\nbearer_token_env_var = 'SECRET'\ntool_timeout_sec = 1.5\ndisabled_tools = ['rm']\n[mcp_servers.off]\ncommand = 'o'\nenabled = false");
    sandbox.set("SECRET", "hunter22");
    sandbox
}

#[test]
fn servers_are_imported_from_six_hosts_with_no_variable_expanded() {
    let sandbox = with_other_hosts();
    let before = sandbox.read(USER);
    sandbox.run(&["mcp", "import", "--dry-run"]).ok().prints("Would import codex");
    assert_eq!(sandbox.read(USER), before);
    let report = sandbox.run(&["mcp", "import"]).ok();
    ["taken", "broken", "asks", "off"].iter().for_each(|name| has(&report.stdout, &format!("Skipped {name} from")));
    assert_eq!(
        sandbox.read_json(USER)["mcpServers"],
        json!({
            "taken": {"command": "$SECRET"},
            "code": {"httpUrl": "https://c", "headers": {"K": "${SECRET}"}},
            "desktop": {"command": "d"},
            "cursor": {"httpUrl": "https://u", "headers": {"K": "${SECRET}"}},
            "vs": {"url": "https://v"},
            "gemini": {"httpUrl": "https://g", "trust": true},
            "codex": {"httpUrl": "https://x", "headers": {"Authorization": "Bearer ${SECRET}"}, "timeout": 1500, "excludeTools": ["rm"]},
        })
    );
}

#[test]
fn import_config_works_with_no_model_and_one_broken_file_stops_no_other() {
    let sandbox = with_other_hosts();
    sandbox.write(".cursor/mcp.json", "{oops");
    sandbox.run(&["-p", "/import-config --scope project"]).ok().prints("Imported local").prints("mcp.json:1:2");
    assert_eq!(sandbox.read_json(".qwen/settings.json"), json!({"mcpServers": {"local": {"command": "l"}}}));
}
