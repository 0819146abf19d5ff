// Renews the random values that a Node app's libraries have drawn ahead of time.
'use strict';

const { randomFillSync } = require('node:crypto');

/** In bytes. Anything longer is taken for a pool. A key must stay the same in all copies. */
const LONGEST_KEY = 64;
/** What `bson` draws once, and puts in each ObjectId of a process. */
const OBJECT_ID_BYTES = 5;

/**
 * Functions that keep a pool in a string, which cannot be refilled. Each is known by its source, and
 * `before` or `after` the copy it is called in a way that makes it draw a new one.
 * @type {{ source: RegExp, before?: (it: Function) => unknown, after?: (it: Function) => unknown }[]}
 */
const STRING_POOLS = [
  // nanoid 6. An id that is longer than any pool leaves none of it over.
  { source: /^\(\w+ ?= ?\w+\) ?=> ?\{[^]{0,60}Wrong ID size[^]{0,2500}latin1/, before: (it) => it(2 ** 15 + 1) },
  // uid.
  { source: /^function uid\(len\)[^]{0,300}BUFFER\.substring\(IDX/, after: (it) => it(513) },
  // hexoid, which draws a prefix for each 256 ids.
  {
    source: /^function ?\(\) ?\{\s*if ?\(!\w+ ?\|\| ?(256===\w+|\w+ === 256)\)[^]{0,120}Math\.random/,
    after: (it) => Array.from({ length: 256 }, () => it()),
  },
];

/** The last bytes of each pool, as they were drawn. @type {WeakMap<Uint8Array, string>} */
const tails = new WeakMap();
/** @type {WeakRef<Uint8Array>[]} */
let pools = [];
let pruneAt = 1024;

/** @param {ArrayBufferView} view @returns {Buffer} */
const bytesOf = (view) => Buffer.from(view.buffer, view.byteOffset, view.byteLength);
/** @param {ArrayBufferView} view @returns {string} */
const tailOf = (view) => bytesOf(view).subarray(-16).toString('latin1');

/**
 * Notes a buffer that has just been filled with random bytes.
 * @param {any} view @returns {boolean} Whether it is taken for a pool.
 */
function note(view) {
  const size = ArrayBuffer.isView(view) ? view.byteLength : 0;
  if (size <= LONGEST_KEY && !(size === OBJECT_ID_BYTES && /ObjectId|bson/.test(new Error().stack ?? ''))) {
    return false;
  }
  if (!tails.has(view) && pools.push(new WeakRef(view)) >= pruneAt) {
    pools = pools.filter((it) => it.deref());
    pruneAt = 1024 + 2 * pools.length;
  }
  tails.set(view, tailOf(view));
  return true;
}

/** @returns {Function[]} Every function that is alive. Only the inspector can list them. */
function allFunctions() {
  if (!process.features.inspector) return [];
  const session = new (require('node:inspector').Session)();
  /** @param {string} method @param {object} params @returns {any} In this thread, it responds at once. */
  const ask = (method, params) => {
    /** @type {[Error | null, unknown]} */
    let outcome = [new Error(`the inspector did not respond to ${method}`), null];
    session.post(method, params, (error, result) => (outcome = [error, result]));
    if (outcome[0]) throw outcome[0];
    return outcome[1];
  };
  session.connect();
  try {
    const prototypeObjectId = ask('Runtime.evaluate', { expression: 'Function.prototype' }).result.objectId;
    const { objectId } = ask('Runtime.queryObjects', { prototypeObjectId }).objects;
    const functionDeclaration = 'function () { globalThis[Symbol.for("ppce:functions")] = this; }';
    ask('Runtime.callFunctionOn', { objectId, functionDeclaration });
    return Reflect.get(globalThis, Symbol.for('ppce:functions'));
  } finally {
    Reflect.deleteProperty(globalThis, Symbol.for('ppce:functions'));
    session.disconnect();
  }
}

/** @returns {() => void} What each copy must run. All that is slow is done now. */
function prepare() {
  /** @type {(() => unknown)[]} */
  const steps = [];
  for (const found of allFunctions().filter((it) => typeof it === 'function')) {
    const text = Function.prototype.toString.call(found);
    const { before, after } = STRING_POOLS.find((it) => it.source.test(text)) ?? {};
    before?.(found);
    if (after) steps.push(() => after(found));
  }
  for (const view of pools.map((it) => it.deref())) {
    // One that has been written over is no longer random bytes.
    if (view && tails.get(view) === tailOf(view)) steps.push(() => randomFillSync(view));
  }
  return () => steps.forEach((step) => step());
}

module.exports = { note, prepare };
