// The tool calls that wait to be allowed or denied.

import { get, post } from "./api.js";
import { action, arrange, el, problem } from "./dom.js";
import { revealed } from "./format.js";
import { argumentList } from "./tool.js";

export class Approvals {
  element = el("div.approvals", { ariaLive: "polite" });
  #cards = new Map();
  #route;
  #answered;

  constructor(id, answered) {
    this.#route = `sessions/${id}/approvals`;
    this.#answered = answered;
  }

  async update(isWaiting) {
    const calls = isWaiting ? (await get(this.#route)).data : [];
    this.#cards = new Map(calls.map((call) => [call.id, this.#cards.get(call.id) ?? this.#card(call)]));
    arrange(this.element, [...this.#cards.values()]);
  }

  #card({ id, name, input }) {
    const alert = problem();
    const reason = el("input", { ariaLabel: "Reason for a denial", placeholder: "Reason for a denial" });
    const answer = (verdict) => post(`${this.#route}/${id}`, verdict).then(this.#answered);
    return el(
      "section.approval",
      { ariaLabel: "Approval" },
      el("h3", `Allow this call of ${revealed(name)}?`),
      argumentList(input),
      alert,
      el(
        "div.buttons",
        reason,
        action("button", "Deny", alert, () => answer({ allow: false, reason: reason.value.trim() || null })),
        action("button.primary", "Allow", alert, () => answer({ allow: true })),
      ),
    );
  }
}
