//! Logging in, and keeping the login.

use std::io::{BufRead, BufReader, Lines, Write};
use std::net::TcpListener;
use std::process::{Child, ChildStderr, Stdio};
use std::sync::mpsc;

use qwen_mcp_host::{Abilities, Answer, Ask, Error, Host, HostOptions, Question, Status};
use qwen_testkit::http::{Request, Response};
use qwen_testkit::mcp::{self, Issuer, Mock, MockServer, follow_redirects, lock_default_callback_port};
use qwen_testkit::model::{Model, text};
use qwen_testkit::{Output, Sandbox, sandbox};
use serde_json::{Value, json};

use crate::mcp_host::config;
use crate::mcp_kit::{WithServer, use_tool};

const TOKENS: &str = "~/.qwen/mcp-oauth-tokens.json";
const ANY_PORT: &str = "http://localhost:0/oauth/callback";

struct Guarded {
    sandbox: Sandbox,
    server: MockServer,
    issuer: Issuer,
}

impl Guarded {
    fn new(oauth: Value) -> Self {
        let (mut sandbox, issuer) = (sandbox!(), Issuer::default());
        sandbox.set("BROWSER", mcp::program(&sandbox).display());
        let guarded = Self { server: Mock::new().echo().http_behind(&sandbox, issuer.front()), sandbox, issuer };
        guarded.configure(oauth);
        guarded
    }

    fn logged_in() -> Self {
        let guarded = Self::new(json!({}));
        guarded.log_in().ok();
        guarded
    }

    fn configure(&self, mut oauth: Value) {
        oauth.as_object_mut().unwrap().entry("redirectUri").or_insert(ANY_PORT.into());
        self.sandbox.serve(self.server.entry_with(json!({"oauth": oauth})));
    }

    fn log_in(&self) -> Output {
        self.sandbox.mcp("login s --debug").hides("secret-")
    }

    fn call(&self) -> Output {
        self.sandbox.mcp("call s echo --debug").hides("secret-")
    }

    fn expire(&self) {
        let mut tokens = self.sandbox.read_json(TOKENS);
        tokens[0]["token"]["expiresAt"] = 1.into();
        self.sandbox.write(TOKENS, tokens.to_string());
    }

    /// Starts a login with no browser, and gives the address that it prints.
    fn begin(&self) -> (Child, Lines<BufReader<ChildStderr>>, String) {
        let mut login =
            self.sandbox.command(&["mcp", "login", "s"]).env_remove("BROWSER").stdin(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(login.stderr.take().unwrap()).lines();
        let url = lines.by_ref().map(Result::unwrap).find(|line| line.starts_with("http://")).unwrap();
        (login, lines, url)
    }
}

#[test]
fn with_no_terminal_nothing_waits_and_the_status_names_the_command() {
    let Guarded { sandbox, issuer, .. } = &Guarded::new(json!({}));
    sandbox.mcp("call s echo").exits(1).warns("it needs a login; run `qwen mcp login s`");
    sandbox.mcp("doctor").exits(1).prints("qwen mcp login s");
    assert_eq!((&sandbox.status()["status"], issuer.state().registrations.len()), (&json!("needs_login"), 0));
    sandbox.mcp("tools --login").ok().prints("s echo").warns("/authorize?");
    sandbox.mcp("call s echo").ok();
    assert_eq!(issuer.state().authorizations.len(), 1);
}

#[test]
fn a_login_is_stored_in_qwen_codes_format_for_its_owner_alone_until_logout() {
    let guarded = Guarded::logged_in();
    let (sandbox, origin) = (&guarded.sandbox, guarded.server.url().replace("/mcp", ""));
    let record = &sandbox.read_json(TOKENS)[0];
    let fields =
        ["/serverName", "/token/accessToken", "/token/refreshToken", "/clientId", "/tokenUrl", "/mcpServerUrl"];
    let expected = [
        "s",
        "secret-access-1",
        "secret-refresh-1",
        "registered-client",
        &format!("{origin}/token"),
        &guarded.server.url(),
    ];
    assert_eq!(fields.map(|field| record.pointer(field).unwrap().as_str().unwrap()), expected);
    sandbox.shell(&format!("ls -l {TOKENS}")).prints("-rw-------");
    assert_eq!(guarded.issuer.state().registrations[0]["application_type"], "native");
    guarded.log_in().ok();
    assert_eq!(guarded.issuer.state().authorizations.len(), 2);
    sandbox.mcp("logout s").ok().prints("Logged out of s");
    sandbox.mcp("logout s").ok().prints("There was no login");
    guarded.call().exits(1);
    sandbox.shell("grep -r secret- ~").exits(1);
}

#[test]
fn a_token_never_follows_its_name_to_another_address() {
    let guarded = Guarded::logged_in();
    let other = Mock::new().echo().http(&guarded.sandbox);
    guarded.sandbox.serve(other.entry()).mcp("call s echo").ok();
    assert_eq!(other.received("tools/call")[0]["headers"].get("authorization"), None);
    guarded.configure(json!({}));
    guarded.call().ok();
}

#[test]
fn a_secret_in_the_url_reaches_neither_the_token_file_nor_the_issuer() {
    let mut guarded = Guarded::new(json!({}));
    let entry = json!({"httpUrl": guarded.server.url() + "?tenant=$TENANT", "oauth": {"redirectUri": ANY_PORT}});
    guarded.sandbox.set("TENANT", "hunter2-hunter2").serve(guarded.server.entry_with(entry));
    guarded.log_in().ok().hides("hunter2");
    guarded.call().ok();
    guarded.sandbox.shell("grep -r hunter2 ~").exits(1);
    guarded.sandbox.set("TENANT", "another-tenant");
    guarded.call().exits(1).warns("needs a login");
}

#[test]
fn a_configured_client_and_endpoints_are_used_as_given() {
    let guarded = Guarded::new(json!({}));
    guarded.issuer.state().metadata = json!({"registration_endpoint": null});
    guarded.log_in().exits(1).warns("--oauth-client-id");
    guarded.issuer.state().metadata = json!({"token_endpoint": null});
    let at = |path: &str| guarded.server.url().replace("/mcp", path);
    guarded.configure(json!({"enabled": true, "clientId": "mine", "clientSecret": "client-word", "scopes": ["a", "b"],
        "audiences": ["api"], "authorizationUrl": at("/authorize?prompt=consent"), "tokenUrl": at("/token")}));
    guarded.log_in().ok();
    guarded.expire();
    guarded.call().ok();
    let state = guarded.issuer.state();
    assert_eq!(
        ["client_id", "scope", "audience", "prompt"].map(|key| &state.authorizations[0][key]),
        ["mine", "a b", "api", "consent"]
    );
    assert_eq!([&state.grants[1]["client_secret"], &state.grants[1]["grant_type"]], ["client-word", "refresh_token"]);
    assert!(state.registrations.is_empty() && !guarded.sandbox.read(TOKENS).contains("client-word"));
}

#[test]
fn the_resource_goes_with_every_request_unless_the_entry_says_otherwise() {
    for configured in [None, Some("urn:mine"), Some("")] {
        let guarded = Guarded::new(json!({"resource": configured}));
        guarded.log_in().ok();
        guarded.expire();
        guarded.call().ok();
        let (state, origin) = (guarded.issuer.state(), guarded.server.url().replace("/mcp", ""));
        let sent = [&state.authorizations[0], &state.grants[0], &state.grants[1]]
            .map(|form| form.get("resource").map(String::as_str));
        assert_eq!(sent, [Some(configured.unwrap_or(&origin)).filter(|resource| !resource.is_empty()); 3]);
    }
}

#[test]
fn ten_processes_that_meet_one_expired_token_refresh_it_once() {
    for is_known_to_be_expired in [true, false] {
        let guarded = Guarded::logged_in();
        guarded.issuer.state().access_token = None;
        if is_known_to_be_expired {
            guarded.expire();
        }
        // They all wait for the issuer until the last has started.
        let held = guarded.issuer.state();
        let calls = [(); 10].map(|()| guarded.sandbox.command(&["mcp", "call", "s", "echo"]).spawn().unwrap());
        drop(held);
        calls.into_iter().for_each(|call| drop(Output::of(call).ok()));
        assert_eq!(guarded.issuer.grants("refresh_token").len(), 1);
    }
}

#[test]
fn a_token_that_expires_during_a_run_is_refreshed_unseen() {
    let Guarded { mut sandbox, issuer, server } = Guarded::logged_in();
    let expiring = issuer.clone();
    let model = sandbox.converse(Model::with(move |request| {
        expiring.state().access_token = None;
        if request.results().len() < 2 { use_tool("echo") } else { text("done") }
    }));
    assert_eq!(model.last().results(), [r#"{"text":"echo"}"#; 2]);
    assert_eq!((issuer.grants("refresh_token").len(), server.calls().len()), (2, 2));
    sandbox.shell("grep -r secret- ~/.qwen/qwen-rs").exits(1);
}

#[test]
fn only_a_definite_rejection_ends_the_login() {
    let guarded = Guarded::logged_in();
    guarded.expire();
    guarded.issuer.state().outage = Some((503, json!({})));
    guarded.call().ok();
    guarded.issuer.state().access_token = None;
    guarded.call().exits(1).warns("the login could not be refreshed");
    guarded.issuer.state().outage = None;
    guarded.call().ok();
    guarded.expire();
    guarded.issuer.state().refresh_token = None;
    guarded.call().exits(1).warns("qwen mcp login s");
    assert_eq!(guarded.sandbox.read_json(TOKENS), json!([]));
}

#[test]
fn a_token_that_cannot_be_refreshed_is_used_while_the_server_takes_it() {
    let guarded = Guarded::new(json!({}));
    guarded.issuer.state().token = json!({"refresh_token": null});
    guarded.log_in().ok();
    guarded.expire();
    guarded.call().ok();
    assert_eq!(guarded.issuer.state().grants.len(), 1);
}

#[test]
fn a_scope_that_a_call_lacked_is_asked_for_at_the_next_login() {
    let guarded = Guarded::new(json!({"scopes": ["read"]}));
    guarded.issuer.state().call_scope = Some("write".into());
    guarded.log_in().ok();
    guarded.call().exits(1).warns("lacks a scope that it needs (write); run `qwen mcp login s`");
    guarded.log_in().ok();
    guarded.call().ok();
    assert_eq!(guarded.issuer.state().scope, "read write");
}

#[test]
fn the_callback_is_on_port_7777_or_else_moves_or_says_that_it_is_taken() {
    let _turn = lock_default_callback_port();
    let guarded = Guarded::new(json!({"redirectUri": null}));
    let redirect_uri = || guarded.issuer.state().authorizations.last().unwrap()["redirect_uri"].clone();
    guarded.log_in().ok();
    assert_eq!(redirect_uri(), "http://localhost:7777/oauth/callback");

    guarded.configure(json!({"redirectUri": "https://public.test/back"}));
    let (login, _lines, url) = guarded.begin();
    follow_redirects(&follow_redirects(&url, 1).replace("https://public.test", "http://127.0.0.1:7777"), 1);
    Output::of(login).ok();

    let _taken = TcpListener::bind("127.0.0.1:7777").unwrap();
    guarded.configure(json!({"redirectUri": null}));
    guarded.log_in().ok();
    assert!(!redirect_uri().contains(":7777/"));

    guarded.configure(json!({"redirectUri": "http://localhost:7777/mine"}));
    let (mut login, lines, url) = guarded.begin();
    let mut lines = lines.map(Result::unwrap);
    assert!(lines.any(|line| line.starts_with("Port 7777 is taken")));
    writeln!(login.stdin.as_mut().unwrap(), "{}", follow_redirects(&url, 1)).unwrap();
    Output::of(login).ok();
}

#[test]
fn a_pasted_address_finishes_the_login_if_its_state_is_right() {
    let guarded = Guarded::new(json!({}));
    let (mut login, lines, url) = guarded.begin();
    let address = follow_redirects(&url, 1);
    let forged = address.replace("state=", "state=x");
    assert!(follow_redirects(&forged, 1).starts_with("HTTP/1.1 400"));
    let mut paste = |text: &str| write!(login.stdin.as_mut().unwrap(), " {text} \r\n").unwrap();
    paste(&forged);
    let mut lines = lines.map(Result::unwrap);
    assert!(lines.any(|line| line.contains("not from this login")));
    assert_eq!(guarded.issuer.state().grants.len(), 0);
    paste(&address);
    Output::of(login).ok().prints("Logged in to s: 1 tool");
}

#[test]
fn a_refusal_in_the_browser_is_reported_and_never_echoed_into_the_page() {
    let guarded = Guarded::new(json!({}));
    let (login, lines, url) = guarded.begin();
    let page = follow_redirects(&follow_redirects(&url, 1).replace("code=0", "error=access_denied%3Cscript%3E"), 1);
    assert!(page.contains("The login failed") && !page.contains("script"));
    assert!(lines.map(Result::unwrap).any(|line| line.contains("the issuer gave no code (access_denied")));
    Output::of(login).exits(1);
}

#[test]
fn metadata_cannot_send_the_login_to_a_file_or_from_outside_to_this_machine() {
    let guarded = Guarded::new(json!({}));
    guarded.issuer.state().metadata = json!({"authorization_endpoint": "file:///nothing"});
    guarded.log_in().exits(1).warns("which is no http(s) URL");

    let (mut sandbox, outside) = (sandbox!(), Issuer::default());
    outside.state().resource = json!({"authorization_servers": [guarded.server.url().replace("/mcp", "")]});
    let front = outside.front();
    let proxy = Mock::new().http_behind(&sandbox, move |request: &mut Request, response: &mut Response| {
        request.target = request.target.replace("http://remote.test", "");
        front(request, response)
    });
    sandbox
        .set("http_proxy", proxy.url().replace("/mcp", ""))
        .serve(proxy.entry_with(json!({"httpUrl": "http://remote.test/mcp"})));
    sandbox.mcp("login s").exits(1).warns("which is local though the server is not");
}

#[test]
fn sse_logs_in_too_and_can_carry_the_token_in_a_parameter() {
    let mut guarded = Guarded::new(json!({}));
    guarded.server = Mock::new().echo().sse_behind(&guarded.sandbox, guarded.issuer.front());
    guarded.configure(json!({"tokenParamName": "access"}));
    guarded.sandbox.mcp("call s echo --login --debug").ok();
    assert!(guarded.server.received("tools/call")[0]["target"].as_str().unwrap().ends_with("?access=secret-access-1"));
    guarded.sandbox.mcp("logs s").ok().hides("secret-");
}

#[test]
fn client_credentials_need_no_person_and_stay_with_their_issuer() {
    let guarded =
        Guarded::new(json!({"grantType": "client_credentials", "clientId": "robot", "clientSecret": "client-word"}));
    guarded.call().ok();
    guarded.call().ok();
    guarded.issuer.state().access_token = None;
    guarded.call().ok();
    assert_eq!(guarded.issuer.grants("client_credentials").len(), 2);

    let other = Issuer::default();
    let other_origin = Mock::new().http_behind(&guarded.sandbox, other.front()).url().replace("/mcp", "");
    guarded.issuer.state().resource = json!({"authorization_servers": [other_origin]});
    guarded.issuer.state().access_token = None;
    guarded.call().exits(1).warns("its issuer has changed");
    assert_eq!(other.state().grants.len(), 0);
}

#[test]
fn a_private_key_that_cannot_be_used_is_named() {
    let guarded =
        Guarded::new(json!({"grantType": "client_credentials", "clientId": "robot", "privateKeyFile": "k.pem"}));
    guarded.call().exits(1).warns("k.pem) cannot be read");
    guarded.sandbox.write("k.pem", "-----BEGIN PRIVATE KEY-----\nAAAA\n-----END PRIVATE KEY-----\n");
    guarded.call().exits(1).warns("holds no unencrypted P-256 or RSA key");
}

#[test]
fn forced_encryption_keeps_nothing_in_clear_and_its_key_elsewhere() {
    let mut guarded = Guarded::new(json!({}));
    guarded.sandbox.set("QWEN_CODE_FORCE_ENCRYPTED_FILE_STORAGE", "true");
    guarded.log_in().ok();
    guarded.issuer.state().access_token = None;
    guarded.call().ok();
    guarded.sandbox.shell("grep -r secret- ~").exits(1);
    let files =
        guarded.sandbox.shell("ls -l ~/.qwen/mcp-oauth-tokens-v2.json ~/.local/share/qwen-rs/mcp-token.key").ok();
    assert_eq!(files.stdout.matches("-rw-------").count(), 2);
    guarded.sandbox.shell("rm ~/.local/share/qwen-rs/mcp-token.key").ok();
    guarded.call().exits(1).warns("no key of this user and machine opens it");
}

#[test]
fn other_records_survive_and_a_damaged_file_is_left_alone() {
    let guarded = Guarded::new(json!({}));
    let others = json!([{"serverName": "s", "token": {"accessToken": "theirs"}, "mcpServerUrl": "https://other.test"}, {"odd": 1}]);
    guarded.sandbox.write(TOKENS, others.to_string());
    guarded.log_in().ok();
    guarded.sandbox.mcp("logout s").ok();
    assert_eq!(guarded.sandbox.read_json(TOKENS), others);
    guarded.sandbox.write(TOKENS, "[{");
    guarded.log_in().exits(1).warns("mcp-oauth-tokens.json cannot be read");
    assert_eq!(guarded.sandbox.read(TOKENS), "[{");
}

#[test]
fn a_refused_header_and_a_local_server_lead_to_no_login() {
    let Guarded { sandbox, server, issuer } = &Guarded::new(json!({}));
    sandbox.serve(server.entry_with(json!({"headers": {"Authorization": "Bearer my-own-key"}})));
    sandbox.mcp("call s echo --login").exits(1).warns("check the credentials in `headers`").hides("my-own-key");
    assert_eq!(issuer.state().registrations.len(), 0);
    sandbox.serve(json!({"command": "true"})).mcp("login s").exits(1).warns("it is a local server");
}

#[tokio::test]
async fn where_a_person_is_present_each_login_starts_by_itself_and_holds_up_nothing() {
    let guarded = [(); 2].map(|()| Guarded::new(json!({})));
    let entry = |guarded: &Guarded| guarded.server.entry_with(json!({"oauth": {"redirectUri": ANY_PORT}}));
    let configs =
        [("a", 0), ("b", 1)].map(|(name, index)| config(&guarded[index].sandbox, name, entry(&guarded[index])));
    let (delegate, mut asks) = tokio::sync::mpsc::channel(4);
    let abilities = Abilities { login: true, ..Abilities::default() };
    let host =
        Host::start(configs.into(), HostOptions { abilities, delegate: Some(delegate), ..HostOptions::default() });
    host.settled().await;
    assert!(host.catalog().servers.iter().all(|server| matches!(server.status, Status::NeedsLogin(_))));

    let refused = asks.recv().await.unwrap();
    refused.reply.send(Answer::Decline).unwrap();
    assert!(matches!(host.connect(&refused.server).await, Err(Error::NeedsLogin { .. })));
    let Ask { server, question: Question::Login { url, .. }, mut reply } = asks.recv().await.unwrap() else { panic!() };
    tokio::task::spawn_blocking(move || follow_redirects(&url, 2));
    reply.closed().await;
    assert_eq!(host.connect(&server).await.unwrap().tools.len(), 1);
    assert!(host.logout(&server).await.unwrap());
    assert!(host.server(&server).unwrap().tools.is_empty() && asks.is_empty());
}

#[test]
fn a_login_from_the_shell_reaches_a_session_that_is_open() {
    let mut guarded = Guarded::new(json!({}));
    let model = Model::with(|_| text("done"));
    let mut peer = crate::peer::Peer::driving(guarded.sandbox.use_model(&model.url()), &[]);
    let mut is_offered = || peer.turn("go").is_object() && model.last().tool_names().contains(&"mcp__s__echo");
    assert!(!is_offered());
    guarded.log_in().ok();
    assert!(is_offered());
}

#[test]
fn ctrl_c_during_a_refresh_keeps_the_rotated_token() {
    let mut guarded = Guarded::new(json!({}));
    let (front, (arrived, arrivals), (resume, resumed)) = (guarded.issuer.front(), mpsc::channel(), mpsc::channel());
    let resumed = std::sync::Mutex::new(resumed);
    guarded.server =
        Mock::new().echo().http_behind(&guarded.sandbox, move |request: &mut Request, response: &mut Response| {
            if String::from_utf8_lossy(&request.body).contains("refresh_token=") {
                arrived.send(()).unwrap();
                resumed.lock().unwrap().recv().unwrap()
            }
            front(request, response)
        });
    guarded.configure(json!({}));
    guarded.log_in().ok();
    guarded.expire();
    let call = guarded.sandbox.command(&["mcp", "call", "s", "echo"]).spawn().unwrap();
    arrivals.recv().unwrap();
    crate::scene::signal(call.id(), "INT");
    // Long enough to leave, if it did not wait.
    std::thread::sleep(std::time::Duration::from_millis(300));
    resume.send(()).unwrap();
    Output::of(call).exits(130);
    assert_eq!(guarded.sandbox.read_json(TOKENS)[0]["token"]["refreshToken"], "secret-refresh-2");
}

#[test]
fn an_entry_that_turns_oauth_off_sends_no_token_and_starts_no_login() {
    let guarded = Guarded::logged_in();
    guarded.configure(json!({"enabled": false}));
    guarded.sandbox.mcp("call s echo --login").exits(1).warns("HTTP 401");
    assert_eq!(guarded.issuer.state().authorizations.len(), 1);
}

#[cfg(target_os = "linux")]
#[test]
fn the_callback_listens_on_loopback_only() {
    let guarded = Guarded::new(json!({}));
    let (login, _lines, url) = guarded.begin();
    let back = follow_redirects(&url, 1);
    let port = format!(":{:04X}", url::Url::parse(&back).unwrap().port().unwrap());
    let sockets =
        ["tcp", "tcp6"].map(|table| std::fs::read_to_string(format!("/proc/net/{table}")).unwrap_or_default()).concat();
    let rows = sockets.lines().map(|row| row.split_whitespace().collect::<Vec<_>>());
    let bound: Vec<_> = rows.filter(|row| row[3] == "0A").filter_map(|row| row[1].strip_suffix(&port)).collect();
    let loopback = ["0100007F", "00000000000000000000000001000000"];
    assert!(!bound.is_empty() && bound.iter().all(|address| loopback.contains(address)), "{bound:?}");
    follow_redirects(&back, 1);
    Output::of(login).ok();
}
