// Spawning, turns, tool calls, failures, and output that looks like markup.

const assert = require("node:assert/strict");

require("./browser.cjs").run(async ({ page, api, foresee, button, see, listed, signIn, say, picture }) => {
  const { MARKUP } = process.env;
  await signIn();
  await see(".empty", "No sessions yet");
  await picture("empty");

  foresee(400);
  await button("New session").click();
  await page.getByLabel("Profile").selectOption("scout");
  await see("dialog .hint", "read-only workspace");
  await page.getByLabel("Profile").selectOption("online");
  await page.getByLabel("Name", { exact: true }).fill("not a name");
  await page.getByLabel("Prompt").fill("Show markup.");
  await button("Start").click();
  await see("dialog .problem", "name");
  await picture("spawn");
  await page.getByLabel("Name", { exact: true }).fill("ada");
  await button("Start").click();

  await see(".turn footer", "30 tokens");
  await listed("ada", "idle");
  await page.getByText("Thinking", { exact: true }).click();
  await page.locator(".tool summary").click();
  for (const part of [".thinking div", ".text", ".arguments dd", ".tool details pre"]) await see(part, MARKUP);
  assert.equal(await page.locator("main :is(img, script, b)").count(), 0);
  await see(".tabs .usage", "1 turn · 20 tokens in · 10 out");

  await say("Connect.");
  await see(".note", /^Connected 127\.0\.0\.1:\d+/);
  await see(".note", /^Not connected localhost:\d+/);
  await see(".turn:nth-child(2) footer");

  await say("Fail.");
  await see(".turn .problem", "The model is out to lunch");
  await picture("failure-and-network");

  await say("Stall.");
  await see(".text", "So far, so good");
  await listed("ada", "working");
  foresee(409);
  await say("Too soon.");
  await see(".composer .problem", /turn|busy/);
  assert.equal(await page.getByLabel("Message").inputValue(), "Too soon.");

  // The turn outlives the page, and shows once.
  await page.reload();
  await see(".text", "So far, so good");
  await button("Interrupt").click();
  await see(".turn footer", "Interrupted");
  assert.deepEqual(await page.locator(".user").allTextContents(), ["Show markup.", "Connect.", "Fail.", "Stall."]);

  await button("Stop").click();
  await listed("ada", "stopped");
  await see(".why", "Stopped by admin");

  foresee(404);
  await button("Delete").click();
  await page.keyboard.press("Escape");
  await api("GET", "/sessions/ada");
  await button("Delete").click();
  await page.getByRole("dialog").getByRole("button", { name: "Delete" }).click();
  await see(".empty", "No sessions yet");
  assert.deepEqual((await api("GET", "/sessions")).data, []);
});
