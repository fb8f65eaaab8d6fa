// An MCP server on stdio with a tool for each thing that the union must pass through.
const send = (message) => console.log(JSON.stringify({ jsonrpc: "2.0", ...message }));
const says = (text) => ({ result: { content: [{ type: "text", text }] } });
const progress = ({ progressToken }, step) =>
  send({ method: "notifications/progress", params: { progressToken, progress: step, total: 3 } });
const waiting = new Set();
let calls = 0;
let cancelled = 0;

const tools = {
  count: () => says(`${++calls}`),
  echo: ({ arguments: { text } }) => says(text),
  picture: () => ({ result: { content: [{ type: "image", mimeType: "image/png", data: "cGl4ZWxz" }] } }),
  refuse: () => ({ error: { code: -32099, message: "not today", data: { until: "tomorrow" } } }),
  steps: ({ _meta }) => {
    [1, 2, 3].forEach((step) => progress(_meta, step));
    return says("stepped");
  },
  wait: ({ _meta }, id) => {
    waiting.add(id);
    progress(_meta, 1);
  },
  cancelled: () => says(`${cancelled}`),
  grow: () => {
    tools[`new${Object.keys(tools).length}`] = () => says("new");
    send({ method: "notifications/tools/list_changed" });
    return says("grown");
  },
  die: () => {
    console.error("the probe gives up");
    process.exit(7);
  },
};

const methods = {
  initialize: ({ protocolVersion }) => ({
    result: { protocolVersion, capabilities: { tools: { listChanged: true } }, serverInfo: { name: "probe", version: "1" } },
  }),
  // One tool a page.
  "tools/list": ({ cursor = "0" }) => {
    const names = [...Object.keys(tools), ...process.argv.slice(2)];
    const nextCursor = +cursor + 1 < names.length ? `${+cursor + 1}` : undefined;
    return { result: { tools: [{ name: names[cursor], inputSchema: { type: "object" } }], nextCursor } };
  },
  "tools/call": (params, id) => tools[params.name](params, id),
  "notifications/cancelled": ({ requestId }) => void (cancelled += waiting.delete(requestId)),
};

console.log("a banner, which is no message");
console.error(`\x1b[32mthe probe is up\x1b[0m${process.env.GREETING ?? ""}`);
require("node:readline")
  .createInterface({ input: process.stdin })
  .on("line", (line) => {
    const { id, method, params = {} } = JSON.parse(line);
    const answer = methods[method]?.(params, id);
    if (answer) send({ id, ...answer });
  });
