// Making elements. A string is always a text node, so nothing that an agent says can be markup.

/** `el("p.hint", {title: "…", onclick}, "text", child)`. The properties are optional; a false child is left out. */
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  element.append(...children.filter(Boolean));
  return element;
}

/** Leaves an unchanged text alone, and with it the reader's selection. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Like `replaceChildren`, but a child that stays where it is keeps the focus. */
export function arrange(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  children.forEach((child, index) => {
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  });
}

export const empty = (title, advice, ...more) => el("div.empty", el("strong", title), el("p", advice), ...more);

/** A place for an error's message. It takes no room while it is empty. */
export const problem = () => el("p.problem", { role: "alert" });

/** Runs `action` unless `control` is at work already, and shows its failure in `alert`. */
export async function attempt(control, alert, action) {
  if (control.ariaDisabled === "true") return;
  // `disabled` would take the focus away.
  control.ariaDisabled = "true";
  alert.textContent = "";
  try {
    await action();
  } catch (error) {
    if (error.name !== "AbortError") alert.textContent = error.message;
  } finally {
    control.ariaDisabled = null;
  }
}

/** A button that makes an `attempt`. */
export function action(selector, label, alert, run) {
  const button = el(selector, { type: "button", onclick: () => attempt(button, alert, run) }, label);
  return button;
}
