//! The official client conformance suite, driven through `qwen mcp` with default settings.
//!
//! The suite runs a small script that hands its server's URL to the test, and waits until the test is done.

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};

use qwen_testkit::{Output, Sandbox, eventually, mcp};
use serde_json::{Value, json};

use crate::programs::{installed, sandbox};

const RELAY: &str = r#"printf '%s\n%s' "$1" "$MCP_CONFORMANCE_CONTEXT" > draft && mv draft job
while [ -e job ]; do sleep 0.05; done"#;

/// Runs each scenario that a revision requires of a client, and gives their number.
fn pass_all(revision: &str) -> usize {
    let requirements =
        installed(&format!("node_modules/@modelcontextprotocol/conformance/requirements/{revision}.yaml"));
    let requirements = fs::read_to_string(requirements).unwrap();
    let lines = requirements.lines().skip_while(|line| *line != "client:").skip(1);
    let lines = lines.filter(|line| !line.trim_start().starts_with('#'));
    let scenarios: Vec<_> = lines.map_while(|line| line.strip_prefix("  - ")).collect();
    let passes = |scenario: &str| {
        // That one allows 200 ms of slack, which a loaded machine can use up.
        let attempts = if scenario == "sse-retry" { 4 } else { 1 };
        (0..attempts).any(|_| catch_unwind(AssertUnwindSafe(|| pass(scenario, revision))).is_ok())
    };
    let failed: Vec<_> = scenarios.iter().filter(|scenario| !passes(scenario)).collect();
    assert!(failed.is_empty(), "failed: {failed:?}");
    scenarios.len()
}

fn pass(scenario: &str, revision: &str) {
    eprintln!("{scenario} ({revision})");
    let mut sandbox = sandbox();
    sandbox.set("BROWSER", mcp::program(&sandbox).display());
    sandbox.write("relay.sh", RELAY);
    let mut suite = sandbox.program("conformance");
    suite.args(["client", "--command", "sh relay.sh", "--scenario", scenario, "--spec-version", revision, "--force"]);
    let mut suite = suite.args(["--timeout", "120000", "-o", "results"]).spawn().unwrap();
    eventually("the suite has started its server", || {
        sandbox.path("job").exists() || suite.try_wait().unwrap().is_some()
    });
    let job = sandbox.read("job");
    let (url, context) = job.split_once('\n').unwrap();
    let driven = catch_unwind(AssertUnwindSafe(|| {
        drive(&sandbox, scenario, url, serde_json::from_str(context).unwrap_or_default())
    }));
    fs::remove_file(sandbox.path("job")).unwrap();
    let suite = Output::of(suite);

    let checks = sandbox.shell("cat $(find results -name checks.json)").ok().json();
    let with_status =
        |status: &'static str| checks.as_array().unwrap().iter().filter(move |check| check["status"] == status);
    let missed: Vec<_> = with_status("FAILURE").chain(with_status("WARNING")).collect();
    assert!(missed.is_empty(), "{scenario}: {missed:#?}");
    assert!(with_status("SUCCESS").count() > 0 && driven.is_ok(), "{scenario}: {checks:#}");
    suite.ok();
}

fn drive(sandbox: &Sandbox, scenario: &str, url: &str, context: Value) {
    let mut oauth = json!({"clientId": context["client_id"], "clientSecret": context["client_secret"]});
    match scenario {
        "auth/basic-cimd" => {
            oauth["clientMetadataUrl"] = "https://conformance-test.local/client-metadata.json".into();
        }
        "auth/client-credentials-basic" | "auth/client-credentials-jwt" => {
            oauth["grantType"] = "client_credentials".into();
            oauth["privateKeyFile"] =
                json!(context["private_key_pem"].as_str().map(|pem| sandbox.write("key.pem", pem)));
        }
        _ => {}
    }
    let _turn = scenario.starts_with("auth/").then(mcp::lock_default_callback_port);
    sandbox.settings(json!({"mcpServers": {"s": {"httpUrl": url, "oauth": oauth}}}));
    let mcp = |args: &[&str]| sandbox.run(&[&["mcp"], args].concat());
    let call =
        |tool: &str, arguments: &str| mcp(&["call", "s", tool, arguments, "--answer", r#"{"confirmed": true}"#]).ok();
    let log_in_and_call = || mcp(&["call", "s", "test-tool", "{}", "--login"]);
    let refuses = |reason: &str| drop(log_in_and_call().exits(1).warns(reason));
    match scenario {
        "initialize" | "request-metadata" => drop(mcp(&["reconnect", "s"]).ok().prints("Connected")),
        "tools_call" => drop(mcp(&["call", "s", "add_numbers", "a=2", "b=3"]).ok().prints("is 5")),
        "elicitation-sep1034-client-defaults" => {
            drop(call("test_client_elicitation_defaults", "{}").prints("John Doe"))
        }
        "sse-retry" => drop(call("test_reconnection", "{}").prints("completed")),
        "sep-2322-client-request-state" => {
            for tool in ["echo_state", "unrelated", "no_state", "no_result_type"] {
                assert_ne!(call(&format!("test_mrtr_{tool}"), "{}").stdout, "");
            }
        }
        "http-standard-headers" => {
            call("test_headers", "{}");
            mcp(&["prompt", "s", "test_prompt"]).ok();
            let resources = mcp(&["resources", "s", "--json"]).ok().json();
            mcp(&["read", "s", resources[0]["uri"].as_str().unwrap()]).ok();
        }
        "http-custom-headers" => {
            for wanted in context["toolCalls"].as_array().unwrap() {
                assert_ne!(call(wanted["name"].as_str().unwrap(), &wanted["arguments"].to_string()).stdout, "");
            }
        }
        "http-invalid-tool-headers" => {
            assert_eq!(mcp(&["tools", "s", "--json"]).ok().json().as_array().unwrap().len(), 1);
            call("valid_tool", r#"{"region": "us-west1"}"#);
        }
        "json-schema-ref-no-deref" => drop(mcp(&["tools", "s", "--json"]).ok().prints("$ref")),
        "json-schema-2020-12-preservation" => {
            let tools = mcp(&["tools", "s", "--json"]).ok().json();
            let tool =
                tools.as_array().unwrap().iter().find(|tool| tool["name"] == "json_schema_2020_12_tool").unwrap();
            call("json_schema_echo", &json!({"schema": tool["inputSchema"]}).to_string());
        }
        "auth/scope-retry-limit" => refuses("lacks a scope"),
        "auth/iss-supported-missing" => refuses("does not name its issuer"),
        "auth/iss-wrong-issuer" | "auth/iss-unexpected" | "auth/iss-normalized" => {
            refuses("the response names the issuer")
        }
        "auth/metadata-issuer-mismatch" => refuses("the metadata of another issuer"),
        "auth/resource-mismatch" => refuses("its metadata is for another resource"),
        "auth/client-credentials-basic" | "auth/client-credentials-jwt" => {
            assert_eq!(call("test-tool", "{}").stdout, "test\n")
        }
        _ => assert_eq!(log_in_and_call().ok().stdout, "test\n"),
    }
}

#[test]
fn every_scenario_of_2025_11_25_passes_with_no_warning() {
    assert_eq!(pass_all("2025-11-25"), 18);
}

#[test]
fn every_scenario_of_2026_07_28_passes_with_no_warning() {
    assert_eq!(pass_all("2026-07-28"), 32);
}

#[test]
fn client_credentials_and_schema_preservation_pass_in_both_eras() {
    for revision in ["2025-11-25", "2026-07-28"] {
        for scenario in
            ["auth/client-credentials-basic", "auth/client-credentials-jwt", "json-schema-2020-12-preservation"]
        {
            pass(scenario, revision);
        }
    }
}
