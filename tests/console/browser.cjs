// Runs one scenario in Chromium, and fails it for any error in the page or any request to another origin.
//
// CONSOLE_SCREENSHOTS=DIR keeps pictures in both themes. CONSOLE_FROM_DISK=1 takes the page's files from the source
// tree, so that a change to them needs no build.

const assert = require("node:assert/strict");
const fs = require("node:fs");
const path = require("node:path");
const { chromium } = require("playwright-core");

const { MOORAGE_URL: url, MOORAGE_API_KEY: key, CONSOLE_SCREENSHOTS, CONSOLE_FROM_DISK } = process.env;

function executable() {
  const places = process.env.PATH.split(":").flatMap((dir) => [`${dir}/chromium`, `${dir}/google-chrome`]);
  return places.find(fs.existsSync) ?? assert.fail("The console's tests need Chromium: sudo apt-get install chromium");
}

/** A request beside the page, as another client of the gateway makes it. */
async function api(method, route, body) {
  const headers = { authorization: `Bearer ${key}`, "content-type": "application/json" };
  const response = await fetch(url + route, { method, headers, body: body && JSON.stringify(body) });
  const text = await response.text();
  assert(response.ok, `${method} ${route}: ${text}`);
  return response.headers.get("content-type").includes("json") ? JSON.parse(text) : text;
}

/** What a person does on the page. */
function person(page) {
  const button = (name) => page.getByRole("button", { name, exact: true });
  const see = (selector, hasText) => page.locator(selector, { hasText }).filter({ visible: true }).first().waitFor();
  const row = (name) => page.locator(".row", { has: page.getByText(name, { exact: true }) });
  return {
    button,
    see,
    row,
    tab: (name) => page.getByRole("link", { name, exact: true }).click(),
    listed: (name, word) => row(name).getByText(word, { exact: true }).waitFor(),
    async open(name) {
      await row(name).click();
      await see(".session h2", name);
    },
    async signIn(secret = key) {
      await page.getByLabel("API key").fill(secret);
      await page.keyboard.press("Enter");
    },
    async say(text) {
      await page.getByLabel("Message").fill(text);
      await page.keyboard.press("Enter");
    },
    async picture(name) {
      for (const colorScheme of CONSOLE_SCREENSHOTS ? ["dark", "light"] : []) {
        await page.emulateMedia({ colorScheme });
        await page.screenshot({ path: path.join(CONSOLE_SCREENSHOTS, `${name}-${colorScheme}.png`) });
      }
    },
  };
}

async function run(scenario) {
  const args = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"];
  const browser = await chromium.launch({ executablePath: executable(), args });
  const page = await browser.newPage({ viewport: { width: 1200, height: 760 }, deviceScaleFactor: 1.5 });
  page.setDefaultTimeout(40_000);
  const [faults, refusals] = [[], []];
  page.on("pageerror", (error) => faults.push(error.stack));
  page.on("console", (message) => {
    const isForeseen = refusals.some((refusal) => message.text().includes(refusal));
    if (message.type() === "error" && !isForeseen) faults.push(`${message.text()} (${message.location().url})`);
  });
  const check = (target) => {
    if (!target.replace(/^ws/, "http").startsWith(`${url}/`) || target.includes(key)) faults.push(`asked ${target}`);
  };
  page.on("request", (request) => check(request.url()));
  page.on("websocket", (socket) => check(socket.url()));
  page.on("download", (download) => check(download.url()));
  if (CONSOLE_FROM_DISK) {
    const file = (route) => path.join(__dirname, "../../src", new URL(route.request().url()).pathname);
    await page.route(`${url}/console/**`, (route) => route.fulfill({ path: file(route) }));
  }
  /** Chromium logs each refused request as an error, also one that the scenario means to make. */
  const foresee = (status) => refusals.push(typeof status === "number" ? `a status of ${status}` : status);
  try {
    await page.goto(url);
    await scenario({ page, api, foresee, ...person(page) });
    assert.deepEqual(faults, []);
  } catch (error) {
    console.error("The page said:", await page.locator("body").innerText(), faults);
    await person(page).picture("failure");
    throw error;
  } finally {
    await browser.close();
  }
}

module.exports = { run };
