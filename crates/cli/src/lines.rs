//! The lines that a program sends us on stdin.

use std::io::{BufRead, Read};

use tokio::sync::mpsc;

const MAX_LINE_BYTES: u64 = 64 << 20;

/// Each line that is not blank, or why it was skipped. The channel closes when stdin does.
pub fn of_stdin() -> mpsc::Receiver<Result<String, &'static str>> {
    let (sender, lines) = mpsc::channel(16);
    std::thread::spawn(move || {
        let mut stdin = std::io::stdin().lock();
        loop {
            let mut bytes = Vec::new();
            let line = match (&mut stdin).take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut bytes) {
                Ok(0) | Err(_) => return,
                Ok(size) if size as u64 > MAX_LINE_BYTES && !bytes.ends_with(b"\n") => {
                    stdin.skip_until(b'\n').ok();
                    Err("the line is longer than 64 MiB")
                }
                Ok(_) if bytes.trim_ascii().is_empty() => continue,
                Ok(_) => Ok(qwen_platform::text::without_lone_surrogates(&qwen_platform::text::decode(
                    bytes.trim_ascii_end(),
                ))),
            };
            if sender.blocking_send(line).is_err() {
                return;
            }
        }
    });
    lines
}
