//! The host as a library, for what only a long-lived program sees.

use std::sync::Arc;
use std::time::Duration;

use qwen_mcp_host::{
    Abilities, Answer, Completing, Content, Env, Error, Host, HostOptions, InProcess, Launch, Question, ServerConfig,
    ServerEntry, Status,
};
use qwen_testkit::mcp::Mock;
use qwen_testkit::{Sandbox, eventually, is_running, sandbox};
use serde_json::{Value, json};
use tokio::sync::mpsc;

pub fn config(sandbox: &Sandbox, name: &str, entry: Value) -> ServerConfig {
    let env: Env = sandbox.env.clone().into_iter().collect();
    ServerConfig::new(name, "test", Launch::new(ServerEntry::parse(&entry).unwrap().0, env, sandbox.project.clone()))
}

fn start(sandbox: &Sandbox, entry: Value) -> Host {
    Host::start(vec![config(sandbox, "s", entry)], HostOptions::default())
}

async fn call(host: &Host, tool: &str) -> Result<String, Error> {
    match &host.call_tool("s", tool, json!({}), |_| {}).await?.content[..] {
        [Content::Text(text)] => Ok(text.clone()),
        other => panic!("{other:?}"),
    }
}

async fn until(host: &Host, reached: fn(&Status) -> bool) {
    let mut catalog = host.watch();
    let change = catalog.wait_for(|catalog| reached(&catalog.servers[0].status));
    tokio::time::timeout(Duration::from_secs(60), change).await.unwrap().unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn reconfiguring_touches_only_the_servers_that_changed() {
    let sandbox = sandbox!();
    let [same, tuned, changed, removed, added] = [(); 5].map(|()| Mock::new().echo().stdio(&sandbox));
    let configs = |entries: Value| {
        entries.as_object().unwrap().iter().map(|(name, entry)| config(&sandbox, name, entry.clone())).collect()
    };
    let before =
        json!({"same": same.entry(), "tuned": tuned.entry(), "changed": changed.entry(), "removed": removed.entry()});
    let host = Host::start(configs(before), HostOptions::default());
    host.settled().await;
    let kept = host.server("same").unwrap();
    host.reconfigure(configs(json!({
        "added": added.entry(),
        "same": same.entry(),
        "tuned": tuned.entry_with(json!({"trust": true, "excludeTools": ["echo"]})),
        "changed": changed.entry_with(json!({"env": {"A": "b"}})),
    })));
    host.settled().await;
    let catalog = host.catalog();
    let listed: Vec<_> = catalog.servers.iter().map(|server| (server.name(), server.tools.len())).collect();
    assert_eq!(listed, [("added", 1), ("same", 1), ("tuned", 0), ("changed", 1)]);
    assert!(Arc::ptr_eq(&kept, &catalog.servers[1]));
    assert_eq!([&same, &tuned, &changed, &added].map(|server| server.starts().len()), [1, 1, 2, 1]);
    eventually("the old processes have ended", || !is_running(removed.pids()[0]) && !is_running(changed.pids()[0]));
    drop(host);
    eventually("the others have ended with the host", || !is_running(same.pids()[0]));
}

#[tokio::test]
async fn callers_share_one_restart_during_which_the_tools_stay_listed() {
    let sandbox = sandbox!();
    let held = json!({"nth": [[], {"waitFor": sandbox.path("go")}]});
    let server =
        Mock::new().echo().tool("last", json!([{"text": "bye"}, {"exit": 0}])).on("initialize", held).stdio(&sandbox);
    let host = start(&sandbox, server.entry());
    assert_eq!(call(&host, "last").await.unwrap(), "bye");
    until(&host, |status| matches!(status, Status::Restarting(_))).await;
    assert_eq!(host.server("s").unwrap().tools.len(), 2);
    let calls = futures::future::try_join_all((0..5).map(|_| call(&host, "echo")));
    assert_eq!(tokio::join!(calls, async { sandbox.write("go", "") }).0.unwrap(), ["{}"; 5]);
    assert_eq!(server.starts().len(), 2);
}

#[tokio::test]
async fn a_server_that_keeps_failing_is_left_alone_until_it_is_used() {
    let sandbox = sandbox!();
    let starts: Vec<_> = [json!([])].into_iter().chain(vec![json!({"exit": 1}); 5]).chain([json!([])]).collect();
    let server =
        Mock::new().echo().tool("crash", json!({"exit": 1})).on("start", json!({"nth": starts})).stdio(&sandbox);
    let host = start(&sandbox, server.entry());
    assert!(matches!(call(&host, "crash").await, Err(Error::OutcomeUnknown { .. })));
    until(&host, |status| matches!(status, Status::Failed(_))).await;
    assert_eq!(server.starts().len(), 6);
    assert_eq!(call(&host, "echo").await.unwrap(), "{}");
}

#[tokio::test]
async fn a_server_that_timed_out_can_be_reconnected() {
    let sandbox = sandbox!();
    let server = Mock::new().echo().on("initialize", json!({"nth": [{"silence": true}, []]})).stdio(&sandbox);
    let host = start(&sandbox, server.entry_with(json!({"discoveryTimeoutMs": 2000})));
    assert!(matches!(call(&host, "echo").await, Err(Error::Unavailable { .. })));
    assert_eq!(host.reconnect("s").await.unwrap().tools.len(), 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_lazy_server_stops_when_idle_but_not_during_a_call() {
    let sandbox = sandbox!();
    let server = Mock::new().tool("slow", json!({"sleep": 300})).stdio(&sandbox);
    let host = start(&sandbox, server.entry_with(json!({"lazy": true, "idleTimeoutMs": 50})));
    until(&host, |status| *status == Status::Idle).await;
    eventually("its process has ended", || !is_running(server.pids()[0]));
    assert_eq!((call(&host, "slow").await.unwrap().as_str(), server.starts().len()), ("{}", 2));
}

#[tokio::test]
async fn the_clock_stops_while_a_person_or_model_is_asked() {
    let sandbox = sandbox!();
    let request = json!({"messages": [{"role": "user", "content": {"type": "text", "text": "2+2"}}], "maxTokens": 5});
    let server = Mock::new().tool("t", json!({"ask": "sampling/createMessage", "params": request})).stdio(&sandbox);
    let (delegate, mut asks) = mpsc::channel(1);
    let abilities = Abilities { sampling: true, ..Abilities::default() };
    let options = HostOptions { abilities, delegate: Some(delegate), ..HostOptions::default() };
    let host = Host::start(vec![config(&sandbox, "s", server.entry_with(json!({"timeout": 1500})))], options);
    let person = async {
        let ask = asks.recv().await.unwrap();
        assert!(matches!(&ask.question, Question::Sample(request) if request.max_tokens == Some(5)));
        tokio::time::sleep(Duration::from_millis(1600)).await;
        ask.reply.send(Answer::Sampled { model: "m".into(), text: "4".into() }).unwrap();
    };
    let sampled: Value = serde_json::from_str(&tokio::join!(call(&host, "t"), person).0.unwrap()).unwrap();
    assert_eq!(sampled, json!({"role": "assistant", "content": {"type": "text", "text": "4"}, "model": "m"}));
}

#[tokio::test]
async fn a_question_is_withdrawn_when_its_call_is_dropped() {
    let sandbox = sandbox!();
    let server =
        Mock::new().tool("t", json!({"ask": "elicitation/create", "params": {"message": "?"}})).stdio(&sandbox);
    let (delegate, mut asks) = mpsc::channel(1);
    let abilities = Abilities { forms: true, ..Abilities::default() };
    let options = HostOptions { abilities, delegate: Some(delegate), ..HostOptions::default() };
    let host = Host::start(vec![config(&sandbox, "s", server.entry())], options);
    let mut ask = tokio::select! {
        result = call(&host, "t") => panic!("{result:?}"),
        ask = asks.recv() => ask.unwrap(),
    };
    tokio::time::timeout(Duration::from_secs(60), ask.reply.closed()).await.unwrap();
}

#[tokio::test]
async fn a_server_in_this_process_is_one_more_transport() {
    let ((to_server, mut requests), (replies, from_server)) = (mpsc::channel::<Value>(8), mpsc::channel(8));
    tokio::spawn(async move {
        while let Some(request) = requests.recv().await {
            let result = match request["method"].as_str().unwrap() {
                "tools/list" => json!({"tools": [{"name": "t"}]}),
                "tools/call" => json!({"content": [{"type": "text", "text": "here"}]}),
                "completion/complete" => json!({"completion": {"values": [request["params"]["argument"]["value"], 5]}}),
                _ => json!({}),
            };
            replies.send(json!({"jsonrpc": "2.0", "id": request["id"], "result": result})).await.unwrap();
        }
    });
    let launch = InProcess::new(to_server, from_server).into();
    let host = Host::start(vec![ServerConfig::new("s", "test", launch)], HostOptions::default());
    assert_eq!(call(&host, "t").await.unwrap(), "here");
    host.reconnect("s").await.unwrap();
    assert_eq!(host.complete("s", Completing::Prompt("p"), "city", "Os", &Default::default()).await.unwrap(), ["Os"]);
}

#[tokio::test]
async fn a_panic_while_a_server_starts_fails_that_server_and_hangs_nobody() {
    struct Trap;
    impl std::task::Wake for Trap {
        fn wake(self: Arc<Self>) {
            panic!("the first request wakes this, inside the server's task");
        }
    }
    let ((to_server, mut requests), (_replies, from_server)) = (mpsc::channel::<Value>(8), mpsc::channel(8));
    assert!(requests.poll_recv(&mut std::task::Context::from_waker(&Arc::new(Trap).into())).is_pending());
    let launch = InProcess::new(to_server, from_server).into();
    let host = Host::start(vec![ServerConfig::new("s", "test", launch)], HostOptions::default());
    until(&host, |status| matches!(status, Status::Failed(_))).await;
    host.settled().await;
    assert!(call(&host, "t").await.unwrap_err().to_string().contains("a bug in qwen"));
}
