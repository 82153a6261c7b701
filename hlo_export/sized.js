// Sizes a .tflite file from hlo-export for LiteRT.js, which cannot resize one. It needs target="web".

// The places of fields in the tables of LiteRT's schema.
const MODEL = { subgraphs: 2, buffers: 4, metadata: 6, signatures: 7 };
const SUBGRAPH = { tensors: 0, inputs: 1, outputs: 2 };
const TENSOR = { shape: 0, shapeSignature: 7 };
const SIGNATURE = { key: 2, subgraph: 4 };
const METADATA = { name: 0, buffer: 1 };
const NEWEST_VERSION = 3;

/**
 * @param {ArrayBuffer | Uint8Array} contents The file. It is left as it is.
 * @param {number[][]} shapes The shape of each of the model's inputs.
 * @param {string} [name] Which signature, if not the first.
 * @returns {{bytes: Uint8Array, pad: Function, crop: Function}} `bytes` is a static file for these shapes.
 *   `pad` turns a flat array for each input, and then for each state, into the `{data, shape}` that the file
 *   takes. `crop` turns the flat arrays that it returns into a `{data, shape}` for each output and new state.
 */
export function sized(contents, shapes, name) {
  const file = new Flatbuffer(new Uint8Array(contents).slice());
  const signature = signatureOf(file, name);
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
  const subgraph = keepOnly(file, bucket.signature);
  setShapes(file, subgraph, SUBGRAPH.inputs, bucket.inputs);
  setShapes(file, subgraph, SUBGRAPH.outputs, bucket.outputs);

  function pad(arrays) {
    const specs = [...signature.inputs, ...signature.state];
    if (arrays.length !== specs.length) throw new Error(`expected arrays for ${specs.map((x) => x.name)}`);
    const ports = specs.map((spec, i) => {
      if (arrays[i].length !== count(given[i])) {
        throw new Error(`${spec.name}: has ${arrays[i].length} elements, but its shape is [${given[i]}]`);
      }
      const data = fitted(arrayType(spec.dtype).from(arrays[i], Number), given[i], bucket.inputs[i]);
      return { data: data.length ? data : new data.constructor(1), shape: portShape(bucket.inputs[i]) };
    });
    return sizes.length ? [...ports, { data: Int32Array.from(sizes), shape: [sizes.length] }] : ports;
  }

  function crop(arrays) {
    const wanted = [...bucket.outputs.slice(0, signature.outputs.length).map((x) => [...x]), ...updated.map(shapeOf)];
    (signature.padded_axes ?? []).forEach(([output, axes], i) => {
      axes.forEach((axis, j) => (wanted[output][axis] = arrays[wanted.length + i][j]));
    });
    return wanted.map((shape, i) => ({ data: fitted(arrays[i], bucket.outputs[i], shape), shape }));
  }

  return { bytes: file.bytes, pad, crop };
}

// Arrays

const count = (shape) => shape.reduce((total, size) => total * size, 1);

function arrayType(dtype) {
  if (dtype === "uint8") return Uint8Array;
  return dtype.includes("float") ? Float32Array : Int32Array;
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
  if (shapes.length !== inputs.length) throw new Error(`expected shapes for ${inputs.map((x) => x.name)}`);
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

function signatureOf(file, name) {
  const entry = file.tables(file.root, MODEL.metadata).find((x) => file.text(x, METADATA.name) === "hlo_export");
  const buffer = entry && file.tables(file.root, MODEL.buffers)[file.number(entry, METADATA.buffer)];
  const description = buffer && JSON.parse(file.text(buffer, 0));
  if (description?.version > NEWEST_VERSION) throw new Error("the file is from a newer hlo-export than this module");
  if (!description?.target) throw new Error('the file must come from hlo-export, with target="web"');
  const signature = description.signatures.find((each) => each.name === (name ?? each.name));
  if (!signature) throw new Error(`there is no signature ${name}`);
  return signature;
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
  constructor(bytes) {
    if (new TextDecoder().decode(bytes.subarray(4, 8)) !== "TFL3") throw new Error("this is not a .tflite file");
    this.bytes = bytes;
    this.view = new DataView(bytes.buffer);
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

  text(table, id) {
    const { start, length } = this.vector(table, id);
    return new TextDecoder().decode(this.bytes.subarray(start, start + length));
  }
}
