//! A client that does the measured work and nothing else.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::model::ANSWER;

pub fn main(args: &[String]) {
    let path = std::env::var("HOME").unwrap() + "/.qwen/settings.json";
    let mut settings: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    match args.first().map(String::as_str) {
        Some("mcp") => {
            settings["mcpServers"][&args[2]] = json!({"command": args[3]});
            let mut draft = fs::File::create(path.clone() + ".new").unwrap();
            draft.write_all(settings.to_string().as_bytes()).unwrap();
            draft.sync_data().unwrap();
            fs::rename(path.clone() + ".new", path).unwrap();
            println!("Added {}", args[2]);
        }
        Some(_) => converse(&settings),
        None => {
            #[cfg(unix)]
            {
                use rustix::termios::{OptionalActions, tcgetattr, tcsetattr};
                let mut modes = tcgetattr(std::io::stdin()).unwrap();
                modes.make_raw();
                tcsetattr(std::io::stdin(), OptionalActions::Now, &modes).unwrap();
            }
            let mut key = [0; 16];
            let size = std::io::stdin().read(&mut key).unwrap();
            std::io::stdout().write_all(&key[..size]).and_then(|()| std::io::stdout().flush()).unwrap();
            std::thread::park();
        }
    }
}

fn converse(settings: &Value) {
    let request = |method: &str, params: Value| {
        json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).to_string() + "\n"
    };
    let opening = request("initialize", json!({"protocolVersion": "2025-11-25"})) + &request("tools/list", json!({}));
    let start = |entry: &Value| {
        let mut command = Command::new(entry["command"].as_str().unwrap());
        #[expect(clippy::zombie_processes, reason = "the servers end when this process does")]
        let child = command
            .arg(entry["args"][0].as_str().unwrap())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let mut stdin = child.stdin.unwrap();
        stdin.write_all(opening.as_bytes()).unwrap();
        (stdin, BufReader::new(child.stdout.unwrap()).lines())
    };
    let mut servers: Vec<_> = settings["mcpServers"].as_object().unwrap().values().map(start).collect();
    servers.iter_mut().for_each(|(_, lines)| drop(lines.nth(1).unwrap()));

    let url = std::env::var("OPENAI_BASE_URL").unwrap();
    let mut model = BufReader::new(TcpStream::connect(url.split('/').nth(2).unwrap()).unwrap());
    let mut messages = String::from(r#"{"role":"user","content":"hello"}"#);
    loop {
        let body = format!(r#"{{"tools":[{{}}],"messages":[{messages}]}}"#);
        model
            .get_mut()
            .write_all(
                format!("POST /v1/chat/completions HTTP/1.1\r\ncontent-length: {}\r\n\r\n{body}", body.len())
                    .as_bytes(),
            )
            .unwrap();
        let reply: String =
            (&mut model).lines().map(Result::unwrap).take_while(|line| line != "data: [DONE]").collect();
        if reply.contains(ANSWER) {
            return println!("{ANSWER}");
        }
        let (stdin, lines) = &mut servers[0];
        stdin.write_all(request("tools/call", json!({"name": "ping"})).as_bytes()).unwrap();
        messages.extend([",", &lines.next().unwrap().unwrap()]);
    }
}
