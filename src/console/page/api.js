// Requests to the gateway, and the key that they carry. Paths are relative, so a proxy may add a prefix.

const STORED = "moorage-key";

export const hasKey = () => sessionStorage.getItem(STORED) !== null;

export async function signIn(key) {
  if (/[^\x20-\x7e]/.test(key)) throw new Error("That is not a key: it has characters that no key has.");
  await send("profiles?limit=1", {}, key);
  sessionStorage.setItem(STORED, key);
}

/** Loading the page again is the sure way to forget all that the key has shown. */
export function signOut(reason = "") {
  sessionStorage.clear();
  sessionStorage.setItem("moorage-refusal", reason);
  location.reload();
}

/** Why this tab was signed out, once. */
export function takeRefusal() {
  const reason = sessionStorage.getItem("moorage-refusal");
  sessionStorage.removeItem("moorage-refusal");
  return reason ?? "";
}

async function send(path, options, key) {
  let response;
  try {
    const headers = { ...options.headers, authorization: `Bearer ${key}` };
    response = await fetch(path, { ...options, headers, cache: "no-store" });
  } catch (cause) {
    throw cause.name === "AbortError" ? cause : new Error("The gateway cannot be reached.", { cause });
  }
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const error = new Error(body?.error?.message ?? `The gateway answered ${response.status}.`);
  throw Object.assign(error, { status: response.status, retryAfter: Number(response.headers.get("retry-after")) });
}

/** The response, if it is a success. An error has the gateway's message, `status` and `retryAfter`. */
export async function request(path, options = {}) {
  try {
    return await send(path, options, sessionStorage.getItem(STORED));
  } catch (error) {
    if (error.status === 401 && hasKey()) signOut("The gateway no longer accepts that key.");
    throw error;
  }
}

export const get = async (path, signal) => (await request(path, { signal })).json();

export async function post(path, body = {}, more = {}) {
  const headers = { "content-type": "application/json", ...more };
  return (await request(path, { method: "POST", headers, body: JSON.stringify(body) })).json();
}

/** How long to wait before asking again, in milliseconds. */
export const delayAfter = (error) => Math.max(2, error?.retryAfter || 0) * 1000;
