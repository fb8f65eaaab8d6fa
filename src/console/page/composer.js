// The box that sends a turn.

import { post } from "./api.js";
import { attempt, el, problem } from "./dom.js";
import { label } from "./format.js";

/** What was typed and not sent, by session, so that a look at another one loses nothing. */
const drafts = new Map();

/** `latest` gives the session as it is now. */
export function composer(latest, sent) {
  const session = latest();
  const alert = problem();
  const box = el("textarea", { ariaLabel: "Message", placeholder: `Message ${label(session)}`, rows: 1 });
  const button = el("button.primary", { title: "Enter sends, and Shift+Enter starts a new line" }, "Send");
  const form = el("form.composer", alert, el("div.field", box, button));
  box.value = drafts.get(session.id) ?? "";
  box.oninput = () => (box.value ? drafts.set(session.id, box.value) : drafts.delete(session.id));
  box.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    const input = box.value;
    if (!input.trim()) return;
    attempt(button, alert, async () => {
      const model = [session.profile, latest().model].filter(Boolean).join("/");
      // In the background, the turn goes on when the tab is closed.
      await post("v1/responses", { model, input, background: true }, { "x-session-id": session.id });
      if (box.value.startsWith(input)) box.value = box.value.slice(input.length);
      box.oninput();
      sent();
    });
  };
  return form;
}
