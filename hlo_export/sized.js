// Runs a .tflite file from hlo-export at any size on LiteRT.js, which cannot resize one. It needs target="web".
// sized.d.ts describes what it exports.

// The places of fields in the tables of LiteRT's schema.
const MODEL = { subgraphs: 2, buffers: 4, metadata: 6, signatures: 7 };
const SUBGRAPH = { tensors: 0, inputs: 1, outputs: 2 };
const TENSOR = { shape: 0, shapeSignature: 7 };
const SIGNATURE = { key: 2, subgraph: 4 };
const METADATA = { name: 0, buffer: 1 };
const VERSION_WITH_ONE_STATE = 3;
const NEWEST_VERSION = 3;
const INTEGER_RANGES = {
  bool: [0, 1],
  uint8: [0, 255],
  int8: [-128, 127],
  uint16: [0, 65535],
  int16: [-32768, 32767],
  int32: [-(2 ** 31), 2 ** 31 - 1],
};

/** Returns a model that takes every size in range. `litert` is the module @litertjs/core, once loaded. */
export async function load(source, litert, options = {}) {
  const isAddress = typeof source === "string" || source instanceof URL;
  return new SizedModel(isAddress ? await fetched(source) : source, litert, options);
}

async function fetched(address) {
  const response = await fetch(address);
  if (!response.ok) throw new Error(`cannot fetch ${address}: status ${response.status}`);
  return response.arrayBuffer();
}

class SizedModel {
  #file;
  #description;
  #litert;
  #options;
  #keep;
  #compiled = new Map(); // by the key of a form, the least recently used first
  #state = new Map(); // what calls have changed
  #lastTurn = Promise.resolve();
  compilations = 0;

  constructor(contents, litert, { keep = 8, ...options }) {
    if (typeof litert?.loadAndCompile !== "function") throw new Error("load needs the module @litertjs/core");
    if (!(keep >= 1)) throw new Error("keep must be at least 1");
    this.#file = new Flatbuffer(contents);
    this.#description = descriptionOf(this.#file);
    this.#litert = litert;
    this.#options = options;
    this.#keep = keep;
    const summaries = this.#description.signatures.map(({ name, inputs, outputs, dims, task }) => [
      name,
      { inputs, outputs, dims, labels: task?.labels ?? [] },
    ]);
    this.signatures = Object.fromEntries(summaries);
    this.signature = summaries[0][1];
  }

  run(inputs, name) {
    return this.#inTurn(() => this.#run(inputs, signatureOf(this.#description, name)));
  }

  resetState() {
    return this.#inTurn(() => this.#state.clear());
  }

  delete() {
    return this.#inTurn(() => this.#dropAllBut(0));
  }

  /** Calls take turns, so that each sees the state of the last, and none loses its model while it runs. */
  #inTurn(work) {
    const result = this.#lastTurn.then(work);
    this.#lastTurn = result.catch(() => {});
    return result;
  }

  async #run(inputs, signature) {
    const given = signature.inputs.map(({ name }, i) => {
      const tensor = Array.isArray(inputs) ? inputs[i] : inputs[name];
      if (!tensor?.data || !tensor.shape) throw new Error(`${name}: must be given as { data, shape }`);
      return tensor;
    });
    if (Object.keys(inputs).length > given.length) throw new Error(`expected only ${namesOf(signature.inputs)}`);
    const form = formOf(signature, given.map(({ shape }) => [...shape]));
    const number = this.#description.signatures.indexOf(signature);
    const isShared = this.#description.version >= VERSION_WITH_ONE_STATE;
    const keys = signature.state.map(({ name }) => `${isShared ? "" : number}.${name}`);
    const state = signature.state.map(
      (spec, i) => this.#state.get(keys[i]) ?? initialState(this.#file, `hlo_export.state.${number}.${i}`, spec),
    );
    const results = form.crop(await this.#invoke(form, form.pad([...given.map(({ data }) => data), ...state])));
    results.splice(signature.outputs.length, keys.length).forEach(({ data }, i) => this.#state.set(keys[i], data));
    if (Array.isArray(inputs)) return results;
    const mutated = signature.calling.mutated_inputs.map((i) => `${signature.inputs[i].name}_updated`);
    return Object.fromEntries([...namesOf(signature.outputs), ...mutated].map((name, i) => [name, results[i]]));
  }

  async #invoke(form, ports) {
    const model = await this.#compiledFor(form);
    const tensors = ports.map(({ data, shape }) => new this.#litert.Tensor(data, shape, this.#options.environment));
    let results = [];
    try {
      results = await model.run(tensors);
      return await Promise.all(results.map((tensor) => tensor.data()));
    } finally {
      [...tensors, ...results].forEach((tensor) => tensor.delete());
    }
  }

  async #compiledFor(form) {
    let model = this.#compiled.get(form.key);
    if (!model) {
      this.#dropAllBut(this.#keep - 1);
      model = await this.#litert.loadAndCompile(staticCopy(this.#file, form.bucket), this.#options);
      this.compilations++;
    }
    this.#compiled.delete(form.key);
    this.#compiled.set(form.key, model);
    return model;
  }

  #dropAllBut(count) {
    for (const [key, model] of this.#compiled) {
      if (this.#compiled.size <= count) return;
      model.delete();
      this.#compiled.delete(key);
    }
  }
}

/** The steps of `load`, for an app that compiles and runs the file itself. */
export function sized(contents, shapes, name) {
  const file = new Flatbuffer(contents);
  const { key, bucket, pad, crop } = formOf(signatureOf(descriptionOf(file), name), shapes);
  let bytes;
  return {
    key,
    pad,
    crop,
    get bytes() {
      return (bytes ??= staticCopy(file, bucket));
    },
  };
}

/** The static signature that serves these shapes, and the ways into and out of its ports. */
function formOf(signature, shapes) {
  const dims = solve(signature, shapes);
  const shapeOf = (spec) => evaluate(`(${spec.shape})`, dims);
  const given = [...shapes, ...signature.state.map(shapeOf)];
  const updated = [...signature.state, ...signature.calling.mutated_inputs.map((i) => signature.inputs[i])];
  const sizes = (signature.size_axes ?? []).map(([input, axis]) => shapes[input][axis]);
  const bucket = signature.buckets?.find((each) => each.sizes.every((most, i) => sizes[i] <= most)) ?? {
    signature: signature.name,
    inputs: given,
    outputs: [...signature.outputs, ...updated].map(shapeOf),
  };

  function pad(arrays) {
    const specs = [...signature.inputs, ...signature.state];
    if (arrays.length !== specs.length) throw new Error(`expected arrays for ${namesOf(specs)}`);
    const ports = specs.map((spec, i) => {
      if (arrays[i].length !== count(given[i])) {
        throw new Error(`${spec.name}: has ${arrays[i].length} elements, but its shape is [${given[i]}]`);
      }
      const data = fitted(toPort(arrays[i], spec, signature.scales?.inputs[i]), given[i], bucket.inputs[i]);
      return { data: data.length ? data : new data.constructor(1), shape: portShape(bucket.inputs[i]) };
    });
    return sizes.length ? [...ports, { data: Int32Array.from(sizes), shape: [sizes.length] }] : ports;
  }

  function crop(arrays) {
    const wanted = [...bucket.outputs.slice(0, signature.outputs.length).map((x) => [...x]), ...updated.map(shapeOf)];
    (signature.padded_axes ?? []).forEach(([output, axes], i) => {
      axes.forEach((axis, j) => (wanted[output][axis] = arrays[wanted.length + i][j]));
    });
    return wanted.map((shape, i) => {
      const data = fitted(arrays[i], bucket.outputs[i], shape);
      const grid = signature.scales?.outputs[i];
      return { data: grid ? dequantized(data, grid) : data, shape };
    });
  }

  return { key: JSON.stringify([bucket.signature, bucket.inputs]), bucket, pad, crop };
}

const namesOf = (specs) => specs.map(({ name }) => name);

// Arrays

const count = (shape) => shape.reduce((total, size) => total * size, 1);

/** Where a port has a grid, a typed array of integers holds its levels, and any other the floats themselves. */
function toPort(array, { name, dtype }, grid) {
  if (dtype.includes("float")) return array instanceof Float32Array ? array : Float32Array.from(array, Number);
  if (dtype === "uint8" && (array instanceof Uint8Array || array instanceof Uint8ClampedArray)) {
    return new Uint8Array(array.buffer, array.byteOffset, array.length);
  }
  const [low, high] = INTEGER_RANGES[dtype] ?? INTEGER_RANGES.int32;
  const holdsLevels = ArrayBuffer.isView(array) && !array[Symbol.toStringTag].startsWith("Float");
  return (dtype === "uint8" ? Uint8Array : Int32Array).from(array, (element) => {
    const value = grid && !holdsLevels ? Math.min(Math.max(levelOf(element, grid), low), high) : Number(element);
    if (Number.isInteger(value) && value >= low && value <= high) return value;
    throw new Error(`${name}: has the value ${element}, which ${dtype} cannot hold`);
  });
}

/** Ties go to the even level, as in Python. */
function levelOf(value, [, scale, zero]) {
  const steps = Math.fround(Math.fround(value) / Math.fround(scale));
  return zero + (Math.abs(steps % 1) === 0.5 ? 2 * Math.round(steps / 2) : Math.round(steps));
}

function dequantized(levels, [, scale, zero]) {
  return Float32Array.from(levels, (level) => (level - zero) * Math.fround(scale));
}

function portShape(shape) {
  if (shape.includes(0)) return [1];
  return shape.length <= 4 ? shape : [count(shape.slice(0, -3)), ...shape.slice(-3)];
}

/** The elements of shape `from`, cropped or padded with zeros to the shape `to`. */
function fitted(data, from, to) {
  const result = new data.constructor(count(to));
  function copy(axis, source, target) {
    const length = Math.min(from[axis] ?? 1, to[axis] ?? 1);
    if (axis >= to.length - 1) return result.set(data.subarray(source, source + length), target);
    for (let i = 0; i < length; i++) copy(axis + 1, (source + i) * from[axis + 1], (target + i) * to[axis + 1]);
  }
  if (result.length) copy(0, 0, 0);
  return result;
}

// Sizes

/** The value of each Dim, once the shapes are found to be within the declared ranges. */
function solve(signature, shapes) {
  const { inputs } = signature;
  if (shapes.length !== inputs.length) throw new Error(`expected shapes for ${namesOf(inputs)}`);
  const dims = new Map();
  const texts = inputs.map((spec) => spec.shape);
  for (const [name, input, axis, scale, offset] of signature.sources) {
    const { min, max } = signature.dims.find((dim) => dim.name === name);
    const value = (shapes[input][axis] - offset) / scale;
    if (!Number.isInteger(value) || value < min || value > (max ?? Infinity)) {
      const range = `${name} from ${min} to ${max ?? "any size"}`;
      throw new Error(`${inputs[input].name}: is [${shapes[input]}], but must be [${texts[input]}], with ${range}`);
    }
    dims.set(name, value);
  }
  inputs.forEach((spec, i) => {
    const wanted = evaluate(`(${spec.shape})`, dims);
    if (`${wanted}` !== `${shapes[i]}`) throw new Error(`${spec.name}: is [${shapes[i]}], but must be [${wanted}]`);
  });
  for (const { condition } of signature.requirements) {
    if (!evaluate(`(${condition})`, dims)[0]) throw new Error(`the input sizes must satisfy ${condition}`);
  }
  return dims;
}

// The operators of the metadata's expressions, from the loosest to the tightest.
const LEVELS = [
  { or: (a, b) => a || b },
  { and: (a, b) => a && b },
  { "==": (a, b) => a === b, "!=": (a, b) => a !== b, "<=": (a, b) => a <= b },
  { "+": (a, b) => a + b, "-": (a, b) => a - b },
  { "*": (a, b) => a * b, "//": (a, b) => (b ? Math.floor(a / b) : 0), "%": (a, b) => a - b * Math.floor(a / b) },
];

/** The values of a list of expressions in brackets. */
function evaluate(text, dims) {
  const tokens = text.match(/\/\/|[=!<]=|[-+*%(),[\]]|[^\s\-+*/%(),[\]=!<]+/g).reverse();
  function list() {
    const values = [];
    tokens.pop();
    while (!")]".includes(tokens.at(-1))) {
      values.push(expression(0));
      if (tokens.at(-1) === ",") tokens.pop();
    }
    tokens.pop();
    return values;
  }
  function expression(level) {
    if (level === LEVELS.length) return factor();
    let value = expression(level + 1);
    while (Object.hasOwn(LEVELS[level], tokens.at(-1))) {
      value = LEVELS[level][tokens.pop()](value, expression(level + 1));
    }
    return value;
  }
  function factor() {
    if ("([".includes(tokens.at(-1))) return list()[0];
    const token = tokens.pop();
    if (token === "-") return -factor();
    if (tokens.at(-1) === "(") return (token === "max" ? Math.max : Math.min)(...list());
    return dims.get(token) ?? Number(token);
  }
  return list();
}

// The file

function metadata(file, name) {
  const entry = file.tables(file.root, MODEL.metadata).find((x) => file.text(x, METADATA.name) === name);
  return entry && file.data(file.tables(file.root, MODEL.buffers)[file.number(entry, METADATA.buffer)], 0);
}

function descriptionOf(file) {
  const bytes = metadata(file, "hlo_export");
  const description = bytes && JSON.parse(new TextDecoder().decode(bytes));
  if (description?.version > NEWEST_VERSION) throw new Error("the file is from a newer hlo-export than this module");
  if (!description?.target) throw new Error('the file must come from hlo-export, with target="web"');
  return description;
}

function signatureOf({ signatures }, name) {
  const signature = signatures.find((each) => each.name === (name ?? each.name));
  if (!signature) throw new Error(`there is no signature ${name}; the file has ${namesOf(signatures)}`);
  return signature;
}

function initialState(file, entry, { name, dtype }) {
  const { buffer } = metadata(file, entry).slice();
  if (dtype === "bfloat16") return new Float32Array(Uint32Array.from(new Uint16Array(buffer), (x) => x << 16).buffer);
  const type = dtype === "bool" ? "Uint8" : dtype[0].toUpperCase() + dtype.slice(1);
  const TypedArray = globalThis[`${type}Array`];
  if (!TypedArray) throw new Error(`${name}: this browser has no array of ${dtype}`);
  return new TypedArray(buffer);
}

function staticCopy(original, bucket) {
  const file = new Flatbuffer(original.bytes.slice());
  const subgraph = keepOnly(file, bucket.signature);
  setShapes(file, subgraph, SUBGRAPH.inputs, bucket.inputs);
  setShapes(file, subgraph, SUBGRAPH.outputs, bucket.outputs);
  return file.bytes;
}

/** LiteRT.js would compile every signature, so the others are dropped. Returns this one's subgraph. */
function keepOnly(file, key) {
  const signature = file.tables(file.root, MODEL.signatures).find((x) => file.text(x, SIGNATURE.key) === key);
  const subgraph = file.tables(file.root, MODEL.subgraphs)[file.number(signature, SIGNATURE.subgraph)];
  for (const [id, table] of [[MODEL.signatures, signature], [MODEL.subgraphs, subgraph]]) {
    const { start } = file.vector(file.root, id);
    file.write(start - 4, [1, table - start]);
  }
  const index = file.field(signature, SIGNATURE.subgraph);
  if (index) file.write(index, [0]);
  return subgraph;
}

function setShapes(file, subgraph, ports, shapes) {
  const tensors = file.tables(subgraph, SUBGRAPH.tensors);
  const { start } = file.vector(subgraph, ports);
  shapes.forEach((shape, i) => {
    for (const id of Object.values(TENSOR)) {
      const stored = file.vector(tensors[file.read(start + 4 * i)], id);
      if (stored.length) file.write(stored.start, portShape(shape));
    }
  });
}

class Flatbuffer {
  constructor(contents) {
    const isView = ArrayBuffer.isView(contents);
    const bytes = new Uint8Array(isView ? contents.buffer : contents, contents.byteOffset, contents.byteLength);
    if (new TextDecoder().decode(bytes.subarray(4, 8)) !== "TFL3") throw new Error("this is not a .tflite file");
    this.bytes = bytes;
    this.view = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
    this.root = this.read(0);
  }

  read(at) {
    return this.view.getInt32(at, true);
  }

  write(at, numbers) {
    numbers.forEach((number, i) => this.view.setInt32(at + 4 * i, number, true));
  }

  /** Where a field lies, or 0 if it has its default. */
  field(table, id) {
    const vtable = table - this.read(table);
    if (4 + 2 * id >= this.view.getUint16(vtable, true)) return 0;
    const offset = this.view.getUint16(vtable + 4 + 2 * id, true);
    return offset && table + offset;
  }

  number(table, id) {
    const at = this.field(table, id);
    return at && this.read(at);
  }

  vector(table, id) {
    const at = this.field(table, id);
    if (!at) return { start: 0, length: 0 };
    const head = at + this.read(at);
    return { start: head + 4, length: this.read(head) };
  }

  tables(table, id) {
    const { start, length } = this.vector(table, id);
    return Array.from({ length }, (_, i) => start + 4 * i + this.read(start + 4 * i));
  }

  data(table, id) {
    const { start, length } = this.vector(table, id);
    return this.bytes.subarray(start, start + length);
  }

  text(table, id) {
    return new TextDecoder().decode(this.data(table, id));
  }
}
