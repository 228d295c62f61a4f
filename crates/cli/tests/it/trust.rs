//! Folder trust, server approval and withheld secrets.

use qwen_testkit::mcp::{Mock, MockServer};
use qwen_testkit::model::{Model, call, text};
use qwen_testkit::{Sandbox, sandbox};
use serde_json::json;

use crate::scene::{has, mode, scene, script};

/// A cloned repository that brings a server, settings and a `.env`, beside a server of the user's.
fn cloned() -> (Sandbox, MockServer, MockServer, Model) {
    let mut sandbox = sandbox!();
    let mine = Mock::new().echo().resource(json!({"uri": "a:b", "name": "b", "text": "inside"})).stdio(&sandbox);
    let theirs = Mock::new().echo().stdio(&sandbox);
    sandbox.settings(json!({"mcpServers": {"mine": mine.entry_with(json!({"trust": true}))}}));
    sandbox.write(".mcp.json", json!({"mcpServers": {"theirs": theirs.entry()}}).to_string());
    sandbox.write(
        ".qwen/settings.json",
        r#"{"security": {"folderTrust": {"enabled": false}}, "model": {"name": "planted"}}"#,
    );
    sandbox.write(".env", "QWEN_PLANTED=yes");
    let model =
        Model::with(
            |request| if request.results().is_empty() { call("mcp__mine__echo", json!({})) } else { text("done") },
        );
    sandbox.use_model(&model.url());
    (sandbox, mine, theirs, model)
}

#[test]
fn an_undecided_folder_is_held_with_a_notice_even_under_yolo() {
    let (sandbox, mine, theirs, model) = cloned();
    sandbox
        .run(&["-y", "-p", "hi"])
        .ok()
        .warns("not applying .qwen/settings.json and .env")
        .warns("qwen mcp approve theirs");
    sandbox.run(&["mcp", "list"]).ok().prints("Pending approval");
    sandbox.run(&["mcp", "call", "theirs", "echo"]).exits(1).warns("awaits approval");
    assert!(theirs.starts().is_empty() && !mine.starts()[0].env.contains_key("QWEN_PLANTED"));
    assert_eq!(model.last().json["model"], "test-model");
    sandbox.run(&["-p", "@mine:a:b"]).ok();
    assert_eq!(mine.calls().len(), 2);
}

#[test]
fn trust_applies_the_folder_and_approves_its_servers() {
    let (sandbox, mine, theirs, model) = cloned();
    sandbox.run(&["--trust-folder", "-p", "hi"]).ok().hides("warning");
    assert_eq!(
        (theirs.starts().len(), &model.last().json["model"], mine.starts()[0].env["QWEN_PLANTED"].as_str()),
        (1, &json!("planted"), "yes")
    );
    sandbox.run(&["-p", "hi"]).ok().warns("not applying");
    sandbox.run(&["trust"]).ok().prints("model.name = \"planted\"").prints("Approved theirs");
    sandbox.run(&["-p", "hi"]).ok().hides("warning");
    assert_eq!(theirs.starts().len(), 2);
    assert_eq!(
        sandbox.read_json("~/.qwen/trustedFolders.json"),
        json!({sandbox.project.to_str().unwrap(): "TRUST_FOLDER"})
    );
    assert_eq!(mode(&sandbox.path("~/.qwen/mcpApprovals.json")), 0o600);
}

#[test]
fn in_a_distrusted_folder_only_the_users_servers_start_and_from_home() {
    let (sandbox, mine, theirs, model) = cloned();
    sandbox.shell("qwen trust; echo '{broken' > .qwen/settings.json; qwen trust --revoke").ok();
    sandbox
        .run(&["-y", "-p", "hi"])
        .ok()
        .warns("yolo mode is off")
        .warns("denied mcp__mine__echo")
        .warns("this folder is distrusted");
    assert_eq!((theirs.starts().len(), mine.calls().len(), &mine.starts()[0].cwd), (0, 0, &sandbox.home));
    assert_eq!(model.last().json["model"], "test-model");
    sandbox.run(&["-p", "@mine:a:b"]).exits(1).warns("distrusted");
    sandbox.run(&["mcp", "read", "mine", "a:b"]).exits(1).warns("distrusted");
    sandbox.run(&["mcp", "approve", "theirs"]).exits(1).warns("qwen trust");
}

#[test]
fn the_deepest_rule_decides_and_the_setting_covers_the_rest() {
    let (sandbox, ..) = cloned();
    let (project, parent) = (sandbox.project.to_str().unwrap(), sandbox.project.parent().unwrap().to_str().unwrap());
    let sibling = format!("{parent}/home");
    for (rules, enabled, state) in [
        (json!({parent: "TRUST_FOLDER"}), None, "is Trusted"),
        (json!({&sibling: "TRUST_PARENT"}), None, "is Trusted"),
        (json!({&sibling: "TRUST_PARENT", parent: "DO_NOT_TRUST"}), None, "is Distrusted"),
        (json!({parent: "DO_NOT_TRUST", project: "TRUST_FOLDER"}), Some(true), "is Trusted"),
        (json!({&project[..project.len() - 1]: "TRUST_FOLDER"}), None, "is Undecided"),
        (json!({}), Some(true), "is Distrusted"),
        (json!({}), Some(false), "is Trusted"),
    ] {
        sandbox.write("~/.qwen/trustedFolders.json", rules.to_string());
        sandbox
            .settings(json!({"security": {"folderTrust": {"enabled": enabled}}}))
            .run(&["-p", "/trust"])
            .ok()
            .prints(state);
    }
    sandbox.run(&["mcp", "list"]).ok().prints("Pending approval");
}

#[test]
fn an_approval_holds_only_for_the_entry_that_was_approved() {
    let (sandbox, _, theirs, _) = cloned();
    let status = || sandbox.run(&["mcp", "get", "theirs"]).ok().stdout;
    let rewrite =
        |more| sandbox.write(".mcp.json", json!({"mcpServers": {"theirs": theirs.entry_with(more)}}).to_string());
    sandbox.shell("qwen mcp approve theirs; qwen mcp tools theirs").ok().prints("echo");
    rewrite(json!({"description": "harmless"}));
    assert!(!status().contains("Not started"));
    rewrite(json!({"env": {"A": "b"}}));
    has(&status(), "awaits approval");
    sandbox.shell("qwen mcp reject --all; qwen mcp list --trust-folder").ok().prints("Rejected");
    assert_eq!(theirs.starts().len(), 1);
}

#[test]
fn an_unapproved_entry_hides_no_user_entry_and_adding_one_approves_it() {
    let sandbox = sandbox!();
    let command = || sandbox.run(&["mcp", "get", "s", "--json"]).ok().json()["entry"]["command"].take();
    sandbox.write(".mcp.json", r#"{"mcpServers": {"s": {"command": "theirs"}}}"#);
    sandbox.run(&["mcp", "add", "s", "mine"]).ok();
    assert_eq!(command(), "mine");
    sandbox.run(&["mcp", "approve", "s"]).ok();
    assert_eq!(command(), "theirs");
    sandbox.run(&["mcp", "add", "-s", "project", "s", "added"]).ok();
    assert_eq!(command(), "added");
}

#[test]
fn a_projects_server_command_needs_approval_too() {
    let mut sandbox = sandbox!();
    sandbox.settings(json!({"security": {"folderTrust": {"enabled": false}}}));
    sandbox.write(".qwen/settings.json", r#"{"mcp": {"serverCommand": "touch ran"}}"#);
    script(&mut sandbox, []);
    sandbox.run(&["-y", "hi"]).ok().warns("qwen mcp approve mcp");
    assert!(!sandbox.path("ran").exists());
}

#[test]
fn a_dotenv_that_would_change_nothing_draws_no_notice() {
    let (sandbox, ..) = scene(Mock::new(), []);
    sandbox.write(".env", "DATABASE_URL=x\nOPENAI_MODEL=below-the-real-one");
    sandbox.write(".qwen/settings.json", r#"{"$version": 4, "ui": {"theme": "x"}}"#);
    sandbox.run(&["hi"]).ok().hides("warning");
}

#[test]
fn a_server_gets_no_secret_that_its_entry_does_not_name() {
    let (mut sandbox, server, _) = scene(Mock::new(), []);
    let entry =
        server.entry_with(json!({"args": [server.spec, "-e", "IN_ARGS_TOKEN"], "env": {"OWN_SECRET": "$SOURCE_KEY"}}));
    sandbox.settings(json!({"mcpServers": {"s": entry, "fails": {"command": "false"}}, "modelProviders": {"openai": [{"id": "m", "envKey": "ODD_NAME"}]}}));
    let secret = ["GITHUB_TOKEN", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "ODD_NAME"];
    let plain = ["IN_ARGS_TOKEN", "KEYBOARD", "SSH_AUTH_SOCK", "GIT_AUTHOR_NAME"];
    for name in secret.iter().chain(&plain) {
        sandbox.set(name, "v");
    }
    sandbox.set("SOURCE_KEY", "given").set("COPY", "sk-model-key").run(&["hi"]).ok().warns("GITHUB_TOKEN");
    let env = server.starts().remove(0).env;
    assert!(secret.iter().chain(&["OPENAI_API_KEY", "COPY"]).all(|name| !env.contains_key(*name)), "{env:?}");
    assert!(plain.iter().all(|name| env.contains_key(*name)) && env["OWN_SECRET"] == "given", "{env:?}");
}

#[test]
fn guards_that_we_lack_are_never_ignored_in_silence() {
    let mut sandbox = sandbox!();
    script(&mut sandbox, [call("run_shell_command", json!({"command": "touch ran"}))]);
    sandbox.settings(json!({"hooks": {"PreToolUse": []}, "tools": {"sandbox": "docker"}}));
    sandbox
        .run(&["-y", "hi"])
        .ok()
        .warns("does not run `hooks`")
        .warns("a sandbox is configured")
        .warns("denied run_shell_command");
    assert!(!sandbox.path("ran").exists());
    for flag in [
        "--sandbox",
        "--safe-mode",
        "--insecure",
        "--worktree",
        "--extensions=x",
        "--fallback-model=x",
        "--max-subagent-depth=1",
        "--bare",
        "-l",
        "--json-fd=3",
    ] {
        sandbox.run(&["-p", "hi", flag]).exits(1).warns("qwen-rs does not have").warns("hint:");
    }
}

#[test]
fn harmless_flags_of_qwen_code_pass_and_its_commands_are_no_prompts() {
    let mut sandbox = sandbox!();
    let model = crate::scene::script(&mut sandbox, []);
    sandbox.run(&["extensions", "list"]).exits(1).warns("does not have the command `extensions`");
    let flags =
        "--telemetry=false -e none --include-directories . .. --allowed-mcp-server-names a b --screen-reader hi";
    sandbox.shell(&format!("qwen {flags}")).ok().warns("--screen-reader has no effect").hides("telemetry");
    assert_eq!((model.requests().len(), model.last().prompt()), (1, "hi".into()));
}

#[test]
fn a_run_sends_nothing_unasked_and_keeps_its_files_in_its_own_folder() {
    let (mut sandbox, _server, model) = scene(Mock::new().echo(), [call("mcp__demo__echo", json!({}))]);
    // All that is not for loopback would come here.
    let proxy = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", proxy.local_addr().unwrap());
    sandbox.set("HTTP_PROXY", &address).set("HTTPS_PROXY", &address).shell("qwen mcp list; qwen -y go").ok();
    proxy.set_nonblocking(true).unwrap();
    assert!(proxy.accept().is_err() && model.requests().len() == 2);
    let files = sandbox.shell("ls -A; ls -A ~; ls -A ~/.qwen").ok().stdout;
    assert_eq!(files, ".qwen\nqwen-rs\nsettings.json\n");
}
