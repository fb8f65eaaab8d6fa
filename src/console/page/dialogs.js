// The dialogs that start a session and delete one.

import { get, post, request } from "./api.js";
import { attempt, el, problem } from "./dom.js";
import { dotted, label } from "./format.js";

/** Shows a form, and closes it once `submit` has succeeded. */
function ask(title, fields, button, submit) {
  const alert = problem();
  const cancel = el("button", { type: "button", onclick: () => dialog.close() }, "Cancel");
  const form = el("form.form", el("h2", title), ...fields, alert, el("div.buttons", cancel, button));
  const dialog = el("dialog.card", { ariaLabel: title, onclose: () => dialog.remove() }, form);
  form.onsubmit = (event) => {
    event.preventDefault();
    attempt(button, alert, () => submit(Object.fromEntries(new FormData(form))).then(() => dialog.close()));
  };
  document.body.append(dialog);
  dialog.showModal();
  return alert;
}

export function askToSpawn(started) {
  const [profiles, about] = [el("select", { name: "profile", required: true }), el("p.hint")];
  const fields = [
    el("label", "Profile", profiles),
    about,
    el("label", "Name", el("input", { name: "name", placeholder: "A free one is chosen", autocomplete: "off" })),
    el("label", "Prompt", el("textarea", { name: "prompt", rows: 4, placeholder: "An optional first turn" })),
  ];
  const spawn = async (values) => started(await post("sessions", { ...values, auto_name: true }));
  const button = el("button.primary", "Start");
  const alert = ask("New session", fields, button, spawn);
  attempt(button, alert, async () => {
    const { data } = await get("profiles?limit=1000");
    profiles.append(...data.map((profile) => el("option", { selected: profile.default }, profile.name)));
    profiles.onchange = () => (about.textContent = data.length ? describe(data[profiles.selectedIndex]) : "");
    profiles.onchange();
  });
}

function describe({ agent, model, deny_tools, read_only_workspace, unavailable }) {
  const denied = deny_tools.length > 0 && `no ${deny_tools.join(", ")}`;
  return unavailable ?? dotted(agent, model, denied, read_only_workspace && "read-only workspace");
}

export function askToDelete(session, deleted) {
  const loss = session.workspace ? `events. ${session.workspace} stays as it is` : "events and files";
  const warning = el("p", `This stops it, and removes its turns${session.workspace ? " and" : ","} ${loss}.`);
  const remove = () => request(`sessions/${session.id}`, { method: "DELETE" }).then(deleted);
  ask(`Delete ${label(session)}?`, [warning], el("button.primary.danger", "Delete"), remove);
}
