//! `moorage backup` and `moorage restore`

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use futures::StreamExt;
use reqwest::Method;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::io::StreamReader;

use super::client::{Client, Remote};
use super::{Places, output, serve};
use crate::backup::{self, Incomplete, Reader, Summary};

#[derive(clap::Args)]
#[command(after_help = "The backup has every conversation and the gateway's own keys. It needs the admin key.")]
pub struct Backup {
    /// A file that does not exist yet, or - for stdout
    file: PathBuf,
    #[command(flatten)]
    remote: Remote,
}

#[derive(clap::Args)]
#[command(after_help = "Run it as the gateway's user, with the gateway's --config and a --data-dir that has no data.")]
pub struct Restore {
    /// A backup, or - for stdin
    file: PathBuf,
}

pub async fn backup(args: Backup, places: &Places) -> anyhow::Result<ExitCode> {
    let (client, path) = (args.remote.client(places)?, &args.file);
    if path == Path::new("-") {
        ensure!(!args.remote.json, "stdout cannot have both the backup and --json");
        ensure!(!io::stdout().is_terminal(), "a backup is not for a terminal; name a file, or pipe it into a program");
        return Ok(report(&download(&client, tokio::io::stdout()).await?, "Backed up", "stdout".as_ref()));
    }
    ensure!(path.symlink_metadata().is_err(), "{} exists; name another file", path.display());
    let unwritable = || format!("cannot write {}", path.display());
    let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let interrupt = interrupt()?;
    // A temporary file has mode 0600, and is removed unless it is given its name.
    let draft = tempfile::Builder::new().prefix(".moorage-backup-").tempfile_in(directory).with_context(unwritable)?;
    let summary = tokio::select! {
        summary = download(&client, tokio::fs::File::from_std(draft.as_file().try_clone()?)) => summary?,
        () = interrupt => bail!("the backup was interrupted"),
    };
    draft.as_file().sync_all().with_context(unwritable)?;
    draft.persist_noclobber(path).map_err(|failed| failed.error).with_context(unwritable)?;
    std::fs::File::open(directory).and_then(|directory| directory.sync_all()).with_context(unwritable)?;
    if args.remote.json {
        output::json(&serde_json::json!({"sessions": summary.sessions, "incomplete": summary.incomplete}))?;
    }
    Ok(report(&summary, "Backed up", path))
}

/// Writes the backup out, and checks on the way that it is whole.
async fn download(client: &Client, mut out: impl AsyncWrite + Unpin) -> anyhow::Result<Summary> {
    let mut chunks = client.send(client.request(Method::GET, "/backup")).await?.bytes_stream();
    let out_in_stream = &mut out;
    let written = async_stream::stream! {
        while let Some(chunk) = chunks.next().await {
            yield match chunk {
                Ok(chunk) => out_in_stream.write_all(&chunk).await.map(|()| chunk),
                Err(error) => Err(io::Error::other(error)),
            };
        }
    };
    let summary = Reader::open(StreamReader::new(Box::pin(written))).await?.finish().await?;
    out.flush().await?;
    Ok(summary)
}

pub async fn restore(args: Restore, places: &Places) -> anyhow::Result<ExitCode> {
    let input: Pin<Box<dyn AsyncRead>> = if args.file == Path::new("-") {
        ensure!(!io::stdin().is_terminal(), "stdin is a terminal; name the backup's file, or pipe it in");
        Box::pin(tokio::io::stdin())
    } else {
        let file = tokio::fs::File::open(&args.file).await;
        Box::pin(file.with_context(|| format!("cannot read {}", args.file.display()))?)
    };
    let (config, data_dir) = (places.config_without_providers()?, places.data_dir()?);
    ensure!(
        config.database.is_none(),
        "a backup is restored into a data directory; do that without `database`, and then run `moorage migrate`"
    );
    let _lock = serve::lock(&data_dir)?;
    Ok(report(&backup::restore(input, &config, &data_dir, interrupt()?).await?, "Restored", &data_dir))
}

fn interrupt() -> io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    })
}

fn report(summary: &Summary, done: &str, place: &Path) -> ExitCode {
    let plural = if summary.sessions == 1 { "" } else { "s" };
    output::note(&format!("{done} {} session{plural} to {}.", summary.sessions, place.display()));
    for Incomplete { session, cause } in &summary.incomplete {
        output::note(&format!("error: {session} has only the files of its last checkpoint, if it has one: {cause}"));
    }
    if summary.incomplete.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
