//! `moorage list`

use std::process::ExitCode;

use moorage_protocol::exit::Exit;

use super::client::Remote;
use super::filter::Filter;
use super::{Places, output};
use crate::api::sessions::{Health, LastTurn, SessionView};
use crate::id::SessionId;
use crate::store::now;

const HEAD: [&str; 11] =
    ["NAME", "PROFILE", "MODEL", "STATE", "HEALTH", "LAST TURN", "UPTIME", "TOKENS", "COST", "WORKSPACE", "TITLE"];
const MAX_TITLE_CHARS: usize = 40;

#[derive(clap::Args)]
#[command(after_help = "Health is `healthy`, `stale` (busy, but silent for long) or `exited`, with the cause. \
                        `moorage logs` has the whole error of a failed turn.\n\nExample:\n  \
                        moorage wait $(moorage list --quiet --outcome running)")]
pub struct Args {
    /// Print only the names, or the ids if the sessions belong to several API keys
    #[arg(long, short, conflicts_with = "json")]
    quiet: bool,
    #[command(flatten)]
    remote: Remote,
    #[command(flatten)]
    filter: Filter,
}

pub async fn run(args: Args, places: &Places) -> anyhow::Result<ExitCode> {
    let sessions = args.filter.sessions(&args.remote.client(places)?).await?;
    // Each key has names of its own, so with several a name no longer says which session is meant.
    let has_one_key = sessions.iter().all(|session| session.key == sessions[0].key);
    if args.remote.json {
        output::json_list(sessions)?;
    } else if args.quiet {
        let name = |session: &SessionView| if has_one_key { output::label(session) } else { session.id.to_string() };
        sessions.iter().try_for_each(|session| output::line(&name(session)))?;
    } else if has_one_key {
        output::table(
            HEAD,
            below_coordinators(&sessions, None).into_iter().map(|(session, depth)| row(session, depth)),
        )?;
    } else {
        let wide = |(session, depth): (&SessionView, usize)| {
            widen(row(session, depth), [session.key.clone(), session.id.to_string()])
        };
        output::table(widen(HEAD, ["KEY", "ID"]), below_coordinators(&sessions, None).into_iter().map(wide))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn widen<T: Default>(cells: [T; 11], more: [T; 2]) -> [T; 13] {
    let mut all = cells.into_iter().chain(more);
    std::array::from_fn(|_| all.next().unwrap_or_default())
}

/// The sessions below `coordinator`, each with its depth and followed by its own delegates.
fn below_coordinators<'a>(all: &'a [SessionView], coordinator: Option<&SessionId>) -> Vec<(&'a SessionView, usize)> {
    let is_listed = |id: &&SessionId| all.iter().any(|session| session.id == **id);
    let mut rows = Vec::new();
    for session in all.iter().filter(|session| session.coordinator_id.as_ref().filter(is_listed) == coordinator) {
        rows.push((session, 0));
        if !session.subagents.is_empty() {
            rows.extend(
                below_coordinators(all, Some(&session.id)).into_iter().map(|(below, depth)| (below, depth + 1)),
            );
        }
    }
    rows
}

fn row(session: &SessionView, depth: usize) -> [String; 11] {
    let health = match (session.health, &session.exit) {
        (Health::Exited, Some(Exit { signal: Some(signal), .. })) => format!("exited (signal {signal})"),
        (Health::Exited, Some(Exit { code: Some(code), .. })) => format!("exited (code {code})"),
        (Health::Exited, Some(Exit { reason, .. })) => format!("exited ({reason:.40})"),
        (health, _) => output::word(health),
    };
    [
        "  ".repeat(depth) + &output::label(session),
        session.profile.clone(),
        session.model.clone().unwrap_or_else(|| "-".into()),
        output::word(session.state) + if session.frozen { " (frozen)" } else { "" },
        health,
        last_turn(session),
        session.started_at.map_or_else(|| "-".into(), |since| uptime((now() / 1000 - since).max(0))),
        session.usage.total().to_string(),
        cost(session),
        workspace(session),
        session.title.as_ref().map_or_else(|| "-".into(), |title| shortened(title)),
    ]
}

fn last_turn(session: &SessionView) -> String {
    match &session.last_turn {
        _ if session.needs_approval => "needs approval".into(),
        Some(LastTurn { error: Some(failure), .. }) => format!("failed ({})", output::word(failure.code)),
        Some(turn) => output::word(turn.status),
        None => "-".into(),
    }
}

/// The host's directory, or the first repository.
fn workspace(session: &SessionView) -> String {
    let Some(repo) = session.repos.first() else { return session.workspace.clone().unwrap_or_else(|| "-".into()) };
    let url = repo.url.as_ref().map_or_else(|| "local checkout".into(), ToString::to_string);
    let name = url.split_once("://").map_or(url.as_str(), |(_, rest)| rest).trim_end_matches(".git");
    let reference = repo.reference.as_ref().map(|reference| format!("#{reference}")).unwrap_or_default();
    let others = if session.repos.len() > 1 { format!(" +{}", session.repos.len() - 1) } else { String::new() };
    format!("{name}{reference}{others}")
}

fn shortened(title: &str) -> String {
    format!("{title:.MAX_TITLE_CHARS$}{}", if title.chars().count() > MAX_TITLE_CHARS { "…" } else { "" })
}

/// Under a cap, what counts is the spending of all the sessions that share it.
fn cost(session: &SessionView) -> String {
    match session.budget.cap {
        Some(cap) if session.budget.spent == session.cost => format!("{} of {cap}", session.cost),
        Some(cap) => format!("{} (shared: {} of {cap})", session.cost, session.budget.spent),
        None => session.cost.to_string(),
    }
}

fn uptime(seconds: i64) -> String {
    match seconds {
        ..60 => format!("{seconds}s"),
        60..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        3600..86_400 => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
        _ => format!("{}d{:02}h", seconds / 86_400, seconds / 3600 % 24),
    }
}
