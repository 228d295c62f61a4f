//! Headers that a command prints: the entry's `headersCommand`, or `gcloud` for Google's tokens.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use qwen_platform::process::{self, Group};
use qwen_platform::text;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::config::header_secrets;
use crate::context::Context;
use crate::{AuthProvider, Failure, ServerEntry};

const TIME_LIMIT: Duration = Duration::from_secs(60);
const MAX_OUTPUT: u64 = 1 << 20;

pub fn exists(entry: &ServerEntry) -> bool {
    entry.headers_command.is_some() || gcloud_arguments(entry).is_some()
}

pub async fn headers(context: &Context) -> Result<BTreeMap<String, String>, Failure> {
    let launch = &context.launch;
    let mut headers = BTreeMap::new();
    if let Some(arguments) = gcloud_arguments(&launch.entry) {
        let mut command = process::command("gcloud", &launch.full_env(), &launch.cwd).map_err(|_| {
            Failure::new("`authProviderType` needs `gcloud`, which is not on PATH").hint("install the Google Cloud CLI")
        })?;
        command.args(arguments);
        let token = run("`gcloud`", Ok(command), context).await?;
        headers.insert("Authorization".into(), format!("Bearer {}", token.trim()));
    }
    if let Some(line) = &launch.entry.headers_command {
        let output =
            run("its `headersCommand`", process::shell(line, &launch.full_env(), &launch.cwd), context).await?;
        headers.extend(parse(&output).ok_or_else(|| {
            let failure = Failure::new("its `headersCommand` printed no headers");
            failure.hint("it must print a JSON object of strings, or lines such as `Authorization: Bearer ...`")
        })?);
    }
    for (secret, stand_in) in header_secrets(&headers) {
        if text::looks_secret(stand_in.trim_matches(['[', ']'])) {
            context.hide_token(secret, &stand_in);
        } else {
            context.log.hide(|secrets| secrets.add(secret, &stand_in));
        }
    }
    Ok(headers)
}

fn gcloud_arguments(entry: &ServerEntry) -> Option<Vec<String>> {
    let mut arguments = vec!["auth".to_owned()];
    match entry.auth_provider_type? {
        AuthProvider::DynamicDiscovery => return None,
        AuthProvider::GoogleCredentials => {
            arguments.extend(["application-default".into(), "print-access-token".into()]);
            arguments
                .extend((!entry.oauth.scopes.is_empty()).then(|| format!("--scopes={}", entry.oauth.scopes.join(","))));
        }
        AuthProvider::ServiceAccountImpersonation => arguments.extend([
            "print-identity-token".into(),
            format!("--impersonate-service-account={}", entry.target_service_account.as_ref()?),
            format!("--audiences={}", entry.target_audience.as_ref()?),
            "--include-email".into(),
        ]),
    }
    Some(arguments)
}

fn parse(output: &str) -> Option<BTreeMap<String, String>> {
    if output.trim_start().starts_with('{') {
        return serde_json::from_str(output).ok();
    }
    let header = |line: &str| {
        let (name, value) = line.split_once(": ")?;
        Some((name.parse::<reqwest::header::HeaderName>().ok()?.to_string(), value.trim().to_owned()))
    };
    let headers: BTreeMap<_, _> =
        output.lines().filter(|line| !line.trim().is_empty()).map(header).collect::<Option<_>>()?;
    Some(headers).filter(|headers| !headers.is_empty())
}

async fn run(what: &str, command: io::Result<tokio::process::Command>, context: &Context) -> Result<String, Failure> {
    async fn read(stream: Option<impl AsyncRead + Unpin>) -> String {
        let mut bytes = Vec::new();
        if let Some(stream) = stream {
            stream.take(MAX_OUTPUT).read_to_end(&mut bytes).await.ok();
        }
        text::decode(&bytes).into_owned()
    }
    let _paused = context.paused.enter();
    let mut group =
        command.and_then(Group::spawn).map_err(|error| Failure::new(format!("{what} cannot be run: {error}")))?;
    group.stdin = None;
    let (stdout, stderr) = (group.stdout.take(), group.stderr.take());
    let finished = async { tokio::join!(read(stdout), read(stderr), group.wait()) };
    let late = |_| Failure::new(format!("{what} did not finish within {} s", TIME_LIMIT.as_secs()));
    match tokio::time::timeout(TIME_LIMIT, finished).await.map_err(late)? {
        (output, ..) if output.len() as u64 >= MAX_OUTPUT => {
            Err(Failure::new(format!("{what} printed more than the limit of {} MiB", MAX_OUTPUT >> 20)))
        }
        (output, _, Ok(status)) if status.success() => Ok(output),
        (_, errors, status) => {
            let status = status.map_or_else(|error| error.to_string(), |status| status.to_string());
            let stderr = errors.lines().take(20).map(|line| context.log.excerpt(line)).collect();
            Err(Failure { stderr, ..Failure::new(format!("{what} failed ({status})")) })
        }
    }
}
