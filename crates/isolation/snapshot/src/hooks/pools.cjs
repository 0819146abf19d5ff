// Renews the random values that a Node app's libraries have drawn ahead of time.
'use strict';

const { randomFillSync } = require('node:crypto');

/** A random buffer of more bytes counts as a pool. A shorter one may be a key, which all copies must keep. */
const LONGEST_KEY = 64;
/** The size of the random value that `bson` draws once, and puts in each ObjectId of a process. */
const OBJECT_ID_BYTES = 5;

/**
 * Functions that keep a pool in a string, which cannot be refilled. Each is recognised by its source code.
 * It is called `before` or `after` the copy, in a way that makes it draw a new pool.
 * @type {{ source: RegExp, before?: (draw: Function) => unknown, after?: (draw: Function) => unknown }[]}
 */
const STRING_POOLS = [
  // nanoid 6. Asking for an id that is longer than any pool uses the pool up.
  { source: /^\(\w+ ?= ?\w+\) ?=> ?\{[^]{0,60}Wrong ID size[^]{0,2500}latin1/, before: (draw) => draw(2 ** 15 + 1) },
  // uid.
  { source: /^function uid\(len\)[^]{0,300}BUFFER\.substring\(IDX/, after: (draw) => draw(513) },
  // hexoid, which draws a prefix for each 256 ids.
  {
    source: /^function ?\(\) ?\{\s*if ?\(!\w+ ?\|\| ?(256===\w+|\w+ === 256)\)[^]{0,120}Math\.random/,
    after: (draw) => Array.from({ length: 256 }, () => draw()),
  },
];

/**
 * The pools in each ArrayBuffer, by start and size, with the last bytes that each had when it was filled.
 * @type {WeakMap<ArrayBufferLike, Map<string, { start: number, size: number, tail: string }>>}
 */
const pools = new WeakMap();
/** @type {WeakRef<ArrayBufferLike>[]} */
let memories = [];
let pruneAt = 1024;

/** @param {Buffer} bytes @returns {string} */
const tailOf = (bytes) => bytes.subarray(-16).toString('latin1');

/**
 * Records a buffer that has just been filled with random bytes, from `offset` on and for `count` elements.
 * @param {any} drawn @param {number} [offset] @param {number} [count]
 * @returns {boolean} Whether the buffer counts as a pool.
 */
function note(drawn, offset = 0, count) {
  const width = drawn.BYTES_PER_ELEMENT ?? 1;
  const size = count === undefined ? drawn.byteLength - offset * width : count * width;
  if (size <= LONGEST_KEY && !(size === OBJECT_ID_BYTES && /ObjectId|bson/.test(new Error().stack ?? ''))) {
    return false;
  }
  const memory = drawn.buffer ?? drawn;
  const start = (drawn.byteOffset ?? 0) + offset * width;
  if (!pools.has(memory) && memories.push(new WeakRef(memory)) >= pruneAt) {
    memories = memories.filter((ref) => ref.deref());
    pruneAt = 1024 + 2 * memories.length;
  }
  const pool = { start, size, tail: tailOf(Buffer.from(memory, start, size)) };
  pools.set(memory, (pools.get(memory) ?? new Map()).set(`${start} ${size}`, pool));
  return true;
}

/** @returns {Function[]} Every function that is alive. Only the inspector can list them. */
function allFunctions() {
  // Node's permission model forbids using the inspector.
  if (!process.features.inspector || Reflect.has(process, 'permission')) return [];
  const session = new (require('node:inspector').Session)();
  /** @param {string} method @param {object} params @returns {any} The result, which comes at once. */
  const post = (method, params) => {
    /** @type {[Error | null, unknown]} */
    let outcome = [new Error(`the inspector did not respond to ${method}`), null];
    session.post(method, params, (error, result) => (outcome = [error, result]));
    if (outcome[0]) throw outcome[0];
    return outcome[1];
  };
  session.connect();
  try {
    const prototypeObjectId = post('Runtime.evaluate', { expression: 'Function.prototype' }).result.objectId;
    const { objectId } = post('Runtime.queryObjects', { prototypeObjectId }).objects;
    const functionDeclaration = 'function () { globalThis[Symbol.for("ppce:functions")] = this; }';
    post('Runtime.callFunctionOn', { objectId, functionDeclaration });
    return Reflect.get(globalThis, Symbol.for('ppce:functions'));
  } finally {
    Reflect.deleteProperty(globalThis, Symbol.for('ppce:functions'));
    session.disconnect();
  }
}

/**
 * The functions that had a string pool at the last search, each with its entry in `STRING_POOLS`.
 * @type {Map<Function, (typeof STRING_POOLS)[number]> | undefined}
 */
let stringPools;

/** @returns {boolean} Whether it has found a function that the last search did not. */
function search() {
  const known = stringPools;
  stringPools = new Map();
  for (const found of allFunctions().filter((value) => typeof value === 'function')) {
    const text = Function.prototype.toString.call(found);
    const pool = STRING_POOLS.find((pool) => pool.source.test(text));
    if (pool) stringPools.set(found, pool);
  }
  return [...stringPools.keys()].some((found) => !known?.has(found));
}

/**
 * A search collects garbage, which makes V8 forget much of what it has learnt about the app's code, and
 * each copy would have to learn that again. So only the first snapshot is preceded by one. After a later
 * one, the caller must reject the snapshot if `search` returns true.
 * @returns {{ renew: () => void, hasSearched: boolean }} Each copy must run `renew`.
 */
function prepare() {
  /** @type {(() => unknown)[]} */
  const steps = [];
  const hasSearched = !stringPools;
  if (hasSearched) search();
  for (const [found, { before, after }] of stringPools ?? []) {
    before?.(found);
    if (after) steps.push(() => after(found));
  }
  for (const memory of memories.flatMap((ref) => ref.deref() ?? [])) {
    for (const { start, size, tail } of pools.get(memory)?.values() ?? []) {
      // Skip a pool that was transferred to another thread (now empty) or overwritten (no longer random).
      const bytes = start + size <= memory.byteLength && Buffer.from(memory, start, size);
      if (bytes && tailOf(bytes) === tail) steps.push(() => randomFillSync(bytes));
    }
  }
  return { renew: () => steps.forEach((step) => step()), hasSearched };
}

module.exports = { note, prepare, search };
