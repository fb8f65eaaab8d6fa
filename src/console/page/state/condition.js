// A session's state, its health and its last turn in one word.

/** @typedef {{ word: string, tone: Tone, why?: string }} Condition */

/** @param {Session} session */
export const isInTurn = ({ state, last_turn }) => state === "busy" || last_turn?.status === "running";

/** @param {Session} session */
export const label = ({ title, name }) => title ?? name ?? "Untitled session";

/** @type {(session: Session) => Condition} */
export function condition({ state, frozen, health, exit, stopped_by, needs_approval, last_turn }) {
  if (needs_approval) return { word: "needs approval", tone: "warn" };
  if (health === "stale") {
    return { word: "stuck", tone: "bad", why: "The agent is busy but has been silent for a while. See its terminal." };
  }
  if (state === "starting") return { word: "starting", tone: "busy" };
  if (state === "busy") return { word: "working", tone: "busy" };
  if (state === "waiting") return { word: "waiting", tone: "warn", why: "It waits for its client's tools." };
  const outlook = "Its next turn starts it again.";
  if (last_turn?.status === "failed" && (!exit || stopped_by)) return { word: "failed", tone: "bad" };
  if (exit && stopped_by) return { word: "stopped", tone: "off", why: `Stopped by ${stopped_by}. ${outlook}` };
  if (exit) return { word: "died", tone: "bad", why: `The agent ended: ${exit.reason.replace(/\.$/, "")}. ${outlook}` };
  if (last_turn?.status === "interrupted") return { word: "interrupted", tone: "off" };
  if (frozen) return { word: "frozen", tone: "good", why: "Its processes are paused, and go on at its next use." };
  return { word: last_turn ? "done" : "new", tone: state === "stopped" ? "off" : "good" };
}
