//! Our side of the line to the editor.

use std::io;
use std::path::Path;
use std::sync::Arc;

use agent_client_protocol::v1::ConnectionTo;
use agent_client_protocol::v1::schema::{FileSystemCapabilities, ReadTextFileRequest, WriteTextFileRequest};
use agent_client_protocol::{Agent, Client, ConnectTo, Error, Lines, UntypedMessage};
use futures::FutureExt;
use futures::future::BoxFuture;
use qwen_core::builtin::EditorFiles;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::sync::Semaphore;

const MAX_UNWRITTEN_UPDATES: usize = 256;

/// The crate queues without bound, so this makes updates wait for a slow editor.
#[derive(Clone)]
pub struct Backlog(Arc<Semaphore>);

impl Backlog {
    /// Whether the editor has closed our stdout.
    pub fn is_broken(&self) -> bool {
        self.0.is_closed()
    }

    async fn write(&self, stdout: &mut tokio::io::BufWriter<tokio::io::Stdout>, line: String) -> io::Result<()> {
        stdout.write_all((line + "\n").as_bytes()).await?;
        if self.0.available_permits() < MAX_UNWRITTEN_UPDATES {
            self.0.add_permits(1);
        }
        // With more updates on their way, the last of them flushes.
        if self.0.available_permits() == MAX_UNWRITTEN_UPDATES { stdout.flush().await } else { Ok(()) }
    }
}

pub fn stdio() -> (impl ConnectTo<Agent>, Backlog) {
    let backlog = Backlog(Arc::new(Semaphore::new(MAX_UNWRITTEN_UPDATES)));
    let mut lines = crate::lines::of_stdin();
    // The reason for skipping a line is no JSON either, so it gets the error reply.
    let incoming = futures::stream::poll_fn(move |context| {
        lines.poll_recv(context).map(|line| line.map(|line| Ok(line.unwrap_or_else(Into::into))))
    });
    let state = (tokio::io::BufWriter::new(tokio::io::stdout()), backlog.clone());
    let outgoing = futures::sink::unfold(state, async |(mut stdout, backlog), line| {
        backlog.write(&mut stdout, line).await.inspect_err(|_| backlog.0.close())?;
        Ok((stdout, backlog))
    });
    (Lines::new(Box::pin(outgoing), incoming), backlog)
}

/// The editor, as one session sees it.
pub struct Editor {
    connection: ConnectionTo<Client>,
    session: String,
    backlog: Backlog,
    files: FileSystemCapabilities,
}

impl Editor {
    pub fn new(
        connection: ConnectionTo<Client>,
        session: String,
        backlog: Backlog,
        files: FileSystemCapabilities,
    ) -> Arc<Self> {
        Arc::new(Self { connection, session, backlog, files })
    }

    pub async fn update(&self, update: Value) -> Result<(), Error> {
        self.backlog.0.acquire().await.map_err(super::failed)?.forget();
        self.connection.send_notification(UntypedMessage::new(
            "session/update",
            json!({"sessionId": self.session, "update": update}),
        )?)
    }

    pub async fn request(&self, method: &str, mut params: Value) -> Result<Value, Error> {
        params["sessionId"] = self.session.clone().into();
        self.connection.send_request(UntypedMessage::new(method, params)?).block_task().await
    }
}

impl EditorFiles for Editor {
    fn read<'a>(&'a self, path: &'a Path) -> BoxFuture<'a, Option<String>> {
        async move {
            let request = self.files.read_text_file.then(|| ReadTextFileRequest::new(self.session.clone(), path))?;
            Some(self.connection.send_request(request).block_task().await.ok()?.content)
        }
        .boxed()
    }

    fn write<'a>(&'a self, path: &'a Path, text: &'a str) -> BoxFuture<'a, Option<Result<(), String>>> {
        async move {
            let request =
                self.files.write_text_file.then(|| WriteTextFileRequest::new(self.session.clone(), path, text))?;
            Some(self.connection.send_request(request).block_task().await.map(drop).map_err(|error| error.message))
        }
        .boxed()
    }
}
