//! Deferred tools, search, large results and a stable prefix.

use qwen_testkit::mcp::Mock;
use qwen_testkit::model::{Model, Reply, call, text};
use qwen_testkit::{Sandbox, eventually, sandbox};
use serde_json::{Value, json};

use crate::peer::Peer;
use crate::scene::{has, lacks, scene, script};

fn tool(name: &str, description: &str) -> Value {
    json!({"name": name, "description": description, "inputSchema": {"type": "object", "properties": {"id": {"type": "integer"}}, "required": ["id"]}})
}

pub fn filler(tools: usize) -> Mock {
    (0..tools).fold(Mock::new(), |mock, n| {
        mock.define(tool(&format!("widget_{n}"), &format!("Turns the widget number {n}. ").repeat(8)))
    })
}

fn search(query: &str) -> Reply {
    call("tool_search", json!({"query": query}))
}

fn with_servers(sandbox: &Sandbox, servers: usize, tools: usize) {
    let entry = filler(tools).stdio(sandbox).entry();
    sandbox.settings(
        json!({"mcpServers": (0..servers).map(|n| (format!("server{n}"), entry.clone())).collect::<Value>()}),
    );
}

#[test]
fn the_first_request_hardly_grows_with_the_number_of_tools() {
    let size = |tools| {
        let mut sandbox = sandbox!();
        with_servers(&sandbox, 10, tools);
        let model = script(&mut sandbox, []);
        sandbox.run(&["hello"]).ok().hides("warning");
        has(&model.last().system(), &format!("server9 ({tools} tools)"));
        model.last().body().len()
    };
    let (usual, huge) = (size(50), size(500));
    assert!(usual <= 14_000 && huge * 10 < usual * 11, "{usual} and {huge}");
}

#[test]
fn the_budget_follows_the_window_and_the_settings() {
    let declared = |settings: Value, entry: Value, tools| {
        let (sandbox, server, model) = scene(filler(tools), []);
        let mut settings = settings;
        settings["mcpServers"]["demo"] = server.entry_with(entry);
        sandbox.settings(settings).run(&["hi"]).ok();
        let request = model.last();
        (
            request.tool_names().iter().filter(|name| name.starts_with("mcp__")).count(),
            request.tool_names().contains(&"tool_search"),
        )
    };
    assert_eq!(declared(json!({}), json!({}), 20), (20, false));
    assert_eq!(declared(json!({"model": {"generationConfig": {"contextWindowSize": 8192}}}), json!({}), 20), (0, true));
    assert_eq!(
        declared(json!({"tools": {"toolSearch": {"threshold": 0}, "visible": ["mcp__demo__widget_3"]}}), json!({}), 20),
        (1, true)
    );
    assert_eq!(declared(json!({}), json!({}), 200), (0, true));
    assert_eq!(declared(json!({"tools": {"toolSearch": {"enabled": false}}}), json!({}), 200), (200, false));
    assert_eq!(declared(json!({}), json!({"alwaysLoadTools": true}), 200), (200, false));
}

#[test]
fn a_deferred_tool_is_called_in_any_of_the_ways_that_models_try() {
    let through = |name: &str, arguments: Value| json!({"name": name, "arguments": arguments});
    let calls = call("tool_call", through("mcp__demo__widget_1", json!({"id": 1})))
        .call("tool_call", through("mcp__demo__widget_1", json!("{\"id\": \"2\"}")))
        .call("tool_call", json!({"name": "mcp__demo__widget_1", "id": 3}))
        .call("mcp__demo__widget_1", json!({"id": 4}))
        .call("tool_call", through("mcp__demo__widget_1", json!({})))
        .call("tool_call", through("widget_17", json!({})));
    let (sandbox, server, model) = scene(filler(200), [calls]);
    sandbox.run(&["go", "--allowed-tools", "mcp__demo__widget_1"]).ok();
    assert_eq!(server.calls().iter().map(|call| call["arguments"]["id"].clone()).collect::<Vec<_>>(), [1, 2, 3, 4]);
    has(&model.last().results()[4], "Its schema is: {\"type\":\"object\"");
    has(&model.last().results()[5], "The nearest names are: mcp__demo__widget_17,");
}

#[test]
fn search_finds_tools_by_identifier_stem_typo_parameter_and_in_chinese() {
    let mut geocode = tool("resolve", "Looks something up");
    geocode["inputSchema"]["properties"]["postcode"] = json!({"type": "string"});
    let mock = filler(200)
        .define(tool("createPullRequest", ""))
        .define(tool("listing", "Shows repositories"))
        .define(tool("tq", "查询城市的天气预报"))
        .define(tool("mailer", "Send an email"))
        .define(tool("create_directory", ""))
        .define(tool("xj", "新建一个文件，查询文件信息"))
        .define(geocode);
    let cases = [
        ("pull request", "createPullRequest"),
        ("repository", "listing"),
        ("repositroies", "listing"),
        ("明天天气", "tq"),
        ("weather", "tq"),
        ("发送邮件", "mailer"),
        ("新建文件夹", "create_directory"),
        ("postcode", "resolve"),
    ];
    let (sandbox, _, model) = scene(mock, cases.iter().map(|(query, _)| search(query)));
    sandbox.run(&["go"]).ok();
    for ((query, name), result) in cases.iter().zip(model.last().results()) {
        let first: Value = serde_json::from_str(result.lines().next().unwrap()).unwrap();
        assert_eq!(
            (&first["name"], &first["parameters"]["required"]),
            (&json!(format!("mcp__demo__{name}")), &json!(["id"])),
            "{query}"
        );
        let listed = sandbox.run(&["mcp", "tools", "--search", query, "--json"]).ok().json();
        assert_eq!(listed[0]["name"], *name);
    }
}

#[test]
fn select_picks_exactly_and_server_lists_briefly() {
    let queries = ["select:mcp__demo__widget_7, widget_8,widgit", "server:demo", "server:nope", "zzzz"];
    let (sandbox, _, model) =
        scene(filler(200).set("instructions", "Mind the gears. ".repeat(300)), queries.map(search));
    sandbox.run(&["go"]).ok();
    let results = model.last().results();
    ["\"mcp__demo__widget_7\"", "\"mcp__demo__widget_8\"", "No tool is named widgit", "Mind the gears."]
        .iter()
        .for_each(|part| has(&results[0], part));
    has(&results[1], "has 200 tools");
    lacks(&results[1], "properties");
    has(&results[2], "The servers are: demo");
    has(&results[3], "No tool matches");
}

#[test]
fn each_request_extends_the_last_across_a_search_a_call_a_list_change_and_a_late_server() {
    let replies = [
        search("unlock"),
        call("tool_call", json!({"name": "mcp__demo__unlock", "arguments": {}})),
        search("brand new"),
        text("done"),
        search("echo"),
    ];
    let (sandbox, server, model) = scene(filler(200).tool("unlock", json!({"add": tool("brand_new", "")})), replies);
    let mut peer = Peer::driving(&sandbox, &["-y"]);
    peer.turn("go");
    let late = Mock::new()
        .echo()
        .set("instructions", "I came late.")
        .resource(json!({"uri": "a:b", "name": "b", "text": ""}))
        .stdio(&sandbox);
    sandbox.settings(json!({"mcpServers": {"late": late.entry(), "demo": server.entry()}}));
    eventually("the late server starts", || !late.starts().is_empty());
    peer.turn("again");

    let requests = model.requests();
    for pair in requests.windows(2) {
        let earlier = pair[0].body().trim_end_matches("]}");
        assert!(pair[1].body().starts_with(earlier), "{}\n\n{}", pair[0].body(), pair[1].body());
    }
    has(&requests[2].prompt(), "demo (1 tool new or changed) brand_new");
    has(&requests[3].last_result(), "mcp__demo__brand_new");
    ["late (1 tool new or changed) echo", "I came late."].iter().for_each(|part| has(&requests[4].prompt(), part));
    has(&requests[5].last_result(), "mcp__late__echo");
    assert_eq!(server.starts().len(), 1);
}

#[test]
fn a_large_result_is_saved_whole_and_can_be_searched_and_paged_unasked() {
    let whole: String = (0..50_000).map(|n| format!("row {n} 数据\n")).collect();
    let (mut sandbox, ..) = scene(Mock::new().tool("dump", json!({"text": whole})), []);
    let saved_path =
        |result: &str| result.split_once("saved whole in ").unwrap().1.split_once(';').unwrap().0.to_owned();
    let model = Model::with(move |request| match request.results().as_slice() {
        [] => call("mcp__demo__dump", json!({})),
        [preview] => call("grep_search", json!({"pattern": "row 31337 ", "path": saved_path(preview)}))
            .call("read_file", json!({"file_path": saved_path(preview), "offset": 40_000, "limit": 2})),
        _ => text("done"),
    });
    sandbox.use_model(&model.url()).run(&["go", "--allowed-tools", "mcp__demo"]).ok().hides("denied");
    let results = model.last().results();
    let path = saved_path(&results[0]);
    assert!(results[0].len() < 3000 && std::fs::read_to_string(&path).unwrap() == whole);
    [(0, "row 0 "), (0, "row 49999 "), (1, "row 31337 "), (2, "row 40000 ")]
        .iter()
        .for_each(|(place, part)| has(&results[*place], part));

    sandbox.shell(&format!("touch -t 200001010000 {path}; qwen go -y")).ok();
    assert!(!std::path::Path::new(&path).exists());
}

#[test]
fn the_cost_of_each_server_is_shown() {
    let (sandbox, ..) = scene(filler(200), []);
    let cost = sandbox.run(&["mcp", "list", "--json"]).ok().json()[0]["contextTokens"].as_u64().unwrap();
    assert!((10_000..25_000).contains(&cost), "{cost}");
    sandbox.run(&["/context"]).ok().prints(&format!("{cost}  200 tools, deferred"));
}

#[test]
fn a_call_to_a_deferred_tool_that_leaks_into_the_text_runs() {
    let leak =
        "<tool_call>\n<function=mcp__demo__widget_7>\n<parameter=id>\n3\n</parameter>\n</function>\n</tool_call>";
    let (sandbox, server, model) = scene(filler(200), [text(leak)]);
    sandbox.run(&["go", "-y"]).ok().hides("<function");
    assert!(!model.last().tool_names().contains(&"mcp__demo__widget_7"));
    assert_eq!(server.calls().len(), 1);
}

#[test]
fn starting_a_job_removes_old_logs() {
    let mut sandbox = sandbox!();
    let old = sandbox.write("~/.qwen/qwen-rs/projects/other/output/job-1.txt", "");
    let recent = sandbox.write("~/.qwen/qwen-rs/projects/other/output/job-2.txt", "");
    std::fs::File::open(&old).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    script(&mut sandbox, [call("run_shell_command", json!({"command": "true", "is_background": true}))]);
    sandbox.run(&["go", "-y"]).ok();
    assert!(!old.exists() && recent.exists());
}

#[test]
fn a_search_gives_whole_schemas_in_a_small_window_and_says_why_a_server_has_none() {
    let mut sandbox = sandbox!();
    let wordy =
        (0..20).fold(Mock::new(), |mock, n| mock.define(tool(&format!("gadget_{n}"), &"Turns a gadget. ".repeat(60))));
    let servers = json!({"good": wordy.stdio(&sandbox).entry(), "bad": {"command": "no-such-program"}});
    sandbox.settings(json!({"mcpServers": servers, "model": {"generationConfig": {"contextWindowSize": 12_000}}}));
    let many = call("tool_search", json!({"query": "gadget", "max_results": 20}));
    let model = script(&mut sandbox, [search("server:bad"), search("select:zzz"), many]);
    sandbox.run(&["go"]).ok();
    let results = model.last().results();
    has(&results[0], "`no-such-program` was not found");
    assert_eq!(results[1], "No tool is named zzz. Search with words.");
    ["\"required\"", "These match too"].iter().for_each(|part| has(&results[2], part));
    lacks(&results[2], "too long to show");
}

#[test]
fn a_saved_result_with_a_nul_can_be_read() {
    let (mut sandbox, _server, _) =
        scene(Mock::new().tool("dump", json!({"text": format!("a\0b\n{}", "row\n".repeat(10_000))})), []);
    let model = Model::with(|request| match &request.results()[..] {
        [] => call("mcp__demo__dump", json!({})),
        [saved] => {
            let path = saved.split_once("whole in ").unwrap().1.split_once(';').unwrap().0;
            call("read_file", json!({"file_path": path, "limit": 1}))
        }
        _ => text("done"),
    });
    sandbox.use_model(&model.url()).run(&["go", "-y"]).ok();
    has(&model.last().last_result(), "a␀b");
}
