// Keys, many sessions, a long session, a hidden tab and a lost connection.

const assert = require("node:assert/strict");

require("./browser.cjs").run(async ({ page, api, foresee, button, see, row, signIn, picture }) => {
  foresee(401);
  await signIn("wrong");
  await see("#refusal", "key");
  await picture("sign-in");
  await signIn((await api("POST", "/keys", { name: "guest" })).key);
  await see(".empty", "No sessions yet");
  await api("DELETE", "/keys/guest");
  await see("#refusal", "no longer accepts");

  await signIn();
  await row("old-120").waitFor();
  assert.equal(await page.locator(".row").count(), 50);
  await button("Older").click();
  await row("old-70").waitFor();
  await button("Older").click();
  await row("old-1").waitFor();
  assert(await button("Older").isDisabled());
  await button("Newer").click();
  await row("old-70").waitFor();

  const find = async (name) => {
    await page.getByLabel("Open by name or id").fill(name);
    await page.keyboard.press("Enter");
  };
  foresee(404);
  await find("nobody");
  await see("main .empty", "nobody");
  await find("..");
  await see("main .empty", "no name or id");
  await find("long");
  await see(".text", /3000 naï$/);
  assert.match(await page.locator(".text").textContent(), /^1003 /);
  await button("Show earlier turns").click();
  await see(".text", /^1 2 3 .* 3000 naï$/);

  const setHidden = (value) =>
    page.evaluate((value) => {
      Object.defineProperty(document, "hidden", { value, configurable: true });
      document.dispatchEvent(new Event("visibilitychange"));
    }, value);
  await page.clock.install();
  await Promise.all([page.waitForEvent("requestfailed", (it) => it.url().includes("/events")), setHidden(true)]);
  await api("POST", "/sessions", { name: "unseen", profile: "shell" });
  await page.evaluate(() => {
    const { fetch } = window;
    window.asked = 0;
    window.fetch = (...args) => (window.asked++, fetch(...args));
  });
  await page.clock.runFor(60_000);
  assert.equal(await page.evaluate(() => window.asked), 0);
  await Promise.all([page.waitForRequest(/events\?after=3002$/), setHidden(false)]);
  await row("unseen").waitFor();

  foresee("ERR_INTERNET_DISCONNECTED");
  await page.context().setOffline(true);
  await see("#outage", "cannot be reached");
  await page.context().setOffline(false);
  await page.locator("#outage").waitFor({ state: "hidden" });

  await button("Sign out").click();
  await page.getByLabel("API key").waitFor();
  assert.equal(await page.evaluate(() => sessionStorage.length + localStorage.length), 0);
});
