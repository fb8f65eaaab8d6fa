// The agent's terminal: its last lines, and on request the live one. Only attaching wakes a session.

import { get, post } from "./api.js";
import { action, attempt, el, problem } from "./dom.js";

const THEME = { background: "#0d1114", foreground: "#d9e0e5", cursor: "#5cc5d6", selectionBackground: "#2b4a52" };
const DETACHED = "These are its last lines. Attaching wakes the session and keeps it live.";

export class TerminalTab {
  #alert = problem();
  #status = el("span.hint", { role: "status" }, DETACHED);
  #screen = el("div.screen");
  #attach = action("button.primary", "Attach", this.#alert, () => this.#connect());
  #detach = el("button", { hidden: true, onclick: () => this.#socket.close() }, "Detach");
  #toolbar = el("div.toolbar", this.#status, this.#attach, this.#detach);
  element = el("div.terminal-tab", this.#toolbar, this.#alert, this.#screen);
  #route;
  #signal;
  #socket;
  #dispose;

  constructor(id, signal) {
    [this.#route, this.#signal] = [`sessions/${id}`, signal];
    signal.addEventListener("abort", () => {
      this.#socket?.close();
      this.#dispose?.();
    });
  }

  shown() {
    if (this.#dispose) return;
    attempt(this.#screen, this.#alert, async () => {
      const { lines } = await get(`${this.#route}/logs?tail=200`, this.#signal);
      if (this.#dispose) return;
      const last = el("pre", { tabIndex: 0 }, lines.join("\n") || "The terminal has shown nothing yet.");
      this.#screen.replaceChildren(last);
      last.scrollTop = last.scrollHeight;
    });
  }

  async #connect() {
    const [{ Terminal }, { FitAddon }] = await Promise.all([
      import("../vendor/xterm.js"),
      import("../vendor/addon-fit.js"),
    ]);
    const { ticket } = await post(`${this.#route}/terminal/ticket`);
    this.#signal.throwIfAborted();
    this.#dispose?.();
    const { fontFamily } = getComputedStyle(this.#screen);
    // An agent's links stay text, like the rest of its output.
    const terminal = new Terminal({ fontFamily, fontSize: 13, theme: THEME, linkHandler: { activate() {} } });
    const [fit, frame] = [new FitAddon(), el("div")];
    const sizes = new ResizeObserver(() => frame.offsetParent && fit.fit());
    this.#dispose = () => {
      sizes.disconnect();
      terminal.dispose();
    };
    this.#screen.replaceChildren(frame);
    terminal.loadAddon(fit);
    terminal.open(frame);
    fit.fit();
    sizes.observe(frame);
    // Tab is the agent's, so the keyboard needs another way out. It is the detach key of `moorage attach`.
    terminal.attachCustomKeyEventHandler(({ ctrlKey, key }) => {
      if (ctrlKey && key === "]") this.#socket.close();
      return !(ctrlKey && key === "]");
    });
    await this.#join(terminal, ticket);
  }

  #join(terminal, ticket) {
    const url = new URL(`${this.#route}/terminal?ticket=${encodeURIComponent(ticket)}`, location.href);
    const socket = (this.#socket = new WebSocket(url.href.replace(/^http/, "ws")));
    const send = (data) => socket.readyState === WebSocket.OPEN && socket.send(data);
    const sendSize = () => send(JSON.stringify({ cols: terminal.cols, rows: terminal.rows }));
    socket.binaryType = "arraybuffer";
    socket.onmessage = ({ data }) => terminal.write(new Uint8Array(data));
    terminal.onData((keys) => send(new TextEncoder().encode(keys)));
    terminal.onBinary((keys) => send(Uint8Array.from(keys, (key) => key.charCodeAt(0))));
    terminal.onResize(sendSize);
    this.#status.textContent = "Attaching…";
    return new Promise((opened, refused) => {
      socket.onopen = () => {
        sendSize();
        this.#show(true, "Attached. Ctrl+] detaches.");
        terminal.focus();
        opened();
      };
      socket.onclose = ({ reason }) => {
        const hadFocus = this.element.contains(document.activeElement);
        this.#show(false, reason || "Detached.");
        if (hadFocus) this.#attach.focus();
        // A browser does not tell a page why a WebSocket was refused.
        refused(new Error("The terminal did not open. Behind a proxy, let WebSockets through and set `public_url`."));
      };
    });
  }

  #show(isAttached, status) {
    [this.#attach.hidden, this.#detach.hidden] = [isAttached, !isAttached];
    this.#status.textContent = status;
  }
}
