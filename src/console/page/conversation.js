// The tab that follows a session's latest events, and stays at their end unless the reader scrolls away.

import { el, empty } from "./dom.js";
import { follow } from "./events.js";
import { Transcript } from "./transcript.js";

/** How many events are loaded at first. The whole of a long session would take the browser too long. */
const WINDOW = 2000;
const CHANGES_STATE = new Set(["user", "result", "approval", "decision", "agent_exit"]);

export class Conversation {
  element = el("div.conversation", { tabIndex: 0, role: "log", ariaLabel: "Turns" });
  #content = el("div.turns");
  #isPinned = true;
  #top = 0;
  #stream;
  #id;
  /** The numbers of the last event that is known of, and of the last one that is shown. */
  #latest;
  #loaded;
  #changed;

  constructor(session, signal, changed) {
    [this.#id, this.#latest, this.#changed] = [session.id, session.events, changed];
    this.element.append(this.#content);
    this.element.classList.toggle("shell", session.profile === "shell");
    this.element.onscroll = () => {
      const { scrollTop } = this.element;
      // The content may have grown since the scroll that this reports, so only going up lets go of the end.
      this.#isPinned = this.#isAtEnd() || (this.#isPinned && scrollTop >= this.#top);
      this.#top = scrollTop;
    };
    const sizes = new ResizeObserver(() => this.shown());
    [this.element, this.#content].forEach((element) => sizes.observe(element));
    // Opening a tool call must not move it from under the pointer.
    this.element.onclick = ({ target }) => void (target.closest("summary") && (this.#isPinned = false));
    signal.addEventListener("abort", () => {
      this.#stream.abort();
      sizes.disconnect();
    });
    this.#load(WINDOW);
  }

  shown() {
    this.#isPinned ||= this.#isAtEnd();
    if (this.#isPinned) this.element.scrollTop = this.element.scrollHeight;
  }

  pin() {
    this.#isPinned = true;
    this.shown();
  }

  #isAtEnd() {
    const { scrollTop, scrollHeight, clientHeight } = this.element;
    return clientHeight > 0 && scrollHeight - scrollTop - clientHeight < 40 && this.#loaded >= this.#latest;
  }

  #load(size) {
    this.#stream?.abort();
    this.#stream = new AbortController();
    const after = (this.#loaded = Math.max(0, this.#latest - size));
    const transcript = new Transcript();
    const none = empty("No turns yet", "Send the agent a message below.");
    const earlier = el("button.earlier", "Show earlier turns");
    earlier.onclick = () => {
      this.#isPinned = false;
      this.#load(2 * (this.#latest - after));
    };
    this.#content.replaceChildren(...(after ? [earlier] : this.#latest ? [] : [none]), transcript.element);
    follow(this.#id, after, this.#stream.signal, (events) => {
      none.remove();
      events.forEach((event) => transcript.add(event));
      if (events.some(({ number, type }) => number > this.#latest && CHANGES_STATE.has(type))) this.#changed();
      this.#loaded = events.at(-1).number;
      this.#latest = Math.max(this.#latest, this.#loaded);
      // A tab that is left open for days lets go of the oldest ones.
      if (this.#isPinned && this.#latest - after > size + 4 * WINDOW) this.#load(WINDOW);
    });
  }
}
