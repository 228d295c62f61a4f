//! Lists the tools of a server, and calls one if asked to.
//!
//! ```sh
//! cargo run --example tools -- '{"command": "npx", "args": ["-y", "@modelcontextprotocol/server-everything"]}' \
//!     get-sum '{"a": 17, "b": 25}'
//! ```

use qwen_mcp_host::{Env, Host, HostOptions, Launch, ServerConfig, ServerEntry};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut args = std::env::args().skip(1);
    let entry = args.next().ok_or("usage: tools ENTRY [TOOL [ARGUMENTS]]")?;
    let (entry, notes) = ServerEntry::parse(&serde_json::from_str(&entry)?)?;
    let launch = Launch { notes, ..Launch::new(entry, Env::of_process(), std::env::current_dir()?) };
    let host = Host::start(vec![ServerConfig::new("example", "command line", launch)], HostOptions::default());

    let server = host.connect("example").await.map_err(|error| error.to_string())?;
    for tool in server.tools.iter() {
        println!("{}", tool.name);
    }
    if let Some(tool) = args.next() {
        let arguments = serde_json::from_str(args.next().as_deref().unwrap_or("{}"))?;
        let result = host.call_tool("example", &tool, arguments, |progress| eprintln!("{progress:?}")).await;
        println!("{:#}", result.map_err(|error| error.to_string())?.into_json());
    }
    host.shutdown().await;
    Ok(())
}
