// What an app may and may not write. test_browser.py has TypeScript check it against LiteRT.js's own types.
import * as litert from "@litertjs/core";
import { load, sized } from "../../hlo_export/sized.js";

const model = await load("net.tflite", litert, { accelerator: "webgpu", keep: 2 });
const image = { data: new Uint8ClampedArray(12), shape: [1, 2, 2, 3] };
const { scores } = await model.run({ image });
const [first] = await model.run([image], "serving_default");
export const label: string = model.signature.labels[scores.data.indexOf(first.data[0])];

const { bytes, pad, crop } = sized(new ArrayBuffer(0), [image.shape]);
const compiled = await litert.loadAndCompile(bytes);
const results = await compiled.run(pad([image.data]).map(({ data, shape }) => new litert.Tensor(data, shape)));
crop(await Promise.all(results.map((tensor) => tensor.data())));

// @ts-expect-error: there is no such accelerator
await load("net.tflite", litert, { accelerator: "cuda" });
// @ts-expect-error: an input needs its shape
await model.run([image.data]);
