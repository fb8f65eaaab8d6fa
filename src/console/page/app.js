// Signing in, following the address to a session, and keeping what is shown fresh.

import { delayAfter, get, hasKey, signIn, signOut, takeRefusal } from "./api.js";
import { askToSpawn } from "./dialogs.js";
import { arrange, attempt, el, empty, setText } from "./dom.js";
import { label } from "./format.js";
import { Roster } from "./roster.js";
import { SessionView } from "./session.js";

const find = (selector) => document.querySelector(selector);
const roster = new Roster(find("#roster"), refresh);
let view;
let timer;
let isRefreshing = false;
let isOutdated = false;

/** The address is `#SESSION` or `#SESSION/TAB`, with an id or a name. */
function address() {
  const [session, tab] = location.hash.slice(1).split("/");
  return { session, tab };
}

function show(next, element = next.element) {
  if (view !== next) view?.close();
  view = next;
  arrange(find("main"), [element]);
  roster.select(view?.session.id);
  document.title = view ? `${label(view.session)} · moorage` : "moorage";
}

async function refreshSession(listed) {
  const wanted = address().session;
  if (!wanted) return;
  try {
    // Anything else, such as `..`, would make another route of the path.
    if (!/^\w[\w.:@%-]*$/.test(wanted)) throw Object.assign(new Error("That is no name or id."), { status: 400 });
    const session = listed.find(({ id }) => id === wanted) ?? (await get(`sessions/${wanted}`));
    if (address().session !== wanted) return;
    // A name may come to mean another session.
    history.replaceState(null, "", location.hash.replace(wanted, session.id));
    if (view?.session.id !== session.id) show(new SessionView(session, refresh));
    view.open(address().tab);
    await view.update(session);
  } catch (error) {
    if (![400, 404, 409].includes(error.status)) throw error;
    if (address().session !== wanted) return;
    history.replaceState(null, "", "#");
    const back = el("a.back", { href: "#", onclick: route }, "Sessions");
    show(null, empty("This session cannot be opened", error.message, back));
  }
}

/** One round at a time, and none while the tab is hidden. */
async function refresh() {
  isOutdated = true;
  if (isRefreshing || document.hidden) return;
  clearTimeout(timer);
  [isRefreshing, isOutdated] = [true, false];
  let failure;
  try {
    await refreshSession(await roster.refresh());
  } catch (error) {
    failure = error;
  }
  setText(find("#outage"), failure ? `${failure.message} Trying again…` : "");
  isRefreshing = false;
  timer = setTimeout(refresh, isOutdated && !failure ? 100 : delayAfter(failure));
}

function route() {
  const { session, tab } = address();
  find("#app").classList.toggle("chosen", Boolean(session));
  if (view && view.session.id === session) return view.open(tab);
  show(null, session ? el("div") : empty("No session is open", "Choose one from the list, or start a new one."));
  refresh();
}

function start() {
  find("#sign-in").remove();
  find("#app").hidden = false;
  find("#sign-out").onclick = () => signOut();
  find("#spawn").onclick = () => askToSpawn((session) => (location.hash = session.id));
  find("#find").onsubmit = (event) => {
    event.preventDefault();
    location.hash = encodeURIComponent(find("#find input").value.trim());
    event.target.reset();
  };
  addEventListener("hashchange", route);
  document.addEventListener("visibilitychange", refresh);
  route();
}

function askForKey() {
  find("#sign-in").hidden = false;
  find("#key").focus();
  find("#refusal").textContent = takeRefusal();
  find("#sign-in").onsubmit = (event) => {
    event.preventDefault();
    attempt(find("#sign-in button"), find("#refusal"), () => signIn(find("#key").value.trim()).then(start));
  };
}

if (hasKey()) start();
else askForKey();
