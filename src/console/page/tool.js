// A tool call: one line with the start of its result, which opens to all of both.

import { el } from "./dom.js";
import { dotted, plural, revealed } from "./format.js";

const PREVIEW_LINES = 6;
const PREVIEW_LENGTH = 1000;
/** The arguments that say most about a call, best first. */
const TELLING = ["command", "file_path", "pattern", "url", "query", "path", "description"];

const entries = (input) => (input?.constructor === Object ? Object.entries(input) : [["input", input]]);
const written = (value) => revealed(typeof value === "string" ? value : JSON.stringify(value, null, 2));

/** All of a call's arguments, with nothing cut or hidden. */
export function argumentList(input) {
  const pair = ([name, value]) => [el("dt", revealed(name)), el("dd", written(value))];
  return el("dl.arguments", ...entries(input).flatMap(pair));
}

export class ToolCall {
  #status = el("span.word", "running");
  #details;
  #verdict;

  constructor(name, input) {
    const telling = TELLING.map((key) => input?.[key]).find(Boolean) ?? entries(input)[0]?.[1] ?? "";
    const gist = el("code", written(telling).slice(0, PREVIEW_LENGTH));
    const summary = el("summary", el("strong", revealed(name)), gist, this.#status);
    this.#details = el("details", summary, argumentList(input));
    this.element = el("div.tool", this.#details);
    this.element.dataset.tone = "busy";
  }

  wait() {
    this.#mark("warn", "waiting");
  }

  decide({ allow, by }) {
    this.#verdict = `${allow ? "allowed" : "denied"}${by ? ` by ${by}` : ""}`;
    this.#mark(allow ? "busy" : "bad", this.#verdict);
  }

  finish({ text, is_error }) {
    const lines = text.trimEnd().split("\n");
    const start = lines.slice(0, PREVIEW_LINES).join("\n").slice(0, PREVIEW_LENGTH);
    const isCut = start.length < text.trimEnd().length;
    const more = isCut && el("span.more", `\n… ${plural(lines.length, "line")} in all`);
    this.#details.append(el("pre", text));
    this.element.append(el("pre.preview", start, more));
    const isDenied = this.#verdict?.startsWith("denied");
    this.#mark(is_error ? "bad" : "off", dotted(this.#verdict, !isDenied && (is_error ? "failed" : "done")));
  }

  /** The turn is over. */
  abandon() {
    if (["busy", "warn"].includes(this.element.dataset.tone)) this.#mark("off", dotted(this.#verdict, "no result"));
  }

  #mark(tone, word) {
    this.element.dataset.tone = tone;
    this.#status.textContent = word;
  }
}
