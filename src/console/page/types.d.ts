// The gateway's JSON, as far as the page reads it, and the page's own models. Only the type checker reads this file.

type List<T> = { data: T[]; has_more: boolean; next?: string | null };
type Failure = { code: string; message: string };
type Usage = { input_tokens: number; output_tokens: number };
type TurnStatus = "running" | "completed" | "interrupted" | "failed";
type Tone = "good" | "busy" | "warn" | "bad" | "off";

type Session = {
  id: string;
  name: string | null;
  title: string | null;
  profile: string;
  model: string | null;
  key: string;
  state: "starting" | "idle" | "busy" | "waiting" | "stopped";
  frozen: boolean;
  health: "healthy" | "stale" | "exited";
  exit: { reason: string } | null;
  stopped_by: string | null;
  needs_approval: boolean;
  last_turn: { id: string; number: number; status: TurnStatus; error: Failure | null } | null;
  head_turn_id: string | null;
  parent_id: string | null;
  fork_turn: number | null;
  forks: number;
  coordinator_id: string | null;
  subagents: { id: string; name: string | null }[];
  created_at: number;
  last_used_at: number;
  turns: number;
  events: number;
  waiting_messages: number;
  usage: Usage;
  cost: number;
  budget: { cap: number | null; spent: number };
  workspace: string | null;
  repos: { url?: string | null }[];
  branch: string | null;
  issue: string | null;
};

type SessionChange = { type: "reset" } | { type: "session"; session: Session } | { type: "deleted"; id: string };
type SessionMessage = { id: string; status: string; text: string | null };

type Part =
  | { type: "text"; text: string }
  | { type: "image" | "file"; name?: string; media_type: string; data: string }
  | { type: "reference"; name?: string; source: string; is_image: boolean };

type TurnRecord = {
  id: string;
  number: number;
  parent_id: string | null;
  status: TurnStatus;
  acted?: boolean;
  first_event: number | null;
  input: { role: string; parts?: Part[] }[];
  changes: { files: number; additions: number; deletions: number } | null;
};

type Outcome = {
  stop_reason: string;
  error?: Failure;
  calls?: { name: string; arguments: string }[];
  usage: Usage;
  duration_ms: number;
};

type Decision = { id: string; allow: boolean; reason: string | null; by: string | null };

type SessionEvent = { number: number; turn_id: string | null; turn: number | null; created_at: number } & (
  | { type: "user"; text: string; message_id?: string }
  | { type: "text"; text: string }
  | { type: "reasoning"; text: string }
  | { type: "retract"; bytes: number }
  | { type: "retry"; reason: string; wait_ms: number }
  | { type: "tool_call"; id: string; name: string; input: unknown }
  | { type: "tool_result"; id: string; text: string; is_error: boolean }
  | { type: "approval"; id: string; call_id?: string | null; name: string; input: unknown }
  | ({ type: "decision" } & Decision)
  | { type: "system"; subtype: string; text: string }
  | { type: "agent_exit"; reason: string }
  | { type: "connection"; host: string; port: number; allowed: boolean; reason: string | null }
  | { type: "delegation"; action: string; delegates: string[] }
  | { type: "budget"; percent: number; cap: number }
  | ({ type: "result" } & Outcome)
);

type Profile = {
  name: string;
  agent: string;
  model: string | null;
  deny_tools: string[];
  read_only_workspace: boolean;
  default: boolean;
  unavailable: string | null;
};

type Key = {
  id: string;
  name: string;
  admin: boolean;
  key?: string;
  revoked_at: number | null;
  profiles: string[] | null;
  remotes: string[] | null;
  workspace_roots: string[] | null;
  author: string | null;
  max_sessions: number | null;
  requests_per_minute: number | null;
  tokens_per_day: number | null;
  budget: { day?: number | null; month?: number | null };
  usage: { cost_today: number; cost_this_month: number };
};

type UsageSums = Usage & { cost: number; model_calls: number; unpriced_calls: number };
type UsageRow = UsageSums & { day: string | null; key: string | null; model: string | null };
type FileEntry = { name: string; type: string; size: number; modified_at: number };
type Pushed = { url: string; branch: string; commit: string; pull_request: { number: number; url: string } | null };

/** `key` is the number of the event that began the item. */
type Said = { kind: "user" | "text" | "reasoning"; key: number; text: string; isSteering?: boolean };
type Note = { kind: "note"; key: number; tone: Tone; title: string; text: string; delegates?: string[] };
type Call = {
  kind: "call";
  key: number;
  name: string;
  input: unknown;
  id?: string;
  approval?: string;
  decision?: Decision;
  result?: { text: string; is_error: boolean };
};
type Item = Said | Note | Call;

/** A turn, or with no `id` the events between two turns. */
type Turn = {
  key: string;
  id: string | null;
  number: number;
  time: number;
  firstEvent: number;
  items: Item[];
  outcome?: Outcome;
};

type Attachment = { name: string; url: string };
type Upload = {
  path: string[];
  file: File;
  status: "queued" | "done" | "exists" | "skipped" | "failed";
  replaces?: boolean;
  problem?: string;
};

type Hunk = import("diff").StructuredPatchHunk;
type FileDiff = {
  path: string;
  status: "added" | "deleted" | "renamed" | "modified";
  note: string;
  additions: number;
  deletions: number;
  hunks: Hunk[];
};

type Child = import("preact").VNode<any> | string | number | boolean | null | undefined | Child[];
type Tags = import("preact").JSX.IntrinsicElements;
type TagProps<Spec> = Tags[(Spec extends `${infer Tag}.${string}` ? Tag : Spec) & keyof Tags] & {
  [data: `data-${string}`]: unknown;
};
