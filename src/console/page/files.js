// A session's workspace: browsing, downloading and uploading.

import { get, post, request } from "./api.js";
import { action, el, empty, problem } from "./dom.js";
import { bytes, date, plural, revealed } from "./format.js";

const PAGE = 200;

export class Files {
  #alert = problem();
  #crumbs = el("nav.crumbs", { ariaLabel: "Path" });
  #status = el("span.hint", { role: "status" });
  #listing = el("div.listing");
  #picker = el("input", { type: "file", multiple: true, hidden: true, onchange: () => this.#upload() });
  #uploadButton = el("button", { onclick: () => this.#picker.click() }, "Upload");
  element = el(
    "div.files",
    el("div.toolbar", this.#crumbs, this.#status, this.#picker, this.#uploadButton),
    this.#alert,
    this.#listing,
  );
  /** The names from the workspace down to the directory that is shown. */
  #path = [];
  #loading;
  #session;
  #signal;

  constructor(id, signal) {
    [this.#session, this.#signal] = [`sessions/${id}`, signal];
  }

  shown() {
    this.#alert.textContent = "";
    this.#enter(this.#path).catch((error) => (this.#alert.textContent = error.message));
  }

  #route(path) {
    return [`${this.#session}/files`, ...path.map(encodeURIComponent)].join("/");
  }

  #page(path, after = "") {
    return get(`${this.#route(path)}?limit=${PAGE}&after=${encodeURIComponent(after)}`, this.#signal);
  }

  async #enter(path) {
    const loading = (this.#loading = this.#page(path));
    const page = await loading;
    if (loading !== this.#loading) return;
    const hadFocus = this.element.contains(document.activeElement);
    this.#path = path;
    const crumb = (name, depth) => this.#link(revealed(name), () => this.#enter(path.slice(0, depth)));
    this.#crumbs.replaceChildren(...["workspace", ...path].map(crumb));
    if (hadFocus) this.#crumbs.lastChild.focus();
    const [heads, rows] = [["Name", "Size", "Modified"].map((name) => el("th", name)), el("tbody")];
    const none = empty("This directory is empty", "What the agent writes or you upload shows here.");
    this.#listing.replaceChildren(page.data.length ? el("table", el("thead", el("tr", ...heads)), rows) : none);
    this.#fill(rows, path, page);
  }

  #fill(rows, path, { data, has_more }) {
    rows.append(...data.map((entry) => this.#row([...path, entry.name], entry)));
    if (!has_more) return;
    const more = action("button.earlier", "Show more", this.#alert, async () => {
      this.#fill(rows, path, await this.#page(path, data.at(-1).name));
      more.remove();
    });
    rows.parentElement.after(more);
  }

  #row(path, { name, type, size, modified_at }) {
    const open = { directory: () => this.#enter(path), symlink: () => this.#resolve(path) }[type];
    const link = this.#link(revealed(name), open ?? (() => this.#download(path)));
    link.dataset.type = type;
    return el("tr", el("td", link), el("td", type === "file" ? bytes(size) : type), el("td", date(modified_at)));
  }

  #link(name, run) {
    return action("button.link", name, this.#alert, run);
  }

  /** Only the answer tells whether a link leads to a directory or to a file. */
  async #resolve(path) {
    const response = await request(`${this.#route(path)}?limit=1`);
    await response.body.cancel();
    await (response.headers.get("content-type").includes("json") ? this.#enter(path) : this.#download(path));
  }

  /** A signed link lets the browser stream the file to the disk, with no key in the address. */
  async #download(path) {
    const { url } = await post(`${this.#session}/links`, { file: path.join("/"), expires_in: 60 });
    // The link starts with `public_url`, which need not be how this browser reaches the gateway.
    el("a", { href: url.slice(url.search(/\/links\/[^/]+\/files\//) + 1), download: path.at(-1) }).click();
  }

  async #upload() {
    const [files, path] = [[...this.#picker.files], this.#path];
    this.#picker.value = "";
    const listed = new Set([...this.#listing.querySelectorAll(".link")].map((link) => link.textContent));
    const taken = files.map(({ name }) => revealed(name)).filter((name) => listed.has(name));
    if (taken.length && !confirm(`Replace ${taken.join(", ")}?`)) return;
    this.#alert.textContent = "";
    this.#uploadButton.disabled = true;
    let done = 0;
    try {
      for (const file of files) {
        this.#status.textContent = `Uploading ${file.name}…`;
        await request(this.#route([...path, file.name]), { method: "PUT", body: file });
        done += 1;
      }
      await this.#enter(this.#path);
    } catch (error) {
      this.#alert.textContent = done < files.length ? `${files[done].name}: ${error.message}` : error.message;
    }
    this.#status.textContent = done ? `Uploaded ${plural(done, "file")}.` : "";
    this.#uploadButton.disabled = false;
  }
}
