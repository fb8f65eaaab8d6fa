// One session: its heading, its controls and its three tabs.

import { post } from "./api.js";
import { Approvals } from "./approvals.js";
import { composer } from "./composer.js";
import { condition } from "./condition.js";
import { Conversation } from "./conversation.js";
import { askToDelete } from "./dialogs.js";
import { action, el, problem, setText } from "./dom.js";
import { Files } from "./files.js";
import { count, dotted, label, plural } from "./format.js";
import { TerminalTab } from "./terminal.js";

export class SessionView {
  #closing = new AbortController();
  #badge = el("span.badge", { role: "status" });
  #facts = el("p.facts");
  #usage = el("span.usage");
  #why = el("p.why");
  #interrupt;
  #stop;
  #approvals;
  #tabs;
  #tab;

  /** `refresh` asks for an `update` soon. */
  constructor(session, refresh) {
    const { id } = (this.session = session);
    const { signal } = this.#closing;
    const alert = problem();
    const control = (name, route) => action("button", name, alert, () => post(`sessions/${id}/${route}`).then(refresh));
    this.#interrupt = control("Interrupt", "interrupt");
    this.#stop = control("Stop", "stop");
    const remove = el("button.danger", { onclick: () => askToDelete(session, () => (location.hash = "")) }, "Delete");
    this.#approvals = new Approvals(id, refresh);

    const conversation = new Conversation(session, signal, refresh);
    const tab = (name, pane, ...more) => {
      const link = el("a", { href: `#${id}/${name.toLowerCase()}` }, name);
      return { link, pane, element: el("section.pane", { ariaLabel: name }, pane.element, ...more) };
    };
    const box = composer(() => this.session, () => conversation.pin());
    this.#tabs = new Map([
      ["conversation", tab("Conversation", conversation, box)],
      ["terminal", tab("Terminal", new TerminalTab(id, signal))],
      ["files", tab("Files", new Files(id, signal))],
    ]);
    const tabs = [...this.#tabs.values()];
    this.element = el(
      "article.session",
      el(
        "header",
        el("div.title", el("a.back", { href: "#" }, "Sessions"), el("h2", label(session)), this.#badge),
        el("div.buttons", this.#interrupt, this.#stop, remove),
        this.#facts,
        el("nav.tabs", { ariaLabel: "Views" }, ...tabs.map(({ link }) => link), this.#usage),
      ),
      alert,
      this.#why,
      this.#approvals.element,
      ...tabs.map(({ element }) => element),
    );
  }

  open(name) {
    const chosen = this.#tabs.get(name) ?? this.#tabs.get("conversation");
    if (chosen === this.#tab) return;
    this.#tab = chosen;
    for (const tab of this.#tabs.values()) {
      tab.element.hidden = tab !== chosen;
      tab.link.ariaCurrent = tab === chosen ? "page" : null;
    }
    chosen.pane.shown();
  }

  async update(session) {
    const { id, name, state, usage, issue, workspace } = (this.session = session);
    const { word, tone, why } = condition(session);
    this.#badge.dataset.tone = this.#why.dataset.tone = tone;
    setText(this.#badge, word);
    setText(this.#why, why ?? "");
    const origin = [`key ${session.key}`, issue && `issue ${issue}`, workspace, name && id];
    setText(this.#facts, dotted(session.profile, session.model, ...origin));
    const spent = [`${count(usage.input_tokens)} tokens in`, `${count(usage.output_tokens)} out`];
    setText(this.#usage, dotted(plural(session.turns, "turn"), ...spent));
    this.#interrupt.disabled = state !== "busy" && state !== "waiting";
    this.#stop.disabled = state === "stopped";
    await this.#approvals.update(state === "waiting");
  }

  close() {
    this.#closing.abort();
  }
}
