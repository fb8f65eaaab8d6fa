// The mod (plugin) that runs inside Claude Code. It lets a prompt in only once the runner has a turn for it, supplies
// that turn's text, and reports the turn's progress to the runner.

import { LOCAL, TURNS, refusal } from "./commands.js";

const RUNNER = "{{RUNNER}}";
const INLINE_PREFIX = "{{INLINE_PREFIX}}";
const BANG = "{{BANG}}";
const SETTINGS_FILE = "{{SETTINGS_FILE}}";
const SERVERS = "{{SERVERS}}".split(" ").filter(Boolean);
const TOKENS = /\[\[moorage:(?:void|[0-9a-f]{32})\]\]/g;
const REPORT_DELAY_MS = 100;
const MAX_DELAYED_RESULT = 16384;
const NO_SHELL = "Commands with ! are turned off, since they skip approvals. Ask the agent, or use `moorage exec -it`.";

const post = ($, path, body) =>
  $.http.fetch(RUNNER + path, {
    method: "POST",
    headers: { "content-type": "application/json" },
    // The runner's JSON parser rejects half of a surrogate pair.
    body: JSON.stringify(body, (_, value) => (typeof value === "string" ? value.toWellFormed() : value)),
    timeoutMs: 600000,
  });
const ask = async ($, typed) => JSON.parse((await post($, "/mod/handoff", typed)).text);

const withoutTokens = (text) => text.replace(TOKENS, "\n").trim();
const asTyped = (text) => text.replaceAll(BANG, "!");

const textOf = (content) =>
  typeof content === "string" ? content : (content ?? []).map((block) => block.text ?? `[${block.type}]`).join("\n");

// A request costs the CLI over a millisecond, and the next model call tells the runner the same as these reports would.
// So they wait, and are dropped if that call comes first.
const noNews = () => ({ started: [], results: [] });
let news = noNews();
let isReportDue = false;

async function reportTools($) {
  const { started, results } = news;
  news = noNews();
  if (started.length + results.length > 0) await post($, "/mod/report", { type: "tools", started, results });
}

function reportToolsLater($) {
  if (isReportDue) return;
  isReportDue = true;
  $.clock.after(REPORT_DELAY_MS, () => {
    isReportDue = false;
    reportTools($).catch(() => {});
  });
}

async function report($, body) {
  await reportTools($);
  await post($, "/mod/report", body);
}

// Whether the runner can read this result in the model's call. The CLI may shorten a long one there, and add reminders.
const isPlain = (content) =>
  typeof content === "string" && content.length <= MAX_DELAYED_RESULT && !content.includes("<system-reminder>");

// Waits for the MCP servers' tools. The CLI would start a turn without them, and a conversation keeps the tools that it
// began with.
async function connect($) {
  for (let waited = 0; waited < 5000; waited += 5) {
    const tools = await $.tool.list();
    if (SERVERS.every((server) => tools.some((tool) => tool.name.startsWith(`mcp__${server}__`)))) break;
    await $.clock.sleep(5);
  }
  return true;
}

const readSettings = async ($) => ((await $.fs.exists(SETTINGS_FILE)) ? $.fs.read(SETTINGS_FILE) : "{}");

// The CLI saves a chosen model or effort as the default, which would apply to the API's turns. The process keeps the
// choice when the file is put back.
async function withoutSaving($, choose) {
  const before = await readSettings($);
  const result = await choose();
  if ((await readSettings($)) !== before) await $.fs.write(SETTINGS_FILE, before);
  return result;
}

// The runner's open turn. `prefix` has the tokens that a command has yet to put into the conversation, `hasRun` says
// that the command has returned, and `hasPrompt` that it has gone on to prompt the model.
let turn = null;
let handoff = {};
let lastRow;
let connected = false;
// The prompts that were entered during a turn and wait for its end, oldest first.
const waiting = [];
// What the person has chosen with /model and /effort.
let chosenModel;
let hasChosenEffort = false;
let draft = "";

// Waits until the runner has a turn for this text. Returns the reason if it gets none.
async function open($, text, inline) {
  turn = {};
  try {
    await checkDraft($);
    handoff = inline ?? (await ask($, { text, model: chosenModel }));
  } catch {
    handoff = { refusal: "The gateway did not answer." };
  }
  if (handoff.refusal) turn = null;
  else connected ||= await connect($);
  if (handoff.is_warm_up) $.clock.after(1, () => awaitConversation($).catch(() => {}));
  return handoff.refusal;
}

async function close($, error) {
  if (!turn) return;
  error ??= turn.prefix ? "The command did not run, and the conversation is as it was." : undefined;
  turn = null;
  await report($, { type: "complete", row: lastRow, error });
}

// No event marks the end of a command that does not prompt the model, and its last rows come after it has returned. So
// its turn ends when the CLI is idle or goes on to something else.
async function closeCommand($) {
  if (turn?.hasRun && !turn.hasPrompt) await close($);
}

// The CLI would pass such a prompt to the model in the middle of the running turn, where nothing records it.
async function waitForTurnEnd($, prompt) {
  waiting.push(prompt);
  try {
    while (turn || waiting[0] !== prompt) {
      const hadRun = turn?.hasRun;
      await $.clock.sleep(hadRun ? 1000 : 20);
      if (hadRun) await closeCommand($);
    }
  } finally {
    waiting.splice(waiting.indexOf(prompt), 1);
  }
}

async function reportDraft($, text) {
  if (text !== draft) await post($, "/mod/draft", (draft = text));
}

// The events of a line and of its Enter can come in either order.
async function checkDraft($) {
  if (draft) await reportDraft($, (await $.prompt.read()).text);
}

// Whether the process is loading a stored conversation for the runner, and whether it ever has.
let loading = false;
let hasLoaded = false;

// A warm process may be given a session that has a conversation already.
async function awaitConversation($) {
  let load;
  while (!load && handoff.is_warm_up) load = JSON.parse((await post($, "/mod/load", {})).text);
  if (!load) return;
  let answer;
  loading = hasLoaded = true;
  try {
    if (load.is_repository) await $.session.load({ messages: [] });
    const { id, skip } = await $.session.load({ id: load.id });
    answer = id ?? skip;
  } catch (error) {
    answer = String(error);
  }
  loading = false;
  await post($, "/mod/loaded", answer);
}

// The CLI keeps the names of the branches that it found, or did not find, in its first workspace.
async function withBranches($, text) {
  const { branch, defaultBranch } = (await $.vcs.detect({ path: "." })) ?? {};
  return text
    .replace(/^(Current branch: )HEAD$/m, (line, label) => (branch ? label + branch : line))
    .replace(/^(Main branch .*: )main$/m, (line, label) => (defaultBranch ? label + defaultBranch : line));
}

export function register(on) {
  let permits = 0;

  on("prompt.submit", async ($, e, next) => {
    const isFromPerson = e.origin.kind === "composer";
    if (e.command) {
      if (!turn) return { drop: refusal(e.command.name) };
      turn.hasPrompt = true;
    } else if (!isFromPerson && !e.text.startsWith(INLINE_PREFIX)) {
      // Such a prompt would start a turn that the gateway did not request and does not record.
      return e.turnId ? next(e) : { drop: "Turns come through the gateway." };
    } else {
      if (e.text.startsWith(BANG)) return { drop: NO_SHELL };
      if (turn || waiting.length > 0) await waitForTurnEnd($, e);
      const hex = !isFromPerson && e.text.split(".")[1];
      const inline = hex ? JSON.parse(decodeURIComponent(hex.replace(/../g, "%$&"))) : undefined;
      const reason = await open($, asTyped(e.text), inline);
      if (reason) return { drop: reason };
    }
    const entered = await next(e.command ? e : { ...e, text: handoff.text });
    if (entered.drop !== undefined) await close($, entered.drop);
    return entered;
  }).catch(async ($, e, next) => {
    if (next.called) return next(e);
    await close($, "Its mod has failed.");
    return { drop: "The prompt could not be put to the runner." };
  });

  on("command.run", async ($, e, next) => {
    await closeCommand($);
    const run = { ...e, args: asTyped(e.args) };
    if (e.command === "model" || e.command === "effort") return withoutSaving($, () => next(run));
    if (LOCAL.has(e.command)) return next(run);
    const isOwn = ({ name, source }) => name === e.command && source !== "builtin";
    if (!TURNS.has(e.command) && !(await $.command.list()).some(isOwn)) return { text: refusal(e.command) };
    // A command that waited would hold up the prompt that it waits for.
    if (turn || waiting.length > 0) return { text: "Another prompt comes first. Try again after it." };
    const reason = await open($, `/${e.command} ${run.args}`.trim());
    if (reason) return { text: reason };
    const opened = Object.assign(turn, { prefix: handoff.text.match(TOKENS)?.join("") });
    try {
      return await next(run);
    } finally {
      opened.hasRun = true;
    }
  }).catch(($, e, next) => (next.called ? next(e) : { text: "The command could not be put to the runner." }));

  on("command.describe", { provider: { plugin: "engine" } }, ($, e, next) =>
    next(LOCAL.has(e.command) || TURNS.has(e.command) ? e : { ...e, isHidden: true }),
  );

  // /status has a tab with the settings.
  on("config.set", ($, e, next) => {
    if (/^(model|effort)/.test(e.key)) return withoutSaving($, () => next(e));
    return e.key === "theme" ? next(e) : { deny: "It would apply to the API's turns too." };
  });

  on("session.load", ($, e, next) =>
    loading ? next(e) : { skip: "The gateway keeps this conversation. Use `moorage rewind` or `moorage fork`." },
  );

  on("prompt.attachment", { type: "session_context" }, async ($, e, next) =>
    next(hasLoaded ? { ...e, text: await withBranches($, e.text) } : e),
  );

  on("turn.step", async function* ($, e, next) {
    if (e.agentId) return yield* next(e);
    news = noNews();
    const effort = !hasChosenEffort && handoff.effort;
    return yield* next({ ...e, model: handoff.model ?? e.model, ...(effort && { effort }) });
  });

  // The runner decides on each tool call, so the CLI never asks at its terminal. The CLI runs the tool if a hook
  // throws, so errors are turned into denials.
  on("tool.check", async ($, e, next) => {
    const verdict = await next(e);
    if (verdict.decision === "deny") return verdict;
    // The runner must hear of a skill at once, because it can bring a Stop hook.
    if (turn && handoff.allows_tools && e.tool !== "Skill") {
      if (e.tool_use_id && !e.agentId) {
        news.started.push(e.tool_use_id);
        reportToolsLater($);
      }
      return { decision: "allow" };
    }
    const call = { key: ++permits, call_id: e.tool_use_id, name: e.tool, input: e.input };
    for (;;) {
      const permit = JSON.parse((await post($, "/mod/permit", call)).text);
      if (permit) return permit;
    }
  }).catch(() => ({ decision: "deny", reason: "The call could not be put to the runner." }));

  // A warm-up turn must not name the model, because later turns may use any model.
  on("prompt.attachment", { type: "model" }, ($, e, next) => (handoff.is_warm_up ? { text: null } : next(e)));

  // Each hook call costs up to a millisecond, so the matchers skip the rows that neither end a turn nor are shown.
  const answer = { door: "response", message: { content: { type: /^(?!thinking$|tool_use$)/ } } };
  on("session.append", answer, async ($, e, next) => {
    const stored = await next(e);
    if (!e.agentId) lastRow = e.uuid;
    return stored;
  });

  on("session.append", { door: "tool-result" }, async ($, e, next) => {
    const stored = await next(e);
    if (e.agentId) return stored;
    lastRow = e.uuid;
    for (const { type, tool_use_id: id, content, is_error = false } of e.message.content) {
      if (type !== "tool_result") continue;
      news.results.push({ id, text: textOf(content), is_error });
      if (isPlain(content)) reportToolsLater($);
      else await reportTools($);
    }
    return stored;
  });

  on("session.append", { door: /^(?!attachment|prompt|queue|response|tool-result)/ }, async ($, e, next) => {
    const { type, name, content, isMeta } = e.message;
    if (e.agentId) return next(e);
    let row = e;
    // A command's text cannot be replaced as a prompt's can, so the turn's tokens go into its first hidden row.
    if (turn?.prefix && type === "user" && isMeta) {
      row = { ...e, message: { ...e.message, content: [{ type: "text", text: turn.prefix + textOf(content) }] } };
      turn.prefix = undefined;
    }
    const stored = await next(row);
    const output = e.door === "command" ? textOf(content) : "";
    if (output.startsWith("<local-command-stdout>Set model to")) chosenModel = await $.session.model();
    hasChosenEffort ||= /^<local-command-stdout>Set .*effort/.test(output);
    if (type === "user" || type === "assistant") lastRow = e.uuid;
    if (type === "system" && name !== "turn_duration") {
      await report($, { type: "system", subtype: name ?? "notice", text: textOf(content) });
    }
    return stored;
  });

  on("session.state", { status: "waiting" }, async ($, e, next) => {
    await report($, { type: "dialog" });
    return next(e);
  });

  on("session.state", { status: "idle" }, async ($, e, next) => {
    await closeCommand($);
    await checkDraft($);
    return next(e);
  });

  on("turn.complete", async ($, e, next) => {
    if (!e.agentId) await close($, e.reason === "error" ? e.answer : undefined);
    return next(e);
  });

  on("ui.render", { component: ["UserMessage", "AssistantMessage"], props: { text: /\[\[moorage:/ } }, ($, e, next) =>
    next({ ...e, props: { ...e.props, text: withoutTokens(e.props.text) } }),
  );

  // Esc twice on an empty line opens the menu of /rewind.
  on("ui.key", { component: "Prompt", key: "escape" }, async ($, e, next) =>
    turn || (await $.prompt.read()).text ? next(e) : {},
  );

  // The runner keeps the draft for the next process. The matcher spares its own paste the call.
  on("prompt.edit", { inputText: /^(?!{{PLACEHOLDER}}$)/ }, async ($, e, next) => {
    const box = await next(e);
    await reportDraft($, box.text);
    return box;
  });

  on("prompt.change", async ($, e, next) => {
    // The history has each prompt as the CLI got it.
    if (e.origin.kind === "history" && e.text.match(TOKENS)) {
      await $.prompt.fill({ text: withoutTokens(e.text).replace(/^!/, BANG) });
    } else {
      await reportDraft($, e.text);
    }
    return next(e);
  });
}
