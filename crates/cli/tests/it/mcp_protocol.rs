//! Revisions, lists, tasks and limits.

use qwen_testkit::mcp::Mock;
use qwen_testkit::model::{Model, call, text};
use qwen_testkit::{eventually, sandbox};
use serde_json::{Value, json};

use crate::mcp_kit::{TRANSPORTS, WithServer, assert_holds, with, with_stdio};

fn modern() -> Mock {
    Mock::new().set("version", "2026-07-28")
}

#[test]
fn every_revision_is_found_with_no_setting() {
    for revision in ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25", "2026-07-28"] {
        for start in TRANSPORTS {
            let (sandbox, server) = with(start, &Mock::new().echo().set("version", revision));
            let status = sandbox.status();
            assert_eq!([&status["protocolVersion"], &status["warnings"]], [&json!(revision), &json!([])], "{status}");
            let headers = &server.received("tools/list")[0]["headers"];
            assert!(headers.is_null() || headers["mcp-protocol-version"] == revision, "{headers}");
        }
    }
}

#[test]
fn stdio_initializes_one_process_and_remembers_a_server_that_refuses() {
    let (sandbox, old) = with_stdio(Mock::new().echo());
    sandbox.mcp("call s echo").ok();
    assert_eq!((old.starts().len(), old.received("server/discover").len()), (1, 0));
    let (sandbox, new) = with_stdio(modern().echo());
    sandbox.mcp("call s echo").ok();
    sandbox.mcp("call s echo").ok();
    assert_eq!((new.starts().len(), new.received("initialize").len()), (2, 1));
}

#[test]
fn a_probe_that_meets_silence_an_error_or_an_exit_falls_back_and_is_not_repeated() {
    for reaction in [json!({"silence": true}), json!({"exit": 1}), json!({"result": {}}), json!([])] {
        let (sandbox, server) = with_stdio(Mock::new().echo().on("server/discover", reaction));
        sandbox.serve(server.entry_with(json!({"versionNegotiation": "auto"})));
        sandbox.mcp("call s echo").ok();
        sandbox.mcp("call s echo").ok();
        assert_eq!(server.received("server/discover").len(), 1);
    }
}

#[test]
fn a_new_server_that_is_slower_than_the_probe_still_connects() {
    let (sandbox, _server) = with(Mock::http, &modern().echo().on("server/discover", json!({"sleep": 2100})));
    assert_eq!(sandbox.status()["protocolVersion"], "2026-07-28");
}

#[test]
fn a_remembered_era_gives_way_when_the_server_changes() {
    let (sandbox, server) = with_stdio(modern().echo());
    sandbox.mcp("list").ok();
    std::fs::copy(Mock::new().echo().stdio(&sandbox).spec, &server.spec).unwrap();
    assert_eq!(sandbox.status()["protocolVersion"], "2025-11-25");
}

#[test]
fn all_four_lists_are_paginated_and_lose_their_duplicates() {
    let mock = (0..31).chain([0]).fold(Mock::new().set("pageSize", 30), |mock, n| {
        mock.define(json!({"name": format!("t{n}")}))
            .prompt(json!({"name": format!("p{n}")}), json!([]))
            .resource(json!({"uri": format!("r://{n}")}))
            .template(json!({"uriTemplate": format!("r://{n}/{{x}}")}))
    });
    with_stdio(mock).0.mcp("list").ok().prints("31 tools, 31 prompts, 31 resources, 31 templates\n");
}

#[test]
fn endless_pagination_is_stopped_and_keeps_what_it_brought() {
    let page = |name: &str, cursor: &str| {
        let result = json!({"tools": [{"name": name}], "nextCursor": cursor});
        json!([{"raw": format!(r#"{{"jsonrpc":"2.0","id":$ID,"result":{result}}}"#)}, {"silence": true}])
    };
    for (script, outcome) in [
        (page("t", ""), "Connected, 1 tool\n"),
        (page("t", "same"), "after 1 item, because it repeats a cursor"),
        (page("t", "c$ID"), "after 1 item, because its pages bring nothing new"),
        (page("t$ID", "c$ID"), "after 1000 items, because it has more than 1000 pages"),
    ] {
        with_stdio(Mock::new().echo().on("tools/list", script)).0.mcp("list").ok().prints(outcome);
    }
}

#[test]
fn each_list_is_optional_and_fails_alone() {
    let resource = json!({"uri": "a://b", "text": "x"});
    let listed = |mock: Mock| with_stdio(mock).0.mcp("list").ok();
    listed(Mock::new().resource(resource.clone())).prints("Connected, 0 tools, 1 resource\n").hides("warning");
    let undeclared = Mock::new().echo().resource(resource.clone()).set("capabilities", json!({"tools": {}}));
    listed(undeclared.clone()).prints("Connected, 1 tool, 1 resource\n");
    listed(undeclared.clone().on("prompts/list", json!({"silence": true})))
        .prints("1 tool, 1 resource\n")
        .hides("warning");
    listed(undeclared.on("prompts/list", json!({"exit": 1}))).prints("Connected, 1 tool");
    listed(Mock::new().prompt(json!({"name": "p"}), json!([])).set("capabilities", json!({}))).prints("1 prompt\n");
    let broken =
        Mock::new().echo().resource(resource).on("resources/list", json!({"error": {"code": 1, "message": "no db"}}));
    listed(broken)
        .prints("Connected, 1 tool\n")
        .prints("warning: resources/list failed: it answered with error 1: no db");
}

#[test]
fn a_tool_that_a_call_unlocks_is_offered_in_the_same_turn() {
    let unlocking = |mock: Mock| mock.tool("unlock", json!({"add": {"name": "hidden"}}));
    for (start, mock) in TRANSPORTS.map(|start| (start, Mock::new())).into_iter().chain([(TRANSPORTS[0], modern())]) {
        let (mut sandbox, _server) = with(start, &unlocking(mock));
        let script = [call("mcp__s__unlock", json!({})), call("mcp__s__hidden", json!({"a": 1})), text("done")];
        let model = sandbox.converse(Model::script(script));
        assert_eq!([0, 1].map(|index| model.request(index).body().contains("mcp__s__hidden")), [false, true]);
        assert_eq!(model.last().last_result(), r#"{"a":1}"#);
    }
}

#[test]
fn the_newest_revision_subscribes_to_changes_and_cancels_by_hanging_up() {
    let (sandbox, server) = with(Mock::http, &modern().tool("hang", json!({"silence": true})));
    sandbox.serve(server.entry_with(json!({"timeout": 1000}))).mcp("call s hang").exits(1);
    eventually("the stream is closed", || server.received("hung up").iter().any(|end| end["on"] == "tools/call"));
    assert_eq!(
        server.received("subscriptions/listen")[0]["params"]["notifications"],
        json!({"toolsListChanged": true})
    );
    assert_eq!(server.received("notifications/cancelled").len(), 0);
}

fn with_task(states: Value) -> Mock {
    let created = json!({"resultType": "task", "taskId": "t1", "status": "working", "pollIntervalMs": 1});
    let steps: Value = states.as_array().unwrap().iter().map(|state| json!({"result": state})).collect();
    let acknowledged = json!({"result": {}});
    let mock = modern().tool("t", json!({"result": created})).on("tasks/get", json!({"nth": steps}));
    mock.on("tasks/update", acknowledged.clone()).on("tasks/cancel", acknowledged)
}

#[test]
fn a_task_is_polled_answered_and_finished() {
    let form = json!({"message": "Sure?", "requestedSchema": {"properties": {"ok": {"type": "boolean"}}}});
    let asking = json!({"status": "input_required", "pollIntervalMs": 1,
        "inputRequests": {"k": {"method": "elicitation/create", "params": form}}});
    let (sandbox, server) = with(
        Mock::http,
        &with_task(json!([
            {"status": "working", "statusMessage": "digging", "pollIntervalMs": 1},
            asking,
            asking,
            {"status": "completed", "result": {"content": [{"type": "text", "text": "gold"}]}},
        ])),
    );
    assert_eq!(sandbox.mcp(r#"call s t --answer {"ok":true}"#).ok().warns("digging").stdout, "gold\n");
    let [update] = &server.received("tasks/update")[..] else { panic!("each question is answered once") };
    assert_eq!(update["params"]["inputResponses"], json!({"k": {"action": "accept", "content": {"ok": true}}}));
    assert_eq!((&update["headers"]["mcp-name"], server.received("tasks/cancel").len()), (&json!("t1"), 0));
}

#[test]
fn a_task_that_fails_says_why_and_one_that_is_given_up_is_cancelled() {
    let (sandbox, _server) =
        with_stdio(with_task(json!([{"status": "failed", "error": {"code": 7, "message": "caved in"}}])));
    sandbox.mcp("call s t").exits(1).warns("caved in");
    let (mut sandbox, server) = with_stdio(with_task(json!([{"status": "working"}])).echo());
    sandbox.serve(server.entry_with(json!({"timeout": 1000})));
    assert_holds(&sandbox.results_of(&["t", "echo"])[0], "did not finish");
    eventually("the task is cancelled", || server.received("tasks/cancel").len() == 1);
}

#[test]
fn a_message_of_nearly_64_mib_arrives_whole() {
    const SIZE: usize = (64 << 20) - 100;
    let mock = Mock::new().tool("t", json!({"large": SIZE}));
    for (start, mock) in
        [(TRANSPORTS[0], mock.clone()), (Mock::http, mock.clone().set("json", true)), (Mock::sse, mock)]
    {
        assert_eq!(with(start, &mock).0.mcp("call s t").ok().stdout.len(), SIZE + 1);
    }
}

#[test]
fn what_exceeds_a_limit_is_refused_and_harms_neither_the_next_call_nor_another_server() {
    let reply = |result: String| json!([{"raw": format!(r#"{{"result":{result},"jsonrpc":"2.0","id":$ID}}"#)}, {"silence": true}]);
    let nested = reply(format!(r#"{{"structuredContent":{}{}}}"#, "[".repeat(100_000), "]".repeat(100_000)));
    let flood = json!([{"notify": "notifications/x", "times": 100_001}, {"silence": true}]);
    let large = json!({"large": 66 << 20});
    let (stdio, http) = (TRANSPORTS[0], TRANSPORTS[1]);
    for (start, script, refusal) in [
        (stdio, large.clone(), "larger than the limit of 64 MiB"),
        (http, large, "larger than the limit of 64 MiB"),
        (stdio, nested, "nested more than 128 levels"),
        (stdio, reply(r#"{"structuredContent":{"mean":NaN}}"#.into()), "not valid JSON"),
        (stdio, flood, "more than 100000 notifications in a minute"),
    ] {
        let mut sandbox = sandbox!();
        let (bad, good) = (start(&Mock::new().echo().tool("t", script), &sandbox), Mock::new().echo().stdio(&sandbox));
        sandbox.settings(json!({"mcpServers": {"s": bad.entry(), "good": good.entry()}}));
        let calls = ["mcp__s__t", "mcp__good__echo", "mcp__s__echo"].map(|tool| call(tool, json!({})));
        let results = sandbox.converse(Model::script(calls.into_iter().chain([text("done")]))).last().results();
        assert_holds(&results[0], refusal);
        assert_eq!((&results[1..], good.starts().len()), (&["{}".to_owned(), "{}".to_owned()][..], 1));
    }
}

#[test]
fn a_call_refused_for_its_headers_is_sent_again_after_listing_anew() {
    let listing = |region: Value| json!({"result": {"tools": [{"name": "t", "inputSchema": {"properties": {"region": region}}}]}});
    let lists = [json!({"type": "string"}), json!({"type": "string", "x-mcp-header": "Region"})].map(listing);
    let mock = modern().tool("t", json!({"nth": [{"error": {"code": -32020, "message": "Header mismatch"}}, []]}));
    let (sandbox, server) = with(Mock::http, &mock.on("tools/list", json!({"nth": lists})));
    sandbox.mcp("call s t region=north").ok();
    assert_eq!(server.received("tools/call")[1]["headers"]["mcp-param-region"], "north");
}

#[test]
fn a_demand_to_visit_a_url_first_shows_the_url() {
    let visit = json!({"elicitations": [{"mode": "url", "url": "https://pay.test/1", "message": "Pay"}]});
    let (sandbox, _server) =
        with_stdio(Mock::new().tool("t", json!({"error": {"code": -32042, "message": "No", "data": visit}})));
    sandbox.mcp("call s t").exits(1).warns("call again once").warns("https://pay.test/1");
}

#[test]
fn a_hundred_servers_with_five_thousand_tools_are_all_listed() {
    let sandbox = sandbox!();
    let server = (0..50).fold(Mock::new(), |mock, n| mock.define(json!({"name": format!("t{n}")}))).stdio(&sandbox);
    let servers: Value = (0..100).map(|n| (format!("s{n}"), server.entry())).collect();
    assert_eq!(sandbox.settings(json!({"mcpServers": servers})).mcp("tools").ok().stdout.lines().count(), 5000);
    eventually("they have all ended", || !server.pids().into_iter().any(qwen_testkit::is_running));
}

#[test]
fn a_server_that_asks_for_input_for_ever_is_given_up() {
    let asking = json!({"resultType": "input_required", "inputRequests": {"k": {"method": "roots/list"}}});
    with_stdio(modern().tool("t", json!({"result": asking}))).0.mcp("call s t").exits(1).warns("more than 100 times");
}
