//! `web_fetch`.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use encoding_rs::Encoding;
use qwen_platform::http::{Http, explain, web_url};
use qwen_platform::text::summary;
use reqwest::Response;
use reqwest::header::{ACCEPT, CONTENT_ENCODING, CONTENT_TYPE, LOCATION};
use serde::Deserialize;
use serde_json::{Value, json};
use url::Url;

use crate::{Access, Builtin, Output, Prepared, ToolKind, Workspace, blocking, field, object, parse, read};

const MAX_BYTES: usize = 10 << 20;
const MAX_REDIRECTS: usize = 10;
/// Laying out a row can take 20 KB, so a page with more has each cell on a line of its own.
const MAX_TABLE_ROWS: usize = 5000;
const TIME_LIMIT: Duration = Duration::from_secs(60);

pub const FETCH: Builtin = Builtin {
    name: "web_fetch",
    kind: ToolKind::Fetch,
    description: "Get a web page as text.",
    schema: || {
        let properties = json!({
            "url": field("string", ""),
            "prompt": field("string", "What you are looking for"),
            "format": {"type": "string", "enum": ["auto", "markdown", "html", "text"]},
        });
        object(&["url"], properties)
    },
    prepare,
};

#[derive(Deserialize)]
struct Arguments {
    url: String,
    format: Option<String>,
}

fn prepare(workspace: &Arc<Workspace>, arguments: Value) -> Result<Prepared, String> {
    let Arguments { url, format } = parse(arguments)?;
    let url = web_url(url.trim()).ok_or("The url must be whole, and start with http:// or https://.")?;
    // In `https://trusted.example@other.example`, a person would read the wrong host.
    if !url.username().is_empty() || url.password().is_some() {
        return Err("The url must not hold a user name or password.".into());
    }
    let (http, keep_html) = (workspace.http.clone(), format.as_deref() == Some("html"));
    Ok(Prepared::new(Access::Fetch(url.clone()), url.clone().as_str(), async move |_| {
        let fetched = tokio::time::timeout(TIME_LIMIT, fetch(&http, url, keep_html)).await;
        fetched.map_err(|_| format!("The page did not arrive within {TIME_LIMIT:?}."))?
    }))
}

async fn fetch(http: &Http, mut url: Url, keep_html: bool) -> Result<Output, String> {
    let accept = if keep_html { "text/html, */*;q=0.5" } else { "text/markdown, text/html;q=0.9, */*;q=0.5" };
    for _ in 0..=MAX_REDIRECTS {
        let client = http.client(&url).await.map_err(|error| error.to_string())?;
        let sent = client.get(url.clone()).header(ACCEPT, accept).send().await;
        let response = sent.map_err(|error| format!("Cannot fetch {url}: {}.", explain(&error)))?;
        let location = response.headers().get(LOCATION).filter(|_| response.status().is_redirection());
        let Some(next) = location.and_then(|to| response.url().join(&String::from_utf8_lossy(to.as_bytes())).ok())
        else {
            return read_page(response, keep_html).await;
        };
        let upgrades =
            next.scheme() == "https" && next.host() == url.host() && next.port().is_none() && url.port().is_none();
        if next.origin() != url.origin() && !upgrades {
            return Ok(Output::text(format!("{url} redirects to another site: {next}\nFetch that if you want it.")));
        }
        url = next;
    }
    Err(format!("{url} redirects more than {MAX_REDIRECTS} times."))
}

async fn read_page(mut response: Response, keep_html: bool) -> Result<Output, String> {
    let (url, status) = (response.url().clone(), response.status());
    let kind =
        response.headers().get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default().to_lowercase();
    // Some stores send this unasked.
    let is_gzip = response.headers().get(CONTENT_ENCODING).is_some_and(|encoding| encoding == "gzip");
    let mut body = Vec::new();
    while body.len() <= MAX_BYTES
        && let Some(chunk) = response.chunk().await.map_err(|error| format!("{url} broke off: {}.", explain(&error)))?
    {
        body.extend_from_slice(&chunk);
    }
    blocking(move || {
        if is_gzip {
            let packed = std::mem::take(&mut body);
            let unpacked =
                flate2::read::MultiGzDecoder::new(&packed[..]).take(MAX_BYTES as u64 + 1).read_to_end(&mut body);
            unpacked.map_err(|error| format!("Cannot unpack {url}: {error}."))?;
        }
        let is_cut = body.len() > MAX_BYTES;
        let mime = kind.split(';').next().unwrap_or_default().trim();
        if status.is_success() && (read::is_binary(&body) || mime == "application/pdf") {
            if is_cut {
                return Err(format!("{url} is larger than the limit of 10 MiB. Download it with a shell command."));
            }
            return read::attachment(url.as_str(), mime, &body).map(Output::parts);
        }
        let head = String::from_utf8_lossy(&body[..body.len().min(1024)]).to_lowercase();
        let declared = charset(&kind).or_else(|| charset(&head).filter(|_| mime.contains("html")));
        let mut text = declared.unwrap_or(encoding_rs::UTF_8).decode(&body).0.into_owned();
        if mime.contains("html") && !keep_html {
            text = text_of(&text)
                .map_err(|error| format!("Cannot turn the page into text: {error}. Set format to html."))?;
        }
        if !status.is_success() {
            return Err(format!("{url} answered HTTP {status}. {}", summary(&text, 1000)));
        }
        Ok(Output::text(if is_cut { text + "\n[The page is cut at 10 MiB.]" } else { text }))
    })
    .await
}

fn text_of(html: &str) -> Result<String, html2text::Error> {
    let config = html2text::config::plain().no_link_wrapping().allow_width_overflow();
    // Tables with no heading cell are mostly layout, and read best as running text.
    if !html.contains("</th>") || html.matches("<tr").count() > MAX_TABLE_ROWS {
        return config.raw_mode(true).string_from_read(html.as_bytes(), 2000);
    }
    let text = config.min_wrap_width(40).string_from_read(html.as_bytes(), 2000)?;
    // Rules and padding would only cost tokens.
    let is_rule = |line: &&str| line.contains('─') && line.chars().all(|c| "─┬┼┴│ ".contains(c));
    let row = |line: &str| line.split('│').map(str::trim_end).collect::<Vec<_>>().join("│") + "\n";
    Ok(text.lines().filter(|line| !is_rule(line)).map(row).collect())
}

/// From a `Content-Type` header or a `<meta>` tag.
fn charset(text: &str) -> Option<&'static Encoding> {
    let label = text.split_once("charset=")?.1.split(['"', '\'', ';', ' ', '/', '>']).find(|part| !part.is_empty())?;
    Encoding::for_label(label.as_bytes())
}
