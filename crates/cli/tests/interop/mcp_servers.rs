//! `qwen mcp` against servers on the official SDKs.

use qwen_testkit::{Output, Sandbox, eventually};
use serde_json::{Value, json};

use crate::programs::{at_terminal, everything, python_server, sandbox};

fn using<'a>(sandbox: &'a Sandbox, entry: &Value) -> impl Fn(&[&str]) -> Output + use<'a> {
    sandbox.settings(json!({"mcpServers": {"s": entry}}));
    |args| sandbox.run(&[&["mcp"], args].concat())
}

fn use_everything(transport: &str) {
    let sandbox = sandbox();
    let server = everything(&sandbox, transport);
    let mcp = using(&sandbox, &server.entry);
    let listed = &mcp(&["list", "--json"]).ok().json()[0];
    assert_eq!(
        [&listed["status"], &listed["transport"], &listed["protocolVersion"], &listed["warnings"]],
        [&json!("connected"), &json!(transport), &json!("2025-11-25"), &json!([])]
    );
    mcp(&["call", "s", "get-sum", "a=17", "b=25"]).ok().prints("is 42");
    mcp(&["call", "s", "get-tiny-image"]).ok().prints("[image/png, ");
    mcp(&["call", "s", "get-roots-list"]).ok().prints(&format!("file://{}", sandbox.project.display()));
    mcp(&["call", "s", "trigger-long-running-operation", "duration=0.1", "steps=2"]).ok().warns("progress: 1/2");
    mcp(&["call", "s", "trigger-elicitation-request", "--answer", r#"{"name": "Ada"}"#]).ok().prints("Name: Ada");
    mcp(&["prompt", "s", "args-prompt", "Oslo"]).ok().prints("weather in Oslo");
    mcp(&["read", "s", "demo://resource/dynamic/text/3"]).ok().prints("Resource 3");
}

#[test]
fn the_reference_server_works_over_stdio() {
    use_everything("stdio");
}

#[test]
fn the_reference_server_works_over_streamable_http() {
    use_everything("http");
}

#[test]
fn the_reference_server_works_over_sse() {
    use_everything("sse");
}

#[test]
fn a_tool_that_runs_only_as_a_task_gives_its_result() {
    let sandbox = sandbox();
    let server = everything(&sandbox, "stdio");
    using(&sandbox, &server.entry)(&["call", "s", "simulate-research-query", "topic=otters"])
        .ok()
        .prints("Report: otters");
}

#[test]
fn a_wrong_transport_in_the_entry_is_found_out() {
    let sandbox = sandbox();
    for (transport, key, wrong) in [("http", "httpUrl", "sse"), ("sse", "url", "http")] {
        let server = everything(&sandbox, transport);
        let entry = json!({"type": wrong, "url": server.entry[key], "discoveryTimeoutMs": 60_000});
        using(&sandbox, &entry)(&["list"]).ok().prints(&format!("({transport}) - Connected"));
    }
}

#[test]
fn everyday_servers_work() {
    let sandbox = sandbox();
    let note = sandbox.write("note.txt", "héllo 世界");
    sandbox.shell("git init -q").ok();
    // It is given no folder, so it can only know of the project through roots.
    let files = using(&sandbox, &json!({"command": "mcp-server-filesystem"}));
    files(&["call", "s", "read_text_file", &format!("path={}", note.display())]).ok().prints("héllo 世界");
    let memory =
        using(&sandbox, &json!({"command": "mcp-server-memory", "env": {"MEMORY_FILE_PATH": sandbox.path("m")}}));
    memory(&["call", "s", "create_entities", r#"entities=[{"name":"Ada","entityType":"person","observations":[]}]"#])
        .ok();
    memory(&["call", "s", "read_graph"]).ok().prints("Ada");
    let git = using(&sandbox, &json!({"command": "mcp-server-git", "discoveryTimeoutMs": 120_000}));
    git(&["call", "s", "git_status", "repo_path=."]).ok().prints("note.txt");
}

fn use_python(transport: &str, negotiation: Option<&str>, revision: &str) {
    let sandbox = sandbox();
    let mut server = python_server(&sandbox, "sdk_server.py", transport);
    server.entry["versionNegotiation"] = json!(negotiation);
    let mcp = using(&sandbox, &server.entry);
    let listed = &mcp(&["list", "--json"]).ok().json()[0];
    assert_eq!([&listed["protocolVersion"], &listed["warnings"]], [&json!(revision), &json!([])], "{listed}");
    assert_eq!(mcp(&["call", "s", "add", "a=40", "b=2"]).ok().stdout, "42\n");
    mcp(&["call", "s", "book", "--answer", r#"{"name": "Ada"}"#]).ok().prints("2 seats for Ada");
    mcp(&["call", "s", "count"]).ok().warns("1/2 half way");
    mcp(&["prompt", "s", "greet", "Ada", "Lovelace"]).ok().prints("user: Say hello to Ada Lovelace");
    mcp(&["read", "s", "notes://世界"]).ok().prints("A note on 世界");
}

#[test]
fn the_python_sdk_works_over_stdio() {
    use_python("stdio", None, "2025-11-25");
}

#[test]
fn the_python_sdk_works_over_http_in_the_newest_revision() {
    use_python("http", None, "2026-07-28");
}

#[test]
fn the_python_sdk_works_over_http_in_the_older_era_on_request() {
    use_python("http", Some("legacy"), "2025-11-25");
}

#[test]
fn the_python_sdk_works_over_sse() {
    use_python("sse", None, "2025-11-25");
}

#[test]
fn a_server_of_only_the_newest_revision_needs_no_setting() {
    use_python("modern-stdio", None, "2026-07-28");
}

#[test]
fn a_server_of_only_the_newest_revision_works_when_probed() {
    use_python("modern-stdio", Some("auto"), "2026-07-28");
}

#[test]
fn a_private_ca_is_named_as_the_problem_until_it_is_configured() {
    let mut sandbox = sandbox();
    let request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
    sandbox.shell(&format!("{request} -subj /CN=ca -keyout ca.key -out ca.pem")).ok();
    let leaf = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE -CA ca.pem -CAkey ca.key";
    sandbox.shell(&format!("{request} -subj /CN=server {leaf} -keyout server.key -out server.pem")).ok();
    let (server, ca) = (python_server(&sandbox, "sdk_server.py", "https"), sandbox.path("ca.pem"));
    using(&sandbox, &server.entry)(&["doctor"])
        .exits(1)
        .prints("TLS certificate is not trusted")
        .prints("extraCaCerts");
    let add = ["mcp", "call", "s", "add", "a=1"];
    sandbox.settings(json!({"mcpServers": {"s": server.entry}, "extraCaCerts": ca})).run(&add).ok();
    sandbox.settings(json!({"mcpServers": {"s": server.entry}}));
    // The second of these stands for the system's own store.
    for variable in ["NODE_EXTRA_CA_CERTS", "SSL_CERT_FILE"] {
        sandbox.set(variable, ca.display()).run(&add).ok();
        sandbox.env.remove(variable);
    }
    // The same server is no model, but its 404 shows that the handshake passed.
    sandbox.settings(json!({}));
    sandbox.use_model(server.entry["httpUrl"].as_str().unwrap());
    sandbox.run(&["go"]).exits(1).warns("TLS certificate is not trusted");
    sandbox.settings(json!({"extraCaCerts": ca})).run(&["go"]).exits(1).warns("answered HTTP 404");
}

#[test]
fn a_person_at_the_terminal_fills_in_a_form_or_declines_it() {
    let sandbox = sandbox();
    sandbox.settings(json!({"mcpServers": {"s": python_server(&sandbox, "sdk_server.py", "modern-stdio").entry}}));
    let filled = at_terminal(&sandbox, "mcp call s book", "y\nAda\nmany\n3\n").ok();
    filled.prints("s asks: Who is coming?").prints("It must be a whole number.").prints("3 seats for Ada");
    at_terminal(&sandbox, "mcp call s book", "n\n").exits(1).hides("seats for");
}

#[test]
fn a_url_is_opened_only_with_consent() {
    let mut sandbox = sandbox();
    let browser = sandbox.write("browser.sh", r#"echo "$1" >> "$HOME/opened""#);
    sandbox.set("BROWSER", format!("sh {}", browser.display()));
    sandbox.settings(json!({"mcpServers": {"s": everything(&sandbox, "stdio").entry}}));
    let ask = |url: &str, typed| at_terminal(&sandbox, &format!("mcp call s trigger-url-elicitation url={url}"), typed);
    ask("file:///nothing", "").prints("only http and https URLs are opened");
    ask("https://refused.test/", "n\n").prints("Open this address?");
    ask("https://agreed.test/", "y\n").ok();
    eventually("it is opened", || std::fs::read_to_string(sandbox.path("~/opened")).is_ok_and(|urls| !urls.is_empty()));
    assert_eq!(sandbox.read("~/opened"), "https://agreed.test/\n");
}
