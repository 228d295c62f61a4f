//! Logins against FastMCP's issuer, in Chromium, in a real Secret Service, and shared with the real Qwen Code.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use qwen_testkit::mcp::{self, Issuer, Mock};
use qwen_testkit::{Output, Sandbox, eventually};
use serde_json::json;

use crate::programs::{Background, RealServer, at_terminal, installed, python_server, sandbox};

const TOKENS: &str = "~/.qwen/mcp-oauth-tokens.json";

fn guarded(transport: &str) -> (Sandbox, RealServer) {
    let mut sandbox = sandbox();
    sandbox.set("BROWSER", mcp::program(&sandbox).display());
    let mut server = python_server(&sandbox, "oauth_server.py", transport);
    server.entry["oauth"] = json!({"redirectUri": "http://localhost:0/oauth/callback"});
    sandbox.settings(json!({"mcpServers": {"s": server.entry}}));
    (sandbox, server)
}

fn call(sandbox: &Sandbox, tool: &str) -> Output {
    sandbox.run(&["--debug", "mcp", "call", "s", tool])
}

fn live_a_whole_login(transport: &str) {
    let (sandbox, _server) = guarded(transport);
    let token = || sandbox.read_json(TOKENS)[0]["token"]["accessToken"].as_str().unwrap().to_owned();
    call(&sandbox, "secret_number").exits(1).warns("qwen mcp login s");
    sandbox.run(&["mcp", "login", "s"]).ok().prints("Logged in to s: 2 tools").hides(&token());
    let first = token();
    call(&sandbox, "secret_number").ok().prints("42");
    assert_eq!(token(), first);

    // The server refuses a token that we think is good.
    call(&sandbox, "expire_tokens").ok();
    call(&sandbox, "secret_number").ok().prints("42");
    let second = token();
    // We see for ourselves that it has expired.
    let mut tokens = sandbox.read_json(TOKENS);
    tokens[0]["token"]["expiresAt"] = 1.into();
    sandbox.write(TOKENS, tokens.to_string());
    call(&sandbox, "secret_number").ok().prints("42");
    assert!(first != second && second != token());

    sandbox
        .run(&["mcp", "logs", "s"])
        .ok()
        .prints("refreshed the login")
        .hides("test_access_token")
        .hides("test_refresh_token");
    sandbox.run(&["mcp", "logout", "s"]).ok().prints("Logged out of s");
    call(&sandbox, "secret_number").exits(1).warns("qwen mcp login s");
}

#[test]
fn login_expiry_refresh_and_logout_work_over_http() {
    live_a_whole_login("http");
}

#[test]
fn login_expiry_refresh_and_logout_work_over_sse() {
    live_a_whole_login("sse");
}

#[test]
fn at_a_terminal_the_login_starts_by_itself() {
    let (sandbox, _server) = guarded("http");
    at_terminal(&sandbox, "mcp call s secret_number", "").ok().prints("To log in to s").prints("\n42\r\n");
}

#[test]
fn a_real_browser_comes_back_and_shows_the_page() {
    let (mut sandbox, _server) = guarded("http");
    let script = r#"[ "$(id -u)" = 0 ] && as_root=--no-sandbox
        cd "$HOME" && chromium $as_root --headless --disable-gpu --disable-quic --no-first-run --disable-sync \
          --disable-background-networking --disable-component-update --user-data-dir=browser --dump-dom "$1" > draft
        mv draft page"#;
    let script = sandbox.write("browser.sh", script);
    sandbox.set("BROWSER", format!("sh {}", script.display()));
    sandbox.run(&["mcp", "login", "s"]).ok();
    eventually("the browser has shown the page", || sandbox.path("~/page").exists());
    assert!(sandbox.read("~/page").contains("<h1>You are logged in</h1>"), "{}", sandbox.read("~/page"));
    call(&sandbox, "secret_number").ok().prints("42");
}

#[test]
fn a_login_goes_to_the_keychain_where_there_is_one() {
    let (mut sandbox, _server) = guarded("http");
    let address = format!("--address=unix:path={}", sandbox.path("~/bus").display());
    let mut bus = sandbox.program("dbus-daemon");
    let mut bus = Background(
        bus.args(["--session", "--nofork", "--print-address", &address]).stderr(Stdio::null()).spawn().unwrap(),
    );
    let address = BufReader::new(bus.0.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
    sandbox.set("DBUS_SESSION_BUS_ADDRESS", address);
    let mut keyring = sandbox.program("gnome-keyring-daemon");
    let mut keyring = Background(
        keyring.args(["--foreground", "--unlock", "--components=secrets"]).stdin(Stdio::piped()).spawn().unwrap(),
    );
    keyring.0.stdin.take().unwrap().write_all(b"password").unwrap();
    // Asking for the service before it is there would start a second, locked one.
    let names = "dbus-send --session --print-reply --dest=org.freedesktop.DBus / org.freedesktop.DBus.ListNames";
    eventually("the Secret Service is up", || sandbox.shell(names).stdout.contains("org.freedesktop.secrets"));
    let stored = || sandbox.shell("secret-tool lookup service qwen-rs-oauth").stdout;

    sandbox.run(&["mcp", "login", "s"]).ok();
    let first = stored();
    assert!(first.contains("test_access_token"));
    call(&sandbox, "expire_tokens").ok();
    call(&sandbox, "secret_number").ok().prints("42");
    assert_ne!(stored(), first);
    sandbox.shell("grep -r test_access_token ~/.qwen").exits(1);
    sandbox.run(&["mcp", "logout", "s"]).ok().prints("Logged out of s");
    assert_eq!(stored(), "");
}

#[test]
fn an_assertion_signed_with_an_rsa_key_verifies() {
    let (sandbox, issuer) = (sandbox(), Issuer::default());
    let server = Mock::new().echo().http_behind(&sandbox, issuer.front());
    sandbox.shell("openssl genrsa -out key.pem 2048 && openssl rsa -in key.pem -pubout -out public.pem").ok();
    let oauth = json!({"grantType": "client_credentials", "clientId": "robot", "privateKeyFile": "key.pem"});
    sandbox.settings(json!({"mcpServers": {"s": server.entry_with(json!({"oauth": oauth}))}}));
    call(&sandbox, "echo").ok();
    let verify =
        "import jwt, sys; print(jwt.decode(sys.argv[1], open('public.pem').read(), ['RS256'], audience=sys.argv[2]))";
    let (assertion, origin) =
        (&issuer.grants("client_credentials")[0]["client_assertion"], server.url().replace("/mcp", ""));
    Output::of(sandbox.program("python").args(["-c", verify, assertion, &origin]).spawn().unwrap())
        .ok()
        .prints("'sub': 'robot'");
}

/// Qwen Code logs in only from its interface, so this calls the class behind that.
const QWEN_CODE_LOGIN: &str = r#"
import fs from "node:fs";
const [folder, url] = process.argv.slice(2);
const chunk = fs.readdirSync(folder).map((name) => `${folder}/${name}`)
  .find((path) => path.endsWith(".js") && fs.readFileSync(path, "utf8").includes("var MCPOAuthProvider = class"));
setTimeout(() => process.exit(2), 60_000);
const { MCPOAuthProvider } = await import(chunk);
const browse = (address) => fetch(address).catch(() => setTimeout(browse, 100, address));
const events = { emit: (event, address) => event === "oauth-auth-url" && browse(address) };
await new MCPOAuthProvider().authenticate("s", { enabled: true }, url, events);
process.exit(0);
"#;

fn share_with_qwen_code(file: &str, encrypted: bool) {
    let mut sandbox = sandbox();
    sandbox.set("BROWSER", "true").set("QWEN_CODE_FORCE_ENCRYPTED_FILE_STORAGE", encrypted);
    let issuer = Issuer::default();
    let server = Mock::new().echo().http_behind(&sandbox, issuer.front());
    issuer.state().resource = json!({"resource": server.url()});
    let quiet = json!({"privacy": {"usageStatisticsEnabled": false}, "general": {"enableAutoUpdate": false}});
    let mut settings = quiet;
    settings["mcpServers"] = json!({"s": server.entry()});
    sandbox.settings(settings);
    let mut login = sandbox.program("node");
    login.arg(sandbox.write("login.mjs", QWEN_CODE_LOGIN)).arg(installed("node_modules/@qwen-code/qwen-code/chunks"));
    let port = mcp::lock_default_callback_port();
    Output::of(login.arg(server.url()).spawn().unwrap()).ok();
    drop(port);
    let written = sandbox.read(file);
    assert_eq!(written.contains("secret-access-1"), !encrypted);

    call(&sandbox, "echo").ok();
    assert_eq!(sandbox.read(file), written);
    issuer.state().access_token = None;
    call(&sandbox, "echo").ok();
    assert_eq!(issuer.grants("refresh_token").len(), 1);
    assert_eq!(sandbox.read(file).contains("secret-access-2"), !encrypted);

    let before = server.received("initialize").len();
    Output::of(sandbox.program(installed("node_modules/.bin/qwen")).args(["mcp", "list"]).spawn().unwrap())
        .ok()
        .prints("- Connected");
    assert_eq!(server.received("initialize")[before]["headers"]["authorization"], "Bearer secret-access-2");
}

#[test]
fn qwen_codes_plain_token_file_opens_and_stays_readable_to_it() {
    share_with_qwen_code(TOKENS, false);
}

#[test]
fn qwen_codes_encrypted_token_file_opens_and_stays_readable_to_it() {
    share_with_qwen_code("~/.qwen/mcp-oauth-tokens-v2.json", true);
}
