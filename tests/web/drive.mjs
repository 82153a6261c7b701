// Usage: node drive.mjs URL JOBS.json. Opens the example page in headless Chromium, and prints each job's result.
// A job either drops a picture on the page, or makes calls to a file of its own through sized.js.
import fs from "node:fs";
import { chromium } from "playwright-core";

/** The calls all start at once. One that is null resets the state. */
async function runFile({ file, calls, options }) {
  const litert = await import("@litertjs/core");
  const { load } = await import("./sized.js");
  const compiled = [];
  async function loadAndCompile(...given) {
    compiled.push(await litert.loadAndCompile(...given));
    const { isFullyAccelerated, options } = compiled.at(-1);
    return Object.assign(compiled.at(-1), { place: isFullyAccelerated ? options.accelerator : "wasm" });
  }
  async function call(model, { inputs, signature }) {
    const tensors = inputs.map(({ data, shape, type }) => ({ data: type ? globalThis[type].from(data) : data, shape }));
    return (await model.run(tensors, signature)).map(({ data, shape }) => ({ data: [...data], shape }));
  }
  try {
    const model = await load(file, { Tensor: litert.Tensor, loadAndCompile }, options);
    const started = calls.map((each) => (each ? call(model, each) : model.resetState()));
    const results = await Promise.all(started.map((each) => each.catch((error) => error.message)));
    const kept = compiled.filter((each) => !each.deleted).length;
    await model.delete();
    const leaked = compiled.filter((each) => !each.deleted).length;
    return { results, compilations: model.compilations, kept, leaked, places: compiled.map(({ place }) => place) };
  } catch (error) {
    return { error: error.message };
  }
}

async function dropPicture(page, { picture, accelerator, screenshot }) {
  await page.evaluate(
    async ([name, accelerator]) => {
      document.querySelector("select").value = accelerator;
      document.querySelector("p").textContent = "";
      const dataTransfer = new DataTransfer();
      dataTransfer.items.add(new File([await (await fetch(name)).blob()], name));
      document.querySelector("#drop").dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
    },
    [picture, accelerator],
  );
  const status = await page.getByText(/^(Done|Failed):/).textContent({ timeout: 300_000 });
  if (screenshot) await page.screenshot({ path: screenshot, fullPage: true });
  const ranked = await page.$$eval("tr", (rows) => rows.map((x) => [x.cells[0].textContent, x.cells[1].firstChild.value]));
  return { status, ranked };
}

const [url, jobs] = process.argv.slice(2);
const browser = await chromium.launch({
  executablePath: process.env.CHROMIUM,
  args: ["--headless", "--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"],
});
try {
  const page = await browser.newPage();
  await page.goto(url);
  await page.getByText("Ready").waitFor();
  for (const job of JSON.parse(fs.readFileSync(jobs))) {
    console.log(JSON.stringify(await (job.file ? page.evaluate(runFile, job) : dropPicture(page, job))));
  }
} finally {
  await browser.close();
}
