//! A scripted MCP server. Given a URL in place of a script, it is a browser that follows redirects.

fn main() {
    match std::env::args().nth(1).filter(|first| first.starts_with("http://")) {
        Some(url) => println!("{}", qwen_testkit::mcp::follow_redirects(&url, 10)),
        None => qwen_testkit::mcp::main(),
    }
}
