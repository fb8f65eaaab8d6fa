// Files and the terminal.

const assert = require("node:assert/strict");
const fs = require("node:fs");

require("./browser.cjs").run(async ({ page, api, foresee, button, see, open, tab, listed, signIn, picture }) => {
  const odd = "<b>50% #1?ü.html";
  const make = `mkdir -p src many; echo '<script>1</script>' > 'src/${odd}'; ln -s src inside; ln -s /etc outside
    cd many; touch $(seq 1000 1204)`;
  await api("POST", "/sessions", { name: "ada", prompt: "Hello." });
  await api("POST", "/sessions/ada/exec", { command: ["sh", "-c", make] });
  await signIn();
  await open("ada");
  await see(".turn footer");

  await tab("Files");
  foresee(403);
  await button("outside").click();
  await see(".files .problem", "workspace");
  await picture("files");
  await button("many").click();
  await button("Show more").click();
  await see(".listing", "1204");
  assert.equal(await page.locator("tbody tr").count(), 205);
  await button("workspace").click();
  await button("inside").click();
  const [download] = await Promise.all([page.waitForEvent("download"), button(odd).click()]);
  assert.equal(fs.readFileSync(await download.path(), "utf8"), "<script>1</script>\n");
  const [chooser] = await Promise.all([page.waitForEvent("filechooser"), button("Upload").click()]);
  await chooser.setFiles({ name: "tide #2.csv", mimeType: "text/csv", buffer: Buffer.from("high,6\n") });
  await see(".listing tr", /tide #2\.csv7 B/);
  const other = { name: "tide #2.csv", mimeType: "text/csv", buffer: Buffer.from("low") };
  const declined = page.waitForEvent("dialog").then((dialog) => dialog.dismiss());
  await Promise.all([declined, page.locator("[type=file]").setInputFiles(other)]);
  assert.equal(await api("GET", "/sessions/ada/files/src/tide%20%232.csv"), "high,6\n");

  // Looking does not wake it; attaching does.
  await button("Stop").click();
  await listed("ada", "stopped");
  await tab("Terminal");
  await see(".screen pre", "You said: Hello.");
  assert.equal((await api("GET", "/sessions/ada")).state, "stopped");
  await button("Attach").click();
  await see(".xterm-rows", "You said: Hello.");
  await page.keyboard.type("Typed here.", { delay: 20 });
  await see(".xterm-rows", "Typed here.");
  await page.keyboard.press("Enter");
  await see(".xterm-rows", "You said: Typed here.");
  await picture("terminal");

  // The agent draws rules as wide as its terminal.
  const ruleOf = (rows) => Math.max(...rows.map((row) => row.textContent.match(/─+/)?.[0].length ?? 0));
  const wide = await page.locator(".xterm-rows > div").evaluateAll(ruleOf);
  await page.setViewportSize({ width: 1500, height: 760 });
  await see(".xterm-rows > div", "─".repeat(wide + 30));
  await page.keyboard.press("Control+]");
  await see(".terminal-tab .hint", /Detached|closed/);
  await tab("Conversation");
  await see(".user", "Typed here.");
});
