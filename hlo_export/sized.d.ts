// The types of sized.js, for TypeScript 5.7 and later.

/**
 * A tensor's elements in row-major order. For a port that `integer_io` gave a scale, a typed array of integers
 * holds its levels, and any other array holds floats, which are rounded to them.
 */
export type Elements = ArrayLike<number> | ArrayLike<bigint> | ArrayLike<boolean>;

export interface Input {
  data: Elements;
  shape: Iterable<number>;
}

export interface Output {
  /** Booleans come as int32, and the levels of a port with a scale as the floats that they stand for. */
  data: Float32Array<ArrayBuffer> | Int32Array<ArrayBuffer> | Uint8Array<ArrayBuffer>;
  shape: number[];
}

export interface TensorSpec {
  name: string;
  dtype: string;
  /** In terms of the Dims, as in "1, 3, height, width". */
  shape: string;
}

export interface Signature {
  inputs: TensorSpec[];
  outputs: TensorSpec[];
  dims: { name: string; min: number | null; max: number | null }[];
  /** The classes of a file that was exported for a task. */
  labels: string[];
}

/** What `load` uses of the module @litertjs/core. */
export interface LiteRt<CompileOptions> {
  Tensor: new (data: never, shape: number[]) => unknown;
  loadAndCompile(bytes: Uint8Array, options?: CompileOptions): Promise<unknown>;
}

export interface SizedModel {
  /** The first signature. */
  readonly signature: Signature;
  readonly signatures: Record<string, Signature>;
  /** How many times calls have compiled the file. */
  readonly compilations: number;
  /**
   * Calls a signature, by default the first, and keeps its new state. Rejects sizes that the file does not serve.
   * The new values of inputs that the model changes follow the outputs, as `NAME_updated`.
   */
  run(inputs: readonly Input[], signature?: string): Promise<Output[]>;
  run(inputs: Record<string, Input>, signature?: string): Promise<Record<string, Output>>;
  /** Puts the state back to its values at export. */
  resetState(): Promise<void>;
  /** Frees the compiled models. A later call compiles again. */
  delete(): Promise<void>;
}

/**
 * Returns a model that compiles the file once for each size or bucket.
 * @param source The file's address, or its contents, which must then stay as they are.
 * @param options Those of `loadAndCompile`, and `keep`: how many compiled models stay, by default the last 8.
 */
export function load<CompileOptions>(
  source: string | URL | ArrayBuffer | Uint8Array,
  litert: LiteRt<CompileOptions>,
  options?: NoInfer<CompileOptions> & { keep?: number },
): Promise<SizedModel>;

export interface Sized {
  /** A static copy of the file, made on first use. */
  readonly bytes: Uint8Array;
  /** It is equal for the shapes that get the same `bytes`. */
  readonly key: string;
  /** From an array for each input, and then for each state, to what the static file takes. */
  pad(arrays: readonly Elements[]): Output[];
  /** From the arrays that the static file returns, to each output and then each new state. */
  crop(arrays: readonly (Float32Array | Int32Array | Uint8Array)[]): Output[];
}

/** The steps of `load` for one shape of each input, for an app that compiles and runs the file itself. */
export function sized(contents: ArrayBuffer | Uint8Array, shapes: number[][], signature?: string): Sized;
