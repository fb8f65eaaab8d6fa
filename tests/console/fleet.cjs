// Several agents in every condition, approvals, and a phone's width. The picture `fleet` is docs/console.png.

const assert = require("node:assert/strict");

require("./browser.cjs").run(async ({ page, api, button, see, row, open, listed, signIn, picture }) => {
  const spawn = (name, profile, prompt, issue) => api("POST", "/sessions", { name, profile, prompt, issue });
  await signIn();
  await spawn("nightly-build", "shell");
  await api("POST", "/sessions/nightly-build/stop");
  await spawn("qa-otto", "qa", "Crash.");
  await listed("qa-otto", "died");
  await spawn("scout-finn", "scout", "Stall.");
  await listed("scout-finn", "stuck");
  await spawn("release", "careful", "Tidy up.");
  await listed("release", "waiting");

  await spawn("coder-anna", "coder", "Hello.", "tides#42");
  const files = {
    "tides.py": "def next_high(minutes):\n    return minutes + 745\n",
    "test_tides.py": "from tides import next_high\n\nassert next_high(1200) == 505\nprint('1 passed')\n",
  };
  for (const [name, text] of Object.entries(files)) {
    await api("POST", "/sessions/coder-anna/exec", { command: ["sh", "-c", 'printf %s "$1" > "$0"', name, text] });
  }
  await open("coder-anna");
  await see(".turn footer");
  await page.getByLabel("Message").fill("The tide table is wrong after midnight. Find out why, and fix it.");
  await button("Send").click();
  await see(".turn footer", "43.1K tokens");
  await see(".tool .preview", "1 passed");
  await listed("coder-anna", "idle");
  await see(".tally", "1 waiting · 1 stuck");
  await page.setViewportSize({ width: 1200, height: 665 });
  await picture("fleet");

  await row("coder-anna").focus();
  await page.keyboard.press("ArrowDown");
  await page.keyboard.press("Enter");
  await see(".approval", String.raw`touch one # \u{202e}`);
  await picture("approval");
  await button("Allow").click();
  await see(".approval", "touch two");

  await page.setViewportSize({ width: 375, height: 720 });
  await picture("phone-session");
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 375);
  await page.getByLabel("Reason for a denial").fill("Not on a Friday.");
  await button("Deny").click();
  await see(".tool", /denied by admin.*Not on a Friday/s);
  await see(".turn footer");
  assert.deepEqual(await page.locator(".tool .word").allTextContents(), ["allowed by admin · done", "denied by admin"]);
  await page.locator(".approval").waitFor({ state: "detached" });
  assert.deepEqual((await api("GET", "/sessions/release/files")).data.map(({ name }) => name), ["one"]);

  await page.getByRole("link", { name: "Sessions" }).click();
  await see(".row", "qa-otto");
  await picture("phone-list");
  await open("qa-otto");
  await see(".why", "The agent ended");
});
