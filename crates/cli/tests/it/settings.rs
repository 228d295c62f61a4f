//! Settings layers, variables and `.env` files.

use qwen_testkit::mcp::{Mock, program};
use qwen_testkit::{Sandbox, sandbox};
use serde_json::{Value, json};

use crate::scene::{has, script};

fn entry(sandbox: &Sandbox, name: &str) -> Value {
    sandbox.run(&["mcp", "get", name, "--json", "--trust-folder"]).ok().json()
}

#[test]
fn the_manuals_sample_starts_its_server_as_written() {
    let mut sandbox = sandbox!();
    let server = Mock::new().echo().stdio(&sandbox);
    let python =
        sandbox.write("bin/python", format!("#!/bin/sh\nexec {:?} {:?} \"$@\"\n", program(&sandbox), server.spec));
    sandbox.shell("chmod +x bin/python; mkdir -p mcp-servers/python").ok();
    let path = format!("{}:{}", python.parent().unwrap().display(), sandbox.env["PATH"]);
    sandbox
        .set("PATH", path)
        .set("DB_CONNECTION_STRING", "postgres://u:hunter22@db")
        .set("EXTERNAL_API_KEY", "key-123456");
    sandbox.write(
        "~/.qwen/settings.json",
        r#"{
  "mcpServers": {
    "pythonTools": {
      "command": "python", "args": ["-m", "my_mcp_server", "--port", "8080"],
      "cwd": "./mcp-servers/python", "timeout": 15000,
      "env": { "DATABASE_URL": "$DB_CONNECTION_STRING", "API_KEY": "${EXTERNAL_API_KEY}" },
    },
    "flaky-remote": { "httpUrl": "https://example.com/mcp", "discoveryTimeoutMs": 10000, },
    "sseServer": { "url": "http://localhost:8080/sse", "timeout": 30000 },
  },
  "mcp": { "allowed": ["pythonTools", "*-remote", "sse??????"], "excluded": ["*puppeteer*"] },
}"#,
    );
    sandbox.run(&["mcp", "tools", "pythonTools"]).ok().prints("echo");
    let start = server.starts().remove(0);
    assert_eq!(start.args, ["-m", "my_mcp_server", "--port", "8080"]);
    assert_eq!(start.cwd, sandbox.path("mcp-servers/python"));
    assert_eq!([&start.env["DATABASE_URL"], &start.env["API_KEY"]], ["postgres://u:hunter22@db", "key-123456"]);
    for name in ["flaky-remote", "sseServer"] {
        assert_eq!(entry(&sandbox, name)["blocked"], Value::Null);
    }
    sandbox.run(&["mcp", "get", "pythonTools"]).ok().prints("$DB_CONNECTION_STRING").hides("hunter22");
}

#[test]
fn each_layer_stands_above_the_last() {
    let sandbox = sandbox!();
    let servers = |layer: &str| json!({"mcpServers": {"s": {"command": layer}}}).to_string();
    for (file, layer) in [
        ("../system-defaults.json", "defaults"),
        ("~/.qwen/settings.json", "user"),
        (".mcp.json", "shared"),
        (".qwen/settings.json", "project"),
        ("../system.json", "system"),
    ] {
        sandbox.write(file, servers(layer));
        assert_eq!(entry(&sandbox, "s")["entry"]["command"], layer);
    }
    sandbox.write("more.json", servers("file"));
    for (config, layer) in
        [(r#"{"s": {"command": "bare"}}"#, "bare"), (&servers("wrapped"), "wrapped"), ("more.json", "file")]
    {
        assert_eq!(
            sandbox.run(&["--mcp-config", config, "mcp", "get", "s", "--json"]).ok().json()["entry"]["command"],
            layer
        );
    }
    sandbox.run(&["mcp", "list", "--mcp-config", "nowhere.json"]).exits(1).warns("there is no file");
}

#[test]
fn qwen_home_moves_the_user_files() {
    let mut sandbox = sandbox!();
    sandbox.set("QWEN_HOME", "~/elsewhere").run(&["mcp", "add", "s", "cmd"]).ok();
    assert_eq!(sandbox.read_json("~/elsewhere/settings.json")["mcpServers"]["s"]["command"], "cmd");
    assert!(!sandbox.path("~/.qwen").exists());
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let clean = "{\n  // café 设置\n  \"mcpServers\": {\n    \"数据库\": {\"command\": \"é\", /* x */ \"args\": [\"a b\",],},\n  },\n}\n";
    let utf16 = |unit: fn(u16) -> [u8; 2]| format!("\u{feff}{clean}").encode_utf16().flat_map(unit).collect::<Vec<_>>();
    for bytes in [
        clean.into(),
        clean.replace('\n', "\r\n").into_bytes(),
        clean.replace('\n', "\r").into_bytes(),
        format!("\u{feff}{clean}").into_bytes(),
        clean.replace("  ", "\t\u{a0}\u{3000}").into_bytes(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ] {
        let sandbox = sandbox!();
        let path = sandbox.write("~/.qwen/settings.json", &bytes);
        sandbox.run(&["mcp", "add", "other", "cmd"]).ok();
        assert_eq!(entry(&sandbox, "数据库")["entry"], json!({"command": "é", "args": ["a b"]}));
        assert_eq!(std::fs::read(path).unwrap()[..20], bytes[..20]);
    }
}

#[test]
fn a_broken_file_is_named_with_the_place_and_left_alone() {
    for (bytes, complaint) in [
        (&b"{\n  \"a\": 1\n  \"b\": 2\n}"[..], "settings.json:2:9"),
        ("{\n  “mcpServers”: {}\n}".as_bytes(), "settings.json:2:3: Unexpected token: “ is a curly quote"),
        ("{\"a\"：1}".as_bytes(), "full-width"),
        (br#"{"a": "C:\Users"}"#, "Windows path"),
        (b"{\"a\": \"caf\xe9\"}", "settings.json:1:11: this is not UTF-8"),
        (b"[]", "one JSON object"),
        (&[b'['; 100_000], "settings.json:1:"),
    ] {
        let sandbox = sandbox!();
        let path = sandbox.write("~/.qwen/settings.json", bytes);
        for command in [&["mcp", "list"][..], &["mcp", "add", "s", "cmd"], &["-p", "hi"]] {
            sandbox.run(command).exits(1).warns(complaint);
        }
        assert_eq!(std::fs::read(path).unwrap(), bytes);
    }
}

#[test]
fn a_setting_of_the_wrong_type_is_named_without_its_value() {
    let sandbox = sandbox!();
    sandbox.settings(json!({"permissions": {"deny": "hunter22"}}));
    sandbox.run(&["mcp", "list"]).exits(1).warns("settings.json: `permissions.deny` is not valid").hides("hunter22");
}

#[test]
fn likely_slips_are_pointed_out() {
    let sandbox = sandbox!();
    sandbox.write(
        "~/.qwen/settings.json",
        r#"{"mcp_servers": {}, "mcpServers": {"a": {"command": "x"}}, "mcpServers": {}}"#,
    );
    sandbox.run(&["mcp", "list"]).ok().warns("did you mean `mcpServers`?").warns("\"mcpServers\" stands twice");
}

#[test]
fn a_bad_entry_disables_only_itself() {
    let mut sandbox = sandbox!();
    let good = Mock::new().echo().stdio(&sandbox);
    sandbox.settings(
        json!({"mcpServers": {"a": {"command": "x", "args": "-y"}, "b": 7, "c": null, "good": good.entry()}}),
    );
    let model = script(&mut sandbox, []);
    sandbox
        .run(&["-p", "hi"])
        .ok()
        .warns("\"a\" is not available: `args` must be a list")
        .warns("\"b\" is not available");
    assert!(model.last().tool_names().contains(&"mcp__good__echo"));
}

#[test]
fn variables_expand_in_entries_from_any_source() {
    for source in ["~/.qwen/settings.json", ".mcp.json", "flag.json"] {
        let mut sandbox = sandbox!();
        let server = Mock::new().stdio(&sandbox);
        let args = json!([
            server.spec,
            "$A-${A}",
            "${NONE:-x${A}}",
            "${EMPTY:-d}",
            "$NONE ${NONE}",
            "$LOOP",
            "~/f",
            "a~",
            "$5 $",
            "$FILED"
        ]);
        sandbox.write(
            source,
            json!({"mcpServers": {"s": server.entry_with(json!({"args": args, "cwd": "~"}))}}).to_string(),
        );
        sandbox.write("~/.qwen/.env", "FILED=from-file");
        sandbox.set("A", "1").set("EMPTY", "").set("LOOP", "$A");
        let flag = if source == "flag.json" { source } else { "{}" };
        sandbox
            .run(&["mcp", "list", "--trust-folder", "--mcp-config", flag])
            .ok()
            .prints("the variable NONE is not set")
            .hides("from-file");
        let (start, in_home) = (server.starts().remove(0), sandbox.path("~/f").display().to_string());
        assert_eq!(start.args, ["1-1", "x1", "d", "$NONE ${NONE}", "$A", &in_home, "a~", "$5 $", "from-file"]);
        assert_eq!(start.cwd, sandbox.home);
    }
}

#[test]
fn random_text_expands_to_what_its_pieces_stand_for() {
    let pieces = [
        ("$A ", "a$B "),
        ("${B}", "é"),
        ("${C:-}", ""),
        ("${C:-{x}}", "{x}"),
        ("${C}", "${C}"),
        ("$ ", "$ "),
        ("${ ", "${ "),
        ("}", "}"),
        ("字", "字"),
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let cases: Vec<(String, String)> =
        (0..500).map(|_| (0..random.usize(..9)).map(|_| pieces[random.usize(..pieces.len())]).unzip()).collect();
    let mut sandbox = sandbox!();
    let server = Mock::new().stdio(&sandbox);
    let args: Vec<_> =
        [server.spec.to_str().unwrap()].into_iter().chain(cases.iter().map(|case| case.0.as_str())).collect();
    sandbox.settings(json!({"mcpServers": {"s": server.entry_with(json!({"args": args}))}}));
    sandbox.set("A", "a$B").set("B", "é").run(&["mcp", "list"]).ok();
    assert_eq!(server.starts()[0].args, cases.into_iter().map(|case| case.1).collect::<Vec<_>>());
}

#[test]
fn the_first_definition_of_a_variable_wins() {
    let mut sandbox = sandbox!();
    let server = Mock::new().stdio(&sandbox);
    sandbox.settings(json!({"mcpServers": {"s": server.entry()}, "env": {"D": "setting", "E": "setting", "N": 5}}));
    sandbox.write(".env", "B=never read");
    sandbox.write(".qwen/.env", "A=project\nB=project\nLD_LIBRARY_PATH=/planted");
    sandbox.write("~/.qwen/.env", "B=qwen\nC=qwen");
    sandbox.write("~/.env", "\u{feff}# note\r\nexport C=home\r\nD = two words # note\r\nF='a$b#c'\r\nG=\"x\ny\\nz\"\r\nnonsense\r\nH=1\nH=2");
    sandbox.set("A", "real").run(&["mcp", "list", "--trust-folder"]).ok();
    let env = server.starts().remove(0).env;
    assert_eq!(
        ["A", "B", "C", "D", "E", "F", "G", "H", "N"].map(|name| &env[name]),
        ["real", "project", "qwen", "two words", "setting", "a$b#c", "x\ny\nz", "2", "5"]
    );
    assert!(!env.contains_key("LD_LIBRARY_PATH"));
}

#[test]
fn project_settings_are_found_from_a_subfolder() {
    let sandbox = sandbox!();
    let server = Mock::new().stdio(&sandbox);
    sandbox.write(
        ".qwen/settings.json",
        json!({"mcpServers": {"s": server.entry_with(json!({"cwd": "tools"}))}}).to_string(),
    );
    sandbox.shell("mkdir -p .git tools src/deep; cd src/deep; qwen trust; qwen mcp list").ok().prints("Connected");
    assert_eq!(server.starts()[0].cwd, sandbox.path("tools"));
}

#[test]
fn exclusion_wins_and_only_two_characters_are_wildcards() {
    let sandbox = sandbox!();
    let names = ["ab", "abc", "a.c", "[x]", "x", "bad-remote", "my-remote"];
    let servers: Value = names.into_iter().map(|name| (name, json!({"command": "x"}))).collect();
    sandbox.settings(json!({"mcpServers": servers, "mcp": {"allowed": ["a?", "a.c", "[x]", "*-remote"]}}));
    sandbox.write(".qwen/settings.json", r#"{"mcp": {"excluded": ["bad*"]}}"#);
    let allowed: Vec<_> = names.into_iter().filter(|name| entry(&sandbox, name)["blocked"].is_null()).collect();
    assert_eq!(allowed, ["ab", "a.c", "[x]", "my-remote"]);
    let by_flag = |name| {
        sandbox.run(&["mcp", "get", name, "--json", "--allowed-mcp-server-names", "x"]).json()["blocked"].is_null()
    };
    assert_eq!([by_flag("x"), by_flag("ab")], [true, false]);
}

#[test]
fn a_model_is_set_up_by_providers_flags_or_variables() {
    let mut sandbox = sandbox!();
    let model = qwen_testkit::model::Model::with(|_| qwen_testkit::model::text("hi"));
    let sent = || {
        (model.last().json["model"].clone(), model.last().http.header("authorization").unwrap_or_default().to_owned())
    };
    sandbox.run(&["-p", "hi"]).exits(1).warns("no model is configured").warns("OPENAI_BASE_URL");
    sandbox.run(&["hi", "-m", "flagged", "--openai-base-url", &model.url(), "--openai-api-key", "k1"]).ok();
    assert_eq!(sent(), (json!("flagged"), "Bearer k1".into()));
    sandbox
        .set("OPENAI_API_KEY", "k2")
        .set("OPENAI_MODEL", "named")
        .run(&["hi"])
        .exits(1)
        .warns("the model has no address");
    sandbox.set("OPENAI_BASE_URL", model.url()).run(&["hi"]).ok();
    assert_eq!(sent(), (json!("named"), "Bearer k2".into()));

    let provider = |id, url: &str| json!({"id": id, "envKey": "MY_KEY", "baseUrl": url, "generationConfig": {"samplingParams": {"temperature": 0.2}}});
    let mut settings = json!({"security": {"auth": {"selectedType": "openai"}}, "model": {"name": "m1"}, "env": {"MY_KEY": "k3"},
        "providerProtocol": {"mine": "openai"}, "modelProviders": {"openai": [provider("m1", &model.url())], "mine": [provider("m2", &model.url()), provider("far", "https://model.invalid")]}});
    sandbox.settings(settings.clone()).run(&["hi"]).ok();
    assert_eq!((sent(), &model.last().json["temperature"]), ((json!("m1"), "Bearer k3".into()), &json!(0.2)));
    sandbox.run(&["hi", "-m", "m2"]).ok();
    assert_eq!(sent().0, "m2");
    settings["env"] = json!({});
    has(&sandbox.settings(settings).run(&["hi", "-m", "far"]).exits(1).stderr, "the variable MY_KEY is not set");
    sandbox.run(&["hi", "--auth-type", "vertex-ai"]).exits(1).warns("`vertex-ai` is not supported");
}

#[test]
fn a_command_may_start_from_the_home_folder() {
    let sandbox = sandbox!();
    let server = Mock::new().echo().stdio(&sandbox);
    sandbox.shell(&format!("ln -s {:?} ~/server", program(&sandbox))).ok();
    sandbox.settings(json!({"mcpServers": {"s": server.entry_with(json!({"command": "~/server"}))}}));
    sandbox.run(&["mcp", "call", "s", "echo"]).ok();
}
