// A session's events as they come. `EventSource` cannot send a key, so this reads the stream itself.

import { delayAfter, request } from "./api.js";

/**
 * Gives `receive` each batch of events after number `after` until `signal` aborts, and resumes where a stream broke.
 * A hidden tab lets go of its stream: a browser has only six connections to a host, for all of its tabs.
 */
export async function follow(id, after, signal, receive) {
  while (!signal.aborted) {
    if (document.hidden) {
      await new Promise((shown) => document.addEventListener("visibilitychange", shown, { once: true, signal }));
      continue;
    }
    const round = new AbortController();
    document.addEventListener("visibilitychange", () => round.abort(), { signal: round.signal });
    signal.addEventListener("abort", () => round.abort(), { signal: round.signal });
    let failure;
    try {
      const response = await request(`sessions/${id}/events?after=${after}`, { signal: round.signal });
      for await (const events of batches(response)) {
        after = events.at(-1).number;
        receive(events);
      }
    } catch (error) {
      if (error.status === 404) return;
      failure = error;
    }
    if (round.signal.aborted) continue;
    round.abort();
    await new Promise((wake) => setTimeout(wake, delayAfter(failure)));
  }
}

/** The gateway writes each event as one `data` line. */
async function* batches(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = chunk.value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    const events = lines.filter((line) => line.startsWith("data:")).map((line) => JSON.parse(line.slice(5)));
    if (events.length) yield events;
  }
}
