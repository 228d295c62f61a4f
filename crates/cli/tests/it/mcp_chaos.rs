//! Calls over 20 servers that are killed, stalled and restarted at random.
//!
//! `QWEN_CHAOS_CALLS=10000` makes it a long run, and `QWEN_CHAOS_SEED` another one.
#![cfg(target_os = "linux")]

use std::collections::{BTreeMap, HashSet};
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use futures::StreamExt;
use qwen_mcp_host::{Content, Error, Host, HostOptions};
use qwen_testkit::mcp::{Mock, MockServer, program};
use qwen_testkit::{Output, Sandbox, eventually, is_running, sandbox};
use serde_json::json;

use crate::mcp_host::config;

const SERVERS: usize = 20;

struct Victim {
    server: MockServer,
    /// The process and origin of a remote one.
    remote: Option<(Child, String)>,
}

fn listen(sandbox: &Sandbox, server: &MockServer, port: &str) -> Option<(Child, String)> {
    let mut command = sandbox.program(program(sandbox));
    let mut child = command.arg(&server.spec).args(["--listen", port]).stdin(Stdio::piped()).spawn().unwrap();
    let Some(origin) = BufReader::new(child.stdout.take().unwrap()).lines().next() else {
        child.wait().unwrap();
        return None;
    };
    Some((child, origin.unwrap()))
}

impl Victim {
    fn kill(&mut self, sandbox: &Sandbox) {
        match &mut self.remote {
            Some((child, origin)) => {
                child.kill().unwrap();
                child.wait().unwrap();
                // Its port may be lent to some outgoing connection for a moment.
                let port = origin.rsplit(':').next().unwrap().to_owned();
                eventually("it listens again", || {
                    listen(sandbox, &self.server, &port).map(|new| *child = new.0).is_some()
                });
            }
            None => {
                let pid = self.server.pids().pop().filter(|pid| children().contains(pid));
                pid.map(|pid| sandbox.shell(&format!("kill -s KILL {pid}")));
            }
        }
    }
}

fn children() -> Vec<u32> {
    let lists = std::fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path().join("children"));
    let lists: String = lists.map(|list| std::fs::read_to_string(list).unwrap_or_default()).collect();
    lists.split_whitespace().map(|pid| pid.parse().unwrap()).collect()
}

fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

fn resident_kib() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status.split("RssAnon:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn each_call_has_one_outcome_and_nothing_runs_twice_or_leaks() {
    // Descriptors and memory can be counted only in a process that does nothing else.
    if std::env::var_os("QWEN_CHAOS_ALONE").is_none() {
        let mut alone = Command::new(std::env::current_exe().unwrap());
        alone.args(["mcp_chaos::", "--nocapture"]).env("QWEN_CHAOS_ALONE", "1").stdout(Stdio::piped());
        return print!("{}", Output::of(alone.spawn().unwrap()).ok().prints("1 passed").stdout);
    }
    let setting = |name, default| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
    runtime.block_on(run(setting("QWEN_CHAOS_CALLS", 600), setting("QWEN_CHAOS_SEED", 1)));
}

async fn run(calls: u64, seed: u64) {
    let (sandbox, mut random) = (sandbox!(), fastrand::Rng::with_seed(seed));
    let mock = Mock::new()
        .tool("write", json!({"sleep": 2}))
        .define(json!({"name": "read", "annotations": {"readOnlyHint": true}}))
        .tool("stall", json!({"silence": true}));
    let (mut victims, mut configs) = (Vec::new(), Vec::new());
    for index in 0..SERVERS {
        let is_modern = index % 3 != 2 && index % 2 == 0;
        let server = if is_modern { mock.clone().set("version", "2026-07-28") } else { mock.clone() }.stdio(&sandbox);
        let remote = (index % 3 != 0).then(|| listen(&sandbox, &server, "0").unwrap());
        let path = if index % 3 == 1 { "mcp" } else { "sse" };
        let mut entry =
            remote.as_ref().map_or(server.entry(), |(_, origin)| json!({"url": format!("{origin}/{path}")}));
        (entry["trust"], entry["timeout"], entry["discoveryTimeoutMs"]) = (true.into(), 1000.into(), 30_000.into());
        configs.push(config(&sandbox, &index.to_string(), entry));
        victims.push(Victim { server, remote });
    }
    let descriptors_before = descriptors();
    let host = Host::start(configs, HostOptions { state_dir: Some(sandbox.path("state")), ..HostOptions::default() });
    host.settled().await;

    let plan: Vec<_> = (0..calls).map(|n| (n, random.usize(..SERVERS), random.u8(..100))).collect();
    let call = |(n, server, luck): (u64, usize, u8)| {
        let (host, tool) = (host.clone(), if luck < 2 { "stall" } else { ["write", "read"][usize::from(luck % 2)] });
        tokio::spawn(async move { (n, host.call_tool(&server.to_string(), tool, json!({"n": n}), |_| {}).await) })
    };
    let mut outcomes = futures::stream::iter(plan).map(call).buffer_unordered(32);
    let (mut tally, mut succeeded, mut never_sent, mut resident_early) = (BTreeMap::new(), Vec::new(), Vec::new(), 0);
    for done in 0..calls {
        let (n, outcome) =
            tokio::time::timeout(Duration::from_secs(120), outcomes.next()).await.unwrap().unwrap().unwrap();
        let kind = match outcome {
            Ok(result) => {
                assert_eq!(result.content, [Content::Text(json!({"n": n}).to_string())]);
                succeeded.push(n);
                "succeeded"
            }
            Err(Error::Unavailable { .. }) => {
                never_sent.push(n);
                "unavailable"
            }
            Err(Error::OutcomeUnknown { .. }) => "outcome unknown",
            Err(Error::Timeout { .. }) => "timed out",
            Err(other) => panic!("{other}"),
        };
        *tally.entry(kind).or_insert(0) += 1;
        match (random.u8(..100), random.usize(..SERVERS)) {
            (..3, victim) => victims[victim].kill(&sandbox),
            (3, victim) => {
                let host = host.clone();
                tokio::spawn(async move { host.reconnect(&victim.to_string()).await });
            }
            _ => {}
        }
        resident_early = if done == calls / 3 { resident_kib() } else { resident_early };
    }
    let growth = resident_kib().saturating_sub(resident_early);
    println!("{tally:?}; memory grew by {growth} KiB after the first third");
    assert!(succeeded.len() as u64 > calls / 2 && tally.contains_key("timed out") && growth < 4 << 10);

    let mut ran = HashSet::new();
    for call in victims.iter().flat_map(|victim| victim.server.calls()).filter(|call| call["name"] != "read") {
        assert!(ran.insert(call["arguments"]["n"].as_u64().unwrap()), "{call} ran twice");
    }
    assert!(!never_sent.iter().any(|n| ran.contains(n)), "a call that was said not to have run did run");
    for index in 0..SERVERS {
        let name = index.to_string();
        let mut attempts =
            futures::stream::repeat(()).take(10).then(|()| host.call_tool(&name, "read", json!({}), |_| {})).boxed();
        assert!(attempts.by_ref().any(async |outcome| outcome.is_ok()).await, "server {name} did not recover");
    }
    host.shutdown().await;
    drop(outcomes);
    drop(host);
    let locals: Vec<_> =
        victims.iter().filter(|victim| victim.remote.is_none()).flat_map(|victim| victim.server.pids()).collect();
    eventually("no server is left", || !locals.iter().any(|&pid| children().contains(&pid) && is_running(pid)));
    let remotes = victims.iter().filter(|victim| victim.remote.is_some()).count();
    // What stays is the watchdog, and the pipe to it.
    eventually("no child is left unreaped", || children().len() == remotes + 1);
    eventually("no descriptor is left", || descriptors() <= descriptors_before + 1);
}
