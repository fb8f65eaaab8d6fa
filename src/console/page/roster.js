// The list of sessions: the live ones, and one page of the stopped ones.

import { get } from "./api.js";
import { condition } from "./condition.js";
import { arrange, el, empty, setText } from "./dom.js";
import { age, dotted, label, tokens } from "./format.js";

const PAGE = 50;
const MAX_LIMIT = 1000;

export class Roster {
  /** The `after` of each page that led to this one. */
  #trail = [];
  #last;
  #rows = new Map();
  #current;
  #live = el("ul");
  #stopped = el("ul");
  #tally = el("span.tally");
  #newer = el("button.quiet", "Newer");
  #older = el("button.quiet", "Older");
  #none = empty("No sessions yet", "Start one here, or send the gateway a chat request.");
  #sections = [
    el("section", { hidden: true }, el("h2", "Live", this.#tally), this.#live),
    el("section", { hidden: true }, el("h2", "Stopped"), this.#stopped, el("div.pager", this.#newer, this.#older)),
  ];

  constructor(element, refresh) {
    const turn = (trail) => {
      this.#trail = trail;
      this.#newer.disabled = this.#older.disabled = true;
      element.scrollTop = 0;
      refresh();
    };
    this.#newer.onclick = () => turn(this.#trail.slice(0, -1));
    this.#older.onclick = () => turn([...this.#trail, this.#last]);
    this.#none.hidden = true;
    element.append(...this.#sections, this.#none);
    element.onkeydown = ({ key, target }) => {
      const links = [...element.querySelectorAll("a")];
      const step = { ArrowDown: 1, ArrowUp: -1 }[key];
      if (step) links[links.indexOf(target) + step]?.focus();
      return !step;
    };
  }

  /** Fetches and shows the sessions, and gives them. */
  async refresh() {
    const live = await get(`sessions?live=true&order=desc&limit=${MAX_LIMIT}`);
    const page = await this.#page(Math.min(MAX_LIMIT, PAGE + live.data.length));
    // One may have started or stopped between the two answers. The later one is right.
    const all = [...new Map([...live.data, ...page.data].map((session) => [session.id, session])).values()];
    const stopped = all.filter((session) => session.state === "stopped");
    const running = all.filter((session) => session.state !== "stopped");
    this.#rows = new Map(all.map((session) => [session.id, this.#row(session)]));
    const items = (sessions) => sessions.map(({ id }) => this.#rows.get(id).item);
    arrange(this.#live, items(running));
    arrange(this.#stopped, items(stopped));
    this.select(this.#current);

    const words = running.map((session) => condition(session).word);
    const having = (word) => words.includes(word) && `${words.filter((it) => it === word).length} ${word}`;
    setText(this.#tally, dotted(...["working", "waiting", "stuck", "died"].map(having)));
    this.#last = page.data.at(-1)?.id;
    this.#newer.disabled = !this.#trail.length;
    this.#older.disabled = !page.has_more;
    const isPaged = page.has_more || this.#trail.length > 0;
    this.#newer.parentElement.hidden = !isPaged;
    this.#sections[0].hidden = !running.length;
    this.#sections[1].hidden = !stopped.length && !isPaged;
    this.#none.hidden = all.length > 0 || isPaged;
    return all;
  }

  select(id) {
    this.#current = id;
    for (const [own, row] of this.#rows) row.link.ariaCurrent = own === id ? "page" : null;
  }

  async #page(limit) {
    try {
      return await get(`sessions?order=desc&limit=${limit}&after=${this.#trail.at(-1) ?? ""}`);
    } catch (error) {
      // The session that this page came after has been deleted.
      if (error.status !== 400 || !this.#trail.pop()) throw error;
      return this.#page(limit);
    }
  }

  #row(session) {
    const row = this.#rows.get(session.id) ?? newRow(session);
    const { word, tone } = condition(session);
    row.link.dataset.tone = tone;
    setText(row.word, word);
    setText(row.agent, dotted(session.profile, session.model));
    setText(row.usage, dotted(tokens(session.usage), age(session.last_used_at)));
    return row;
  }
}

function newRow(session) {
  const [word, agent, usage] = [el("span.word"), el("span.agent"), el("span.usage")];
  const name = el("span.name", { title: label(session) }, label(session));
  const link = el("a.row", { href: `#${session.id}` }, el("span.dot"), name, word, el("span.facts", agent, usage));
  return { item: el("li", link), link, word, agent, usage };
}
