//! Remote servers: transports, sessions, streams, redirects and proxies.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use qwen_testkit::http::{self, Request, Response};
use qwen_testkit::mcp::{Front, Mock, MockServer};
use qwen_testkit::{Sandbox, eventually, sandbox};
use serde_json::json;

use crate::mcp_kit::{WithServer, with};

const ECHOED: &str = r#"{"text":"echo"}"#;

fn behind(front: impl Front) -> (Sandbox, MockServer) {
    let sandbox = sandbox!();
    let server = Mock::new().echo().http_behind(&sandbox, front);
    sandbox.serve(server.entry());
    (sandbox, server)
}

/// A front that answers the requests that `picks`, and is told how many of them it has seen before.
fn intercept(
    picks: impl Fn(&Request) -> bool + Send + Sync + 'static,
    answer: impl Fn(usize, &Request, &mut Response) -> bool + Send + Sync + 'static,
) -> (Sandbox, MockServer, Arc<AtomicUsize>) {
    let seen = Arc::new(AtomicUsize::new(0));
    let counter = seen.clone();
    let (sandbox, server) = behind(move |request: &mut Request, response: &mut Response| {
        picks(request) && answer(counter.fetch_add(1, SeqCst), request, response)
    });
    (sandbox, server, seen)
}

fn is(method: &'static str) -> impl Fn(&Request) -> bool {
    move |request| request.json()["method"] == method || request.method == method
}

fn status(code: u16, body: &'static str) -> impl Fn(usize, &Request, &mut Response) -> bool {
    move |_, _, response| {
        response.send(code, &[], body);
        true
    }
}

#[test]
fn the_transport_in_use_is_found_and_listed_whatever_the_entry_says() {
    let sandbox = sandbox!();
    for (server, transport) in [(Mock::new().echo().http(&sandbox), "http"), (Mock::new().echo().sse(&sandbox), "sse")]
    {
        let url = server.url();
        let typed = ["http", "streamable-http", "streamableHttp", "sse"].map(|kind| json!({"type": kind, "url": url}));
        for mut entry in [json!({"url": url}), json!({"httpUrl": url})].into_iter().chain(typed) {
            entry["discoveryTimeoutMs"] = 30_000.into();
            let status = sandbox.serve(entry.clone()).status();
            assert_eq!([&status["status"], &status["transport"]], ["connected", transport], "{entry}");
        }
    }
}

#[test]
fn headers_go_with_every_request_and_a_session_is_ended_on_exit() {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    let (mut sandbox, server) = behind(move |request: &mut Request, _: &mut Response| {
        log.lock().unwrap().push(request.header("x-key").map(str::to_owned));
        false
    });
    sandbox
        .set("KEY", "k-123456")
        .serve(server.entry_with(json!({"headers": {"X-Key": "$KEY", "Accept": "text/plain"}})));
    // Exit waits only a moment for it, which a loaded machine may miss.
    eventually("a session is ended", || {
        sandbox.mcp("call s echo").ok().code.is_some() && !server.received("DELETE").is_empty()
    });
    assert!(seen.lock().unwrap().iter().all(|key| key.as_deref() == Some("k-123456")));
    sandbox.serve(server.entry_with(json!({"headers": {"X-Key": "k-123\n456"}})));
    sandbox
        .mcp("list")
        .ok()
        .prints("the value of its header \"X-Key\" has characters that HTTP forbids")
        .hides("k-123");
}

#[test]
fn an_expired_session_is_renewed_unseen() {
    let unknown =
        r#"{"jsonrpc":"2.0","id":null,"error":{"code":-32000,"message":"Bad Request: No valid session ID provided"}}"#;
    for (code, body) in [(404, ""), (400, unknown)] {
        let expire = move |turn, request: &Request, response: &mut Response| {
            turn == 1 && status(code, body)(turn, request, response)
        };
        let (mut sandbox, server, _) = intercept(is("tools/call"), expire);
        assert_eq!(sandbox.results_of(&["echo", "echo"]), [ECHOED, ECHOED]);
        assert_eq!(["initialize", "tools/list", "tools/call"].map(|method| server.received(method).len()), [2, 2, 2]);
    }
}

#[test]
fn a_refused_notification_stream_is_not_asked_for_again() {
    for code in [400, 404, 405, 406] {
        let (mut sandbox, server, asked) = intercept(is("GET"), status(code, ""));
        assert_eq!(sandbox.results_of(&["echo", "echo"]), [ECHOED, ECHOED]);
        assert!(asked.load(SeqCst) <= 1);
        assert_eq!(server.received("initialize").len(), 1);
    }
}

#[test]
fn any_success_will_do_for_a_notification() {
    let chunked = |_, _: &Request, response: &mut Response| {
        response.begin_events(&[]);
        response.end();
        true
    };
    let notification = || is("notifications/initialized");
    for (sandbox, ..) in [
        intercept(notification(), status(200, "")),
        intercept(notification(), status(200, "null")),
        intercept(notification(), chunked),
    ] {
        sandbox.mcp("call s echo").ok();
    }
}

#[test]
fn an_error_status_is_quoted_and_a_gateway_error_leaves_the_outcome_unknown() {
    let (sandbox, _, tries) = intercept(is("tools/call"), status(429, "slow down"));
    sandbox.mcp("call s echo").exits(1).warns("HTTP 429 Too Many Requests: slow down").hides("unknown");
    let (sandbox, _, more_tries) = intercept(is("tools/call"), status(504, ""));
    sandbox.mcp("call s echo").exits(1).warns("the outcome is unknown").warns("504");
    assert_eq!([tries.load(SeqCst), more_tries.load(SeqCst)], [1, 1]);
}

#[test]
fn redirects_are_followed_within_the_origin_only() {
    let (sandbox, server) = behind(|request: &mut Request, response: &mut Response| {
        match request.path() {
            "/old" => response.send(307, &[("location", "/older")], ""),
            "/older" => response.send(308, &[("location", "/mcp")], ""),
            "/slash" => response.send(301, &[("location", "/slash/")], ""),
            "/loop" => response.send(307, &[("location", "/loop")], ""),
            _ => return false,
        }
        true
    });
    let at = |url: String| {
        sandbox.serve(server.entry_with(json!({"httpUrl": url, "headers": {"Authorization": "Bearer mine"}})))
    };
    at(server.url().replace("/mcp", "/old")).mcp("call s echo").ok();
    assert_eq!(server.received("tools/call")[0]["headers"]["authorization"], "Bearer mine");
    at(server.url().replace("/mcp", "/loop")).mcp("list").ok().prints("too many redirects");
    at(server.url().replace("/mcp", "/slash")).mcp("list").ok().prints("add a final slash");

    let elsewhere = Mock::new().echo().http(&sandbox);
    let target = elsewhere.url();
    let redirector = http::serve(move |_, response| response.send(307, &[("location", &target)], ""));
    at(redirector).mcp("list").ok().prints(&format!("it points to {}", elsewhere.url()));
    assert_eq!(elsewhere.received("server/discover").len() + elsewhere.received("initialize").len(), 0);
}

#[test]
fn an_sse_endpoint_on_another_origin_gets_nothing() {
    let (sandbox, elsewhere) = with(Mock::http, &Mock::new());
    let target = elsewhere.url();
    let origin = http::serve(move |_, response| {
        response.begin_events(&[]);
        response.chunk(&format!("event: endpoint\ndata: {target}\n\n"));
        response.hang();
    });
    sandbox.serve(json!({"url": origin + "/sse"})).mcp("list").ok().prints("it named an endpoint on another host");
    assert_eq!(elsewhere.received("initialize").len(), 0);
}

#[test]
fn a_proxy_serves_other_hosts_and_never_loopback() {
    let (mut sandbox, proxy) = behind(|request: &mut Request, _: &mut Response| {
        request.target = request.target.replace("http://remote.test", "");
        false
    });
    let direct = Mock::new().echo().http(&sandbox);
    for variable in ["http_proxy", "HTTP_PROXY"] {
        sandbox.set(variable, proxy.url().replace("/mcp", ""));
        sandbox.serve(proxy.entry_with(json!({"httpUrl": "http://remote.test/mcp"}))).mcp("call s echo").ok();
        sandbox.serve(direct.entry()).mcp("call s echo").ok();
        sandbox.env.remove(variable);
    }
    assert_eq!([proxy.calls().len(), direct.calls().len()], [2, 2]);
    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    sandbox
        .set("http_proxy", format!("http://{closed}"))
        .serve(proxy.entry_with(json!({"httpUrl": "http://remote.test/mcp"})));
    sandbox.mcp("doctor").exits(1).prints("a proxy is set");
    sandbox
        .serve(json!({"httpUrl": format!("http://{closed}")}))
        .mcp("doctor")
        .exits(1)
        .prints("that the server is running");
}

#[test]
fn https_goes_through_a_tunnel_that_shows_the_proxy_no_header() {
    let (seen, tunnels) = std::sync::mpsc::channel();
    let proxy = http::serve(move |request, response| {
        response.0.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
        let mut first = [0; 2];
        response.0.read_exact(&mut first).unwrap();
        seen.send((request, first)).ok();
        response.cut();
    });
    let mut sandbox = sandbox!();
    sandbox.set("HTTPS_PROXY", proxy.replace("//", "//me:pw@"));
    sandbox
        .serve(json!({"httpUrl": "https://remote.test/mcp", "headers": {"X-Key": "private"}}))
        .mcp("call s echo")
        .exits(1);
    let (request, first) = tunnels.try_recv().unwrap();
    assert_eq!([&request.method, &request.target], ["CONNECT", "remote.test:443"]);
    assert_eq!([request.header("proxy-authorization"), request.header("x-key")], [Some("Basic bWU6cHc="), None]);
    assert_eq!(first, [0x16, 3], "a TLS handshake follows");
}

#[test]
fn a_host_in_no_proxy_is_reached_directly() {
    let proxy = http::serve(|_, response| response.send(502, &[], "from the proxy"));
    let (mut sandbox, server) = with(Mock::http, &Mock::new().echo());
    // This address leads to the same server on this machine, but does not count as loopback.
    sandbox.set("http_proxy", proxy).serve(json!({"httpUrl": server.url().replace("127.0.0.1", "0.0.0.0")}));
    sandbox.set("NO_PROXY", "other.test").mcp("call s echo").exits(1).warns("from the proxy");
    sandbox.set("NO_PROXY", "other.test, 0.0.0.0").mcp("call s echo").ok();
}

/// Cuts the stream of each call after `first`, and answers each resumption with what `rest` makes of the call's id.
fn cutting(first: &'static str, rest: fn(&str) -> String) -> (Sandbox, Arc<AtomicUsize>) {
    let call_id = Mutex::new(String::new());
    let picks = |request: &Request| is("tools/call")(request) || request.header("last-event-id") == Some("e1");
    let (sandbox, _, seen) = intercept(picks, move |_, request, response| {
        response.begin_events(&[]);
        if request.method == "POST" {
            *call_id.lock().unwrap() = request.json()["id"].to_string();
            response.chunk(first);
            response.cut();
        } else {
            response.chunk(&format!(": hello\n\n{}", rest(&call_id.lock().unwrap())));
            response.end();
        }
        true
    });
    (sandbox, seen)
}

#[test]
fn a_cut_stream_is_resumed_from_its_last_event() {
    let reply = |id: &str| {
        format!("data: {}\n\n", json!({"id": id, "result": {"content": [{"type": "text", "text": "late"}]}}))
    };
    let (sandbox, requests) = cutting("id: e1\ndata:\n\n", reply);
    assert_eq!((sandbox.mcp("call s echo").ok().stdout.as_str(), requests.load(SeqCst)), ("late\n", 2));
}

#[test]
fn a_cut_stream_that_cannot_be_resumed_fails_the_call() {
    for (first, expected_requests) in [(": no id\n\n", 1), ("id: e1\ndata:\n\n", 5)] {
        let (sandbox, requests) = cutting(first, |_| String::new());
        sandbox.mcp("call s echo").exits(1).warns("the outcome is unknown");
        assert_eq!(requests.load(SeqCst), expected_requests);
    }
}

#[test]
fn an_sse_server_that_names_its_endpoint_and_then_stalls_times_out() {
    let (sandbox, server) = with(Mock::sse, &Mock::new().on("initialize", json!({"silence": true})));
    sandbox.serve(json!({"url": server.url()})).mcp("list").ok().prints("did not answer the handshake within 5 s");
}

#[test]
fn a_headers_command_runs_once_and_again_on_a_401() {
    let (sandbox, server) = behind(|request: &mut Request, response: &mut Response| {
        let is_stale = request.header("authorization") != Some("Bearer token-number-2") && is("tools/call")(request);
        is_stale && status(401, "token-number-1 is stale")(0, request, response)
    });
    let counting = r#"echo >> runs; echo "Authorization: Bearer token-number-$(grep -c '' runs)""#;
    sandbox.serve(server.entry_with(json!({"headersCommand": counting}))).mcp("call s echo").ok();
    assert_eq!(sandbox.read("runs").len(), 2);
    for (command, message) in [
        (
            r#"printf '{"Authorization": "Bearer token-number-%s"}' 1"#,
            "it refused the credentials (HTTP 401: [Authorization] is stale)",
        ),
        ("printf 'token-number-%s' 1", "printed no headers"),
        ("yes 'A: b'", "printed more than the limit of 1 MiB"),
        ("echo vault is sealed >&2; exit 4", "(stderr: vault is sealed)"),
    ] {
        sandbox.serve(server.entry_with(json!({"headersCommand": command})));
        sandbox.mcp("call s echo").exits(1).warns(message).hides("token-number-1");
    }
}

#[test]
fn googles_providers_get_their_token_from_gcloud() {
    let (sandbox, server) = with(Mock::http, &Mock::new().echo());
    let path = sandbox.write("bin/gcloud", "#!/bin/sh\necho \"$*\" > asked; echo google-token").with_file_name("");
    sandbox.shell("chmod +x bin/gcloud").ok();
    let impersonation = "auth print-identity-token --impersonate-service-account=a@b --audiences=aud --include-email\n";
    for (mut entry, asked) in [
        (
            json!({"authProviderType": "google_credentials", "oauth": {"scopes": ["x", "y"]}}),
            "auth application-default print-access-token --scopes=x,y\n",
        ),
        (
            json!({"authProviderType": "service_account_impersonation", "targetAudience": "aud", "targetServiceAccount": "a@b"}),
            impersonation,
        ),
    ] {
        entry["env"] = json!({"PATH": path});
        sandbox.serve(server.entry_with(entry));
        // A file that was just written cannot be run while another test's child still has it open.
        eventually("the call works", || sandbox.mcp("call s echo").code == Some(0));
        assert_eq!(sandbox.read("asked"), asked);
    }
    assert_eq!(server.received("tools/call")[1]["headers"]["authorization"], "Bearer google-token");
}
