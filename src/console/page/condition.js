// A session's state and health in one word.

const STATES = {
  starting: { word: "starting", tone: "busy" },
  busy: { word: "working", tone: "busy" },
  waiting: { word: "waiting", tone: "warn" },
  idle: { word: "idle", tone: "good" },
  stopped: { word: "hibernating", tone: "off" },
};

/** The word, the tone that colours it, and for an unhealthy session a sentence on why. */
export function condition({ state, health, exit, stopped_by }) {
  if (health === "stale") {
    return { word: "stuck", tone: "bad", why: "The agent is busy but has been silent for a while. See its terminal." };
  }
  if (health !== "exited") return STATES[state];
  const outlook = "Its next turn starts it again.";
  if (stopped_by) return { word: "stopped", tone: "off", why: `Stopped by ${stopped_by}. ${outlook}` };
  return { word: "died", tone: "bad", why: `The agent ended: ${exit.reason.replace(/\.$/, "")}. ${outlook}` };
}
